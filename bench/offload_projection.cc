// Projects GLM-5.2 Int4-Int8Mix with all of its routed experts in host memory. The expert cache and the division of
// misses are the real ones. The CPU, the bus and the GPU only take time, by their bandwidths: see docs/performance.md.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "device/offload/work_divider.h"
#include "synthetic_routing.h"

namespace winnow {
namespace {

using offload::Job;
using offload::WorkDivider;
using Locality = SyntheticRouting::Locality;

constexpr int kExperts = SyntheticRouting::kExperts;
constexpr int kSparseLayers = 75;
constexpr int kSteps = 4000;  // After as many that fill the cache.
constexpr Encoding kInt4 = {WeightFormat::kInt4, ScaleType::kBf16, 1, 128};
constexpr std::array<MatrixShape, 2> kShapes = {{{kInt4, 4096, 6144, kExperts, true}, {kInt4, 6144, 2048, kExperts}}};

// Measured beside an H200.
constexpr double kHandOverSeconds = 30e-6;  // For each of a layer's two GEMMs.
constexpr double kGpuEfficiency = 0.7;      // Of its memory bandwidth.
// That a step reads of weights and KV cache at 8K of context, besides routed experts. A draft pass reads the second.
constexpr double kOtherBytes = 19.7e9;
constexpr double kDraftBytes = 2.3e9;
// The published chance that all drafts up to this one are accepted.
constexpr std::array kSurvival = {0.84, 0.66, 0.49};

// Bytes a second, with the CPU and the bus reading at once.
struct Machine {
  const char* name;
  double cpu;
  double bus;
  double gpu;
  double cache_share;
};

// The first is there to be checked against offloaded_experts_bench. The second's memory gives 300 GB/s in all.
constexpr Machine kMachines[] = {{"H200 and 16 cores", 63e9, 39e9, 4520e9, SyntheticRouting::kPublishedCacheShare},
                                 {"RTX PRO 6000 and 8 channels of DDR5", 259e9, 41e9, 1792e9, 0.13}};

struct Layer {
  double seconds = 0;  // Of its routed experts, in a step.
  double hit_rate = 0;
};

Layer Simulate(const Machine& machine, const Locality& locality, int rows) {
  Layer layer;
  const auto gpu = std::make_unique<offload::WorkList>();
  std::vector<Job> cpu;
  for (const MatrixShape& shape : kShapes) {
    const offload::SlicedMatrix matrix = offload::Sliced(shape);
    const auto bytes = static_cast<double>(matrix.SliceBytes());
    WorkDivider divider(kExperts, matrix.slices, static_cast<int>(machine.cache_share * kExperts * matrix.slices));
    divider.set_costs({.bus = bytes / machine.bus, .cpu = bytes / machine.cpu});
    SyntheticRouting routing(1, locality);
    double hits = 0;
    double slices = 0;
    for (int step = -kSteps; step < kSteps; ++step) {
      std::vector<int32_t> chosen;
      for (int row = 0; row < rows; ++row) std::ranges::copy(routing.NextToken(), std::back_inserter(chosen));
      const WorkDivider::Division division = divider.Divide(chosen, *gpu, cpu);
      if (step < 0) continue;
      const auto on_cpu = static_cast<double>(cpu.size());
      const double slowest = std::max(
          {on_cpu / machine.cpu, division.fetches / machine.bus, gpu->job_count / (kGpuEfficiency * machine.gpu)});
      layer.seconds += (kHandOverSeconds + slowest * bytes) / kSteps;
      hits += division.hits;
      slices += gpu->job_count + on_cpu;
    }
    layer.hit_rate += hits / slices / kShapes.size();
  }
  return layer;
}

void DescribeRouting(const Locality& locality) {
  constexpr double kShare = SyntheticRouting::kPublishedCacheShare;
  SyntheticRouting routing(1, locality);
  double popular = 0;
  double shared = 0;
  double hits = 0;
  std::vector<int32_t> before;
  std::vector<int32_t> lru;  // The newest last.
  for (int token = 0; token < kSteps; ++token) {
    const std::vector<int32_t>& chosen = routing.NextToken();
    for (const int expert : chosen) {
      popular += expert < kShare * kExperts ? 1 : 0;
      shared += static_cast<double>(std::ranges::count(before, expert));
    }
    for (const int expert : chosen) {
      hits += static_cast<double>(std::erase(lru, expert));
      lru.push_back(expert);
    }
    while (static_cast<double>(lru.size()) > kShare * kExperts) lru.erase(lru.begin());
    before = chosen;
  }
  const double choices = kSteps * SyntheticRouting::kExpertsPerToken;
  fmt::print(
      "Experts recur after {} tokens: a cache of {:.1f}% hits {:.0f}% if it is fixed, and {:.0f}% under plain LRU. "
      "Neighbours share "
      "{:.0f}%\n",
      locality.mean_age, 100 * kShare, 100 * popular / choices, 100 * hits / choices, 100 * shared / choices);
}

void Project(const Machine& machine, const Locality& locality) {
  const double gpu = kGpuEfficiency * machine.gpu;
  const Layer one = Simulate(machine, locality, 1);
  fmt::print("  {}: {:.3f} ms for a layer's experts, {:.0f}% hits. Tokens/s with 0 to {} drafts:", machine.name,
             1e3 * one.seconds, 100 * one.hit_rate, kSurvival.size());
  double tokens = 1;
  for (int drafts = 0; drafts <= std::ssize(kSurvival); ++drafts) {
    if (drafts > 0) tokens += kSurvival[drafts - 1];
    const double step = kOtherBytes / gpu + kSparseLayers * Simulate(machine, locality, 1 + drafts).seconds;
    const double pass = kDraftBytes / gpu + 2 * one.seconds;  // Its experts are int8.
    fmt::print(" {:.1f}", tokens / (step + drafts * pass));
  }
  fmt::print("\n");
}

}  // namespace
}  // namespace winnow

int main() {
  using namespace winnow;
  for (const Locality& locality : SyntheticRouting::kLocalities) {
    DescribeRouting(locality);
    for (const Machine& machine : kMachines) Project(machine, locality);
  }
}
