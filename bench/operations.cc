// Times single operations of a device at GLM-5.2's shapes, and prints a line of JSON for each.
//
// A graph runs the operation many times, on enough copies of its weights and cache that none is still in L2 when its
// turn comes again. Activations are shared, and so stay warm, as they do in a step.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <functional>
#include <regex>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/random.h"
#include "checkpoint/scheme.h"
#include "device/device.h"

namespace winnow {
namespace {

constexpr int kHidden = 6144;
constexpr int kVocabulary = 154'880;
constexpr int kContext = 8192;
constexpr int kTopK = 2048;
constexpr int kIndexHeads = 32;
constexpr int kExperts = 256;
constexpr int kExpertsPerToken = 8;
constexpr int kPrefillRows = 4096;

constexpr double kColdBytes = 200e6;  // Several times any L2.
constexpr int kLaunches = 7;

template <typename T>
struct Named {
  const char* name;
  T value;
};

constexpr Encoding kFp8Blocks = kOfficialFp8.encoding;
constexpr Named<Encoding> kEncodings[] = {{"bf16", {}},
                                          {"fp8", kFp8Blocks},
                                          {"int8", {WeightFormat::kInt8, ScaleType::kBf16, 1, 128}},
                                          {"int4", {WeightFormat::kInt4, ScaleType::kBf16, 1, 128}},
                                          {"nvfp4", kNvfp4},
                                          {"mxfp4", kMxfp4}};
constexpr Named<CacheFormat> kCaches[] = {{"bf16", CacheFormat::kBf16}, {"fp8", CacheFormat::kFp8}};

// The last `rows` tokens of each of some sequences.
struct Batch {
  int sequences = 1;
  int rows = 1;
  int context = kContext;

  int Count() const { return sequences * rows; }
  int Pages() const { return sequences * context / kPageTokens; }
  int Position(int row) const { return context - rows + row % rows; }
  std::string Name() const { return fmt::format("context={} batch={} rows={}", context, sequences, rows); }
};

// Makes random operands, and owns them.
class Operands {
 public:
  explicit Operands(Device& device) : device_(device) {}

  Device& device() const { return device_; }

  template <typename T>
  T* Empty(size_t count) {
    return reinterpret_cast<T*>(buffers_.emplace_back(device_.Allocate(count * sizeof(T))).get());
  }

  template <typename Value>
  auto* Table(int count, Value value) {
    std::vector<decltype(value(0))> values(count);
    for (int i = 0; i < count; ++i) values[i] = value(i);
    auto* table = Empty<decltype(value(0))>(count);
    device_.Upload(table, values.data(), values.size() * sizeof(values[0]));
    return table;
  }

  // A random float is two random BF16 values.
  template <typename T>
  T* Normal(size_t count) {
    T* values = Empty<T>(count);
    device_.benchmark_support().Randomize(reinterpret_cast<Bf16*>(values), count * sizeof(T) / sizeof(Bf16), 1, Key());
    return values;
  }

  Matrix Weights(const MatrixShape& shape) {
    const Matrix matrix = {shape, Empty<std::byte>(device_.MatrixBytes(shape))};
    device_.benchmark_support().Randomize(matrix, 1 / std::sqrt(static_cast<float>(shape.cols)), Key());
    return matrix;
  }

  Rows RowsOf(const Batch& batch) {
    return {.count = batch.Count(),
            .slot = Table(batch.Count(), [&](int row) { return row / batch.rows; }),
            .position = Table(batch.Count(), [&](int row) { return batch.Position(row); })};
  }

  PageTable PagesOf(const Batch& batch) {
    return {Table(batch.Pages(), [](int page) { return page; }), batch.context / kPageTokens};
  }

  uint64_t Key() { return DeriveKey(0, keys_++); }

 private:
  Device& device_;
  std::vector<Buffer> buffers_;
  uint64_t keys_ = 0;
};

struct Operation {
  Workload workload;
  double bytes = 0;  // Of weights and cache, each counted once.
  double flops = 0;
  std::function<std::function<void()>()> copy;  // Makes new weights and cache, and returns the call that uses them.
};

template <typename Ops>
std::function<void()> Call(Operands& operands, const Ops& ops) {
  return [&device = operands.device(), ops] { device.Run(ops); };
}

Operation Gemm(Operands& operands, MatrixShape shape, int rows) {
  shape.quantized_inputs = true;
  ProjectOp op = {.rows = rows,
                  .x = operands.Normal<Bf16>(static_cast<size_t>(rows) * shape.cols),
                  .add = false,
                  .out = Hidden::Partial(operands.Empty<Bf16>(static_cast<size_t>(rows) * shape.rows), shape.rows)};
  return {.workload = {.rows = rows,
                       .hidden = kHidden,
                       .project_cols = shape.cols,
                       .fp8_activations = shape.encoding.format == WeightFormat::kFp8,
                       .fp4_activations = shape.encoding == kNvfp4},
          .bytes = static_cast<double>(operands.device().MatrixBytes(shape)),
          .flops = 2.0 * rows * shape.rows * shape.cols,
          .copy = [&operands, op, shape]() mutable {
            op.weights = operands.Weights(shape);
            return Call(operands, op);
          }};
}

// How many of `count` things some row takes, on average, if each takes `taken` at random.
double Distinct(int count, int taken, int rows) {
  return count * (1 - std::pow(1 - static_cast<double>(taken) / count, rows));
}

// The router, the shared expert and the routed ones.
Operation Experts(Operands& operands, const Encoding& encoding, int width, int rows) {
  const size_t values = static_cast<size_t>(rows) * kHidden;
  const Normed x = {operands.Normal<Bf16>(values),
                    operands.Table(rows * kHidden / kNormTile, [](int) { return float{kNormTile}; }), kHidden};
  const Rows all = operands.RowsOf({.rows = rows});
  const float* bias = operands.Table(kExperts, [](int) { return 0.0F; });
  const MoeBuffers moe = {kExpertsPerToken, operands.Empty<int32_t>(static_cast<size_t>(rows) * kExpertsPerToken)};
  const CombineOp combine = {.rows = all,
                             .moe = moe,
                             .has_shared = true,
                             .add = false,
                             .out = Hidden::Partial(operands.Empty<Bf16>(values), kHidden)};
  const auto expert_bytes = static_cast<double>(operands.device().MatrixBytes({encoding, 3 * width, kHidden}));
  return {.workload = {.rows = rows,
                       .hidden = kHidden,
                       .expert_width = width,
                       .experts = kExperts,
                       .experts_per_token = kExpertsPerToken,
                       .fp4_activations = encoding == kNvfp4},
          .bytes = (1 + Distinct(kExperts, kExpertsPerToken, rows)) * expert_bytes + sizeof(Bf16) * kExperts * kHidden,
          .flops = 2.0 * rows * kHidden * ((1 + kExpertsPerToken) * 3 * width + kExperts),
          .copy = [=, &operands] {
            const auto mlps = [&](int count) {
              const bool fp4 = encoding == kNvfp4;
              return MlpWeights{operands.Weights({encoding, 2 * width, kHidden, count, /*gated=*/true, false, fp4}),
                                operands.Weights({encoding, kHidden, width, count, false, false, fp4})};
            };
            const Router router = {operands.Weights({.rows = kExperts, .cols = kHidden}), bias, kExpertsPerToken};
            const MlpWeights shared = mlps(1);
            return Call(operands, std::array<Op, 3>{RouteOp{all, x, router, moe},
                                                    ExpertsOp{all, x, mlps(kExperts), shared, moe}, combine});
          }};
}

// Attention, the merge of its splits, and the GEMM with value_up, whose operations are not counted.
Operation Attention(Operands& operands, CacheFormat format, int heads, int value_dim, const Batch& batch) {
  const size_t queries = static_cast<size_t>(batch.Count()) * heads;
  const MatrixShape value_up = {kFp8Blocks, value_dim, kLatentDim, heads};
  const auto selected = [&](int i) {  // One key from each of kTopK equal stretches.
    const int64_t keys = batch.Position(i / kTopK) + 1;
    const int64_t begin = i % kTopK * keys / kTopK;
    return static_cast<int32_t>(begin + RandomBits(0, i) % ((i % kTopK + 1) * keys / kTopK - begin));
  };
  MlaOp op = {.rows = operands.RowsOf(batch),
              .heads = heads,
              .queries = operands.Normal<Bf16>(queries * kKeyDim),
              .selection = operands.Table(batch.Count() * kTopK, selected),
              .top_k = kTopK,
              .page_table = operands.PagesOf(batch),
              .scale = 1.0F / 16,
              .out = operands.Empty<Bf16>(queries * value_dim)};
  const double keys = batch.sequences * Distinct(batch.context, kTopK, batch.rows);
  return {.workload = {.rows = batch.Count(), .hidden = kHidden, .heads = heads, .index_top_k = kTopK},
          .bytes = keys * static_cast<double>(LatentKeyBytes(format)) +
                   static_cast<double>(operands.device().MatrixBytes(value_up)),
          .flops = 2.0 * batch.Count() * heads * kTopK * (kKeyDim + kLatentDim),
          .copy = [&operands, op, format, value_up, batch]() mutable {
            op.cache = {operands.Empty<std::byte>(LatentKeyBytes(format) * kPageTokens * batch.Pages()), format};
            operands.device().benchmark_support().Randomize(op.cache, batch.Pages(), operands.Key());
            op.value_up = operands.Weights(value_up);
            return Call(operands, op);
          }};
}

Operation Scores(Operands& operands, const Batch& batch) {
  const int queries = batch.Count() * kIndexHeads;
  const auto value = [](int i) { return ToFp8(RandomNormal(0, i)); };
  ScoreKeysOp op = {
      .rows = operands.RowsOf(batch),
      .queries = {kIndexHeads, operands.Table(queries * kIndexDim, value), operands.Normal<float>(queries)},
      .page_table = operands.PagesOf(batch),
      .top_k = kTopK,
      .scores = operands.Empty<float>(static_cast<size_t>(batch.Count()) * batch.context),
      .stride = batch.context};
  return {.workload = {.rows = batch.Count(), .hidden = kHidden, .index_heads = kIndexHeads, .index_top_k = kTopK},
          .bytes = static_cast<double>(sizeof(IndexPage) * batch.Pages()),
          .flops = 2.0 * queries * kIndexDim * (batch.context - (batch.rows - 1) / 2.0),
          .copy = [&operands, op, batch]() mutable {
            auto* cache = operands.Empty<IndexPage>(batch.Pages());
            operands.device().benchmark_support().Randomize(cache, batch.Pages(), operands.Key());
            op.cache = cache;
            return Call(operands, op);
          }};
}

Operation Selection(Operands& operands, const Batch& batch) {
  const size_t rows = batch.Count();
  const SelectKeysOp op = {.rows = operands.RowsOf(batch),
                           .scores = operands.Normal<float>(rows * batch.context),
                           .stride = batch.context,
                           .top_k = kTopK,
                           .selection = operands.Empty<int32_t>(rows * kTopK)};
  return {.workload = {.rows = batch.Count(), .hidden = kHidden, .index_top_k = kTopK},
          .copy = [&operands, op] { return Call(operands, op); }};
}

struct Case {
  std::string name;
  std::function<Operation(Operands&)> make;
};

std::vector<Case> AllCases() {
  std::vector<Case> cases;
  const auto add = [&](std::string name, auto make, auto... arguments) {
    cases.push_back({std::move(name), [=](Operands& operands) { return make(operands, arguments...); }});
  };
  for (const auto& [name, encoding] : kEncodings) {
    for (const int rows : {1, 6, 64, kPrefillRows}) {
      // q_a with kv_a, q_b, o, and the head.
      for (const auto& [outputs, inputs] :
           {std::pair(2624, kHidden), {16384, 2048}, {kHidden, 16384}, {kVocabulary, kHidden}}) {
        if (outputs == kVocabulary && (encoding.IsQuantized() || rows == kPrefillRows)) continue;
        add(fmt::format("gemm {} {}x{} rows={}", name, outputs, inputs, rows), Gemm,
            MatrixShape{encoding, outputs, inputs}, rows);
      }
    }
    for (const int width : {2048, 256}) {
      for (const int rows : {1, 6, 64, kContext}) {
        add(fmt::format("experts {} width={} rows={}", name, width, rows), Experts, encoding, width, rows);
      }
    }
  }
  for (const Batch& batch : {Batch{1, 1}, {1, 4}, {1, 6}, {32, 1}, {128, 2}, {1, kPrefillRows}}) {
    for (const auto& [name, format] : kCaches) {
      // All heads; the same with the least of value_up; and one rank's of eight.
      for (const auto& [heads, value_dim] : {std::pair(64, 256), {64, 16}, {8, 256}}) {
        add(fmt::format("attention {} heads={} values={} {}", name, heads, value_dim, batch.Name()), Attention, format,
            heads, value_dim, batch);
      }
    }
  }
  for (const Batch& batch : {Batch{1, 1}, {1, 6}, {64, 1}, {1, kPrefillRows}, {1, 1, 1 << 17}, {1, 1, 1 << 20}}) {
    add("scores " + batch.Name(), Scores, batch);
    add("top-k " + batch.Name(), Selection, batch);
  }
  return cases;
}

void Measure(Device& device, const Case& timed) {
  Operands operands(device);
  const Operation operation = timed.make(operands);
  device.ReserveWorkspace(operation.workload);
  std::vector<std::function<void()>> copies(operation.bytes > 0 ? static_cast<size_t>(kColdBytes / operation.bytes) + 1
                                                                : 1);
  std::ranges::generate(copies, operation.copy);

  // Enough calls that launching the graph is a negligible part.
  const size_t calls = RoundUp<size_t>(operation.workload.rows < kPrefillRows ? 32 : 1, copies.size());
  const std::unique_ptr<Graph> graph = device.Record([&] {
    for (size_t call = 0; call < calls; ++call) copies[call % copies.size()]();
  });
  std::vector<std::unique_ptr<Event>> ends(1 + kLaunches);
  for (std::unique_ptr<Event>& end : ends) {
    end = device.CreateEvent();
    graph->Launch();
    end->Record();
  }
  device.Synchronize();

  std::vector<double> times(kLaunches);
  for (int i = 0; i < kLaunches; ++i)
    times[i] = ends[i + 1]->MillisecondsSince(*ends[i]) * 1e3 / static_cast<double>(calls);
  std::ranges::sort(times);
  const double us = times[kLaunches / 2];
  fmt::print(
      R"({{"name": "{}", "us": {:.2f}, "spread_us": {:.2f}, "gb_per_s": {:.0f}, "tflop_per_s": {:.1f}, "device": "{}"}})"
      "\n",
      timed.name, us, times.back() - times.front(), operation.bytes / us / 1e3, operation.flops / us / 1e6,
      device.Name());
  std::fflush(stdout);
}

void Main(const std::vector<std::string_view>& arguments) {
  std::regex only("");
  bool list = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i] == "--list") {
      list = true;
    } else if (arguments[i] == "--only" && i + 1 < arguments.size()) {
      only = std::string(arguments[++i]);
    } else {
      throw Error("Usage: operations_bench [--only REGEX] [--list]");
    }
  }
  std::vector<Case> cases = AllCases();
  std::erase_if(cases, [&](const Case& timed) { return !std::regex_search(timed.name, only); });
  if (cases.empty()) throw Error("--only matches none of the names that --list prints.");
  if (list) {
    for (const Case& timed : cases) fmt::print("{}\n", timed.name);
    return;
  }
  const std::unique_ptr<Device> device = OpenDevice({});
  for (const Case& timed : cases) Measure(*device, timed);
}

}  // namespace
}  // namespace winnow

int main(int argc, char** argv) {
  try {
    winnow::Main({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
