// Times layers of GLM-5.2's routed experts in host memory, and prints a line of
// JSON for each case. A layer's time includes every hand-over between the GPU and the CPU.
//
// Usage: offloaded_experts_bench [PATTERN [THREADS]]
#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <numeric>
#include <optional>
#include <random>
#include <regex>
#include <string>
#include <vector>

#include "base/error.h"
#include "checkpoint/scheme.h"
#include "device/device.h"
#include "synthetic_routing.h"

namespace winnow {
namespace {

constexpr int kHidden = 6144;
constexpr int kWidth = 2048;
constexpr int kExperts = SyntheticRouting::kExperts;
constexpr int kExpertsPerToken = SyntheticRouting::kExpertsPerToken;
constexpr int kLayers = 2;

constexpr std::pair<const char*, Encoding> kEncodings[] = {{"int4", {WeightFormat::kInt4, ScaleType::kBf16, 1, 128}},
                                                           {"int4-g32", {WeightFormat::kInt4, ScaleType::kF16, 1, 32}},
                                                           {"nvfp4", kNvfp4},
                                                           {"fp8", kOfficialFp8.encoding}};

struct Path {
  const char* name;
  std::optional<double> bus_share;  // Otherwise as measured.
  double cache_share = 0;

  // Otherwise rows choose their experts independently.
  bool IsOneSequence() const { return cache_share > 0 && cache_share < 1; }
};
constexpr Path kPaths[] = {
    {"cpu", 0}, {"bus", 1}, {"both"}, {"cache", 1, 1}, {"mixed", {}, SyntheticRouting::kPublishedCacheShare}};

class Layers {
 public:
  Layers(Device& device, const Encoding& encoding, const Path& path)
      : device_(device),
        shapes_{{encoding, 2 * kWidth, kHidden, kExperts, /*gated=*/true}, {encoding, kHidden, kWidth, kExperts}} {
    device.ReserveOffload({std::vector(kLayers, shapes_), kMaxExactRows, kExpertsPerToken,
                           static_cast<size_t>(path.cache_share * kLayers * static_cast<double>(HostBytes(shapes_)))});
    for (int layer = 0; path.IsOneSequence() && layer < kLayers; ++layer) sequence_.emplace_back(layer);
    BenchmarkSupport& support = device.benchmark_support();
    for (int layer = 0; layer < kLayers; ++layer) {
      support.Randomize(Weights(layer).gate_up, 0.01F, 0);
      support.Randomize(Weights(layer).down, 0.01F, 1);
    }
    support.Randomize(x_.values, size_t{kMaxExactRows} * kHidden, 1, 2);
    const std::vector<float> squares(kMaxExactRows * kHidden / kNormTile, kNormTile);
    device.Upload(x_.squares, squares.data(), squares.size() * sizeof(float));
  }

  // Returns the median milliseconds of a layer.
  double Time(int rows, int steps) {
    const std::unique_ptr<Graph> graph = device_.Record([&] {
      for (int layer = 0; layer < kLayers; ++layer) {
        const MoeBuffers moe = {kExpertsPerToken, chosen_ + ptrdiff_t{layer} * rows * kExpertsPerToken, nullptr,
                                outputs_};
        device_.Run(ExpertsOp{.rows = {rows}, .x = x_, .routed = Weights(layer), .moe = moe});
      }
    });
    const std::unique_ptr<Event> start = device_.CreateEvent();
    const std::unique_ptr<Event> end = device_.CreateEvent();
    std::vector<double> times;
    for (int step = 0; step < steps; ++step) {
      Choose(rows);
      start->Record();
      graph->Launch();
      end->Record();
      end->Wait();
      times.push_back(end->MillisecondsSince(*start) / kLayers);
    }
    std::ranges::sort(times);
    return times[times.size() / 2];
  }

 private:
  template <typename T>
  T* Take(size_t count) {
    return reinterpret_cast<T*>(buffers_.emplace_back(device_.Allocate(count * sizeof(T))).get());
  }

  MlpWeights Weights(int layer) const {
    return {{.shape = shapes_.gate_up, .offloaded = 2 * layer}, {.shape = shapes_.down, .offloaded = 2 * layer + 1}};
  }

  void Choose(int rows) {
    std::vector<int32_t> all(kExperts);
    std::iota(all.begin(), all.end(), 0);
    std::vector<int32_t> chosen;
    for (int i = 0; i < kLayers * rows; ++i) {
      if (sequence_.empty()) {
        std::ranges::sample(all, std::back_inserter(chosen), kExpertsPerToken, random_);
      } else {
        std::ranges::copy(sequence_[i / rows].NextToken(), std::back_inserter(chosen));
      }
    }
    device_.Upload(chosen_, chosen.data(), chosen.size() * sizeof(int32_t));
  }

  Device& device_;
  ExpertShapes shapes_;
  std::mt19937 random_;
  std::vector<SyntheticRouting> sequence_;  // By layer.
  std::vector<Buffer> buffers_;
  Normed x_ = {Take<Bf16>(size_t{kMaxExactRows} * kHidden), Take<float>(kMaxExactRows* kHidden / kNormTile), kHidden};
  int32_t* chosen_ = Take<int32_t>(size_t{kLayers} * kMaxExactRows * kExpertsPerToken);
  Bf16* outputs_ = Take<Bf16>(size_t{kMaxExactRows} * (kExpertsPerToken + 1) * kHidden);
};

void RunAll(const std::regex& pattern, int threads) {
  const std::unique_ptr<Device> device = OpenDevice({.kind = DeviceKind::kCuda, .expert_threads = threads});
  for (const auto& [format, encoding] : kEncodings) {
    std::optional<Layers> layers;
    for (const Path& path : kPaths) {
      if (path.cache_share > 0) layers.reset();
      for (bool ready = false; const int rows : {1, 3, 32, kMaxExactRows}) {
        const std::string name = fmt::format("{} {} rows={}", format, path.name, rows);
        if (!std::regex_search(name, pattern)) continue;
        if (!layers) layers.emplace(*device, encoding, path);
        ExpertOffload& offload = *device->offload();
        if (!std::exchange(ready, true)) {
          path.bus_share ? offload.SetBusShare(*path.bus_share) : void(offload.Calibrate());
          layers->Time(path.cache_share == 1 ? kMaxExactRows : 1, path.IsOneSequence() ? 100 : 3);
        }
        const int steps = std::max(200 / rows / rows, 3);
        const ExpertTraffic before = offload.Traffic();
        const double milliseconds = layers->Time(rows, steps);
        const ExpertTraffic traffic = offload.Traffic() - before;
        const auto bytes = static_cast<double>(traffic.cache + traffic.FromHost());
        fmt::print(R"({{"name": "{}", "ms": {:.3f}, "gb_per_s": {:.0f}, "bus_share": {:.2f}, "hit_rate": {:.2f}}})"
                   "\n",
                   name, milliseconds, bytes / steps / kLayers / milliseconds / 1e6,
                   static_cast<double>(traffic.fetched) / bytes, traffic.HitRate());
        std::fflush(stdout);
      }
    }
  }
}

}  // namespace
}  // namespace winnow

int main(int argc, char** argv) try {
  winnow::RunAll(std::regex(argc > 1 ? argv[1] : ""), argc > 2 ? std::stoi(argv[2]) : 0);
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
