#include "engine/diagnostics/layer_comparison.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>

#include "base/random.h"
#include "engine/capacity.h"
#include "model/model.h"

namespace winnow {
namespace {

// For a pass's median row, since a few rows choose other experts. Rounding alone gives about 0.01, or 0.05 with FP8
// activations and 0.15 with FP4 ones.
constexpr double kLayerTolerance = 0.05;
constexpr double kFp8LayerTolerance = 0.12;
constexpr double kFp4LayerTolerance = 0.25;
constexpr int kChunkRows = 512;

// `count` passes of `rows` rows each, which are judged together.
struct Passes {
  int rows;
  int count;
};
constexpr std::array kDecodePasses = {Passes{40, 1}, Passes{6, 3}, Passes{1, 15}};
constexpr int kDecodeRows = 40 + 6 * 3 + 15;

std::vector<Passes> PlanPasses(int tokens) {
  std::vector<Passes> plan;
  int left = tokens - kDecodeRows;
  for (int chunks = CeilDiv(left, kChunkRows); chunks > 0; left -= plan.back().rows)
    plan.push_back({left / chunks--, 1});
  plan.insert(plan.end(), kDecodePasses.begin(), kDecodePasses.end());
  return plan;
}

// A layer's input or output, for every token.
struct HostTensors {
  std::vector<Bf16> hidden;
  std::vector<int32_t> selection;
};

HostTensors RunLayer(Device& device, const Checkpoint& checkpoint, const LayerTest& test, int layer,
                     const HostTensors& input, bool bf16_activations = true) {
  const int tokens = static_cast<int>(test.tokens.size());
  const ptrdiff_t width = checkpoint.config().ResidualWidth();
  const ptrdiff_t top_k = checkpoint.config().index_top_k;
  Model model(checkpoint,
              {.layers = LayerRange{layer, layer + 1},
               .rows = kChunkRows,
               .logit_rows = 1,
               .context = tokens,
               .cache_format = test.cache_format,
               .bf16_activations = bf16_activations},
              CeilDiv(tokens, kPageTokens), device);
  std::vector<Buffer> memory;
  const auto place = [&]<typename T>(const std::vector<T>& values) {
    std::byte* const placed =
        memory.emplace_back(device.Allocate(std::max<size_t>(values.size(), 1) * sizeof(T))).get();
    if (!values.empty()) device.Upload(placed, values.data(), values.size() * sizeof(T));
    return reinterpret_cast<T*>(placed);
  };
  std::vector<int32_t> numbers(tokens);
  std::iota(numbers.begin(), numbers.end(), 0);
  int32_t* const counting = place(numbers);  // Both the positions and the page table.
  int32_t* const slots = place(std::vector<int32_t>(kChunkRows));
  int32_t* const ids = place(test.tokens);
  const Bf16* const hidden = place(input.hidden);
  const int32_t* const selection = place(input.selection);

  HostTensors output{std::vector<Bf16>(tokens * width), std::vector<int32_t>(tokens * top_k)};
  for (int first = 0; const auto& [rows, count] : PlanPasses(tokens)) {
    for (int i = 0; i < count; ++i, first += rows) {
      const IntermediateTensors made = model.Forward(
          {{rows, slots, counting + first, ids + first}, {counting, CeilDiv(tokens, kPageTokens)}, first + rows},
          {.hidden = hidden + first * width, .selection = selection + first * top_k});
      device.Download(&output.hidden[first * width], made.hidden, rows * width * sizeof(Bf16));
      if (top_k > 0) device.Download(&output.selection[first * top_k], made.selection, rows * top_k * sizeof(int32_t));
      device.Synchronize();
    }
  }
  return output;
}

double RowError(const HostTensors& input, const HostTensors& expected, const HostTensors& actual, size_t row,
                size_t width) {
  double error = 0;
  double added = 0;
  for (size_t i = row * width; i < (row + 1) * width; ++i) {
    error += std::pow(ToFloat(actual.hidden[i]) - ToFloat(expected.hidden[i]), 2);
    added += std::pow(ToFloat(expected.hidden[i]) - ToFloat(input.hidden[i]), 2);
  }
  if (std::isnan(error)) return std::numeric_limits<double>::infinity();
  return error == 0 ? 0 : std::sqrt(error / added);
}

LayerDifference CompareLayer(Device& device, const Checkpoint& checkpoint, const LayerTest& test, int layer,
                             const HostTensors& input, const HostTensors& expected) {
  const auto median_error = [&](const HostTensors& actual, int row, int count) {
    std::vector<double> errors(count);
    for (double& error : errors) error = RowError(input, expected, actual, row++, checkpoint.config().ResidualWidth());
    std::ranges::sort(errors);
    return errors[errors.size() / 2];
  };
  const std::vector<Passes> passes = PlanPasses(static_cast<int>(test.tokens.size()));
  const HostTensors actual = RunLayer(device, checkpoint, test, layer, input);
  LayerDifference worst{.layer = layer};
  for (int row = 0; const auto& [rows, count] : passes) {
    const double error = median_error(actual, row, rows * count);
    if (error >= worst.error) worst = {.layer = layer, .rows = rows, .error = error};
    row += rows * count;
  }
  worst.agrees = worst.error <= kLayerTolerance;

  const bool has_fp4 = checkpoint.DeclaresActivations(WeightFormat::kFp4);
  if (!worst.agrees || test.bf16_activations || !(has_fp4 || checkpoint.DeclaresActivations(WeightFormat::kFp8))) {
    return worst;
  }
  // Quantised activations change which keys are selected, so they are judged on the rows that attend to all of theirs.
  const int rows = passes.front().rows;
  const int top_k = checkpoint.config().index_top_k;
  const double error = median_error(RunLayer(device, checkpoint, test, layer, input, /*bf16_activations=*/false), 0,
                                    top_k > 0 ? std::min(rows, top_k) : rows);
  if (error <= (has_fp4 ? kFp4LayerTolerance : kFp8LayerTolerance)) return worst;
  return {.layer = layer, .rows = rows, .error = error};
}

// A random one is small beside what attention adds, so that an error there reaches the FFN too. The first layer takes
// tokens instead.
HostTensors FirstInput(const Architecture& config, const LayerTest& test) {
  HostTensors input{std::vector<Bf16>(test.tokens.size() * config.ResidualWidth()),
                    std::vector<int32_t>(test.tokens.size() * config.index_top_k)};
  if (test.layers.begin == 0) return input;
  for (size_t i = 0; Bf16 & value : input.hidden) value = ToBf16(RandomNormal(0, i++) / 64);
  return input;
}

}  // namespace

std::vector<LayerDifference> CompareLayers(const Checkpoint& checkpoint, LayerTest test,
                                           std::span<Device* const> devices) {
  for (size_t i = 0; test.tokens.size() <= kMaxExactRows + kDecodeRows; ++i) test.tokens.push_back(test.tokens[i]);
  const std::unique_ptr<Device> cpu = OpenDevice({.kind = DeviceKind::kCpu});
  std::vector<LayerDifference> differences;
  HostTensors input = FirstInput(checkpoint.config(), test);
  for (int layer = test.layers.begin; layer < test.layers.end; ++layer) {
    HostTensors expected = RunLayer(*cpu, checkpoint, test, layer, input);
    for (int index = 0; Device * device : devices) {
      differences.emplace_back(CompareLayer(*device, checkpoint, test, layer, input, expected)).device = index++;
    }
    input = std::move(expected);
  }
  return differences;
}

}  // namespace winnow
