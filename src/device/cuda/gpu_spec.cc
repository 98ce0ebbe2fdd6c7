#include "device/cuda/gpu_spec.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <limits>
#include <memory>

#include "base/error.h"
#include "base/units.h"

namespace winnow {
namespace cuda {
namespace {

// A described GPU is taken to be the largest card of its capability.
struct Card {
  int capability;
  const char* name;
  int multiprocessors;
};
constexpr auto kCards = std::to_array<Card>({{80, "A100", 108},
                                             {86, "A40", 84},
                                             {89, "L40S", 142},
                                             {90, "H100", 132},
                                             {100, "B200", 148},
                                             {103, "B300", 160},
                                             {120, "RTX PRO 6000", 188}});

class DescribedGpu final : public GpuSpec<DeviceSpec> {
 public:
  DescribedGpu(std::string name, const Gpu& gpu, size_t bytes)
      : GpuSpec(std::move(name), gpu.capability, gpu),
        bytes_(bytes),
        driver_(std::min(bytes, EstimateDriverBytes(gpu))) {}

  DeviceMemory Memory() const override { return {.total = bytes_, .free = bytes_ - driver_, .driver = driver_}; }

 private:
  size_t bytes_;
  size_t driver_;
};

}  // namespace

// A context grows with the threads that the GPU can hold at once, mostly because each of them has a stack.
size_t EstimateDriverBytes(const Gpu& gpu) {
  constexpr size_t kThreadBytes = 2048;
  constexpr size_t kCodeAndStagingBytes = size_t{24} << 20;
  const bool for_data_centres = gpu.capability == 80 || (gpu.capability >= 90 && gpu.capability < 110);
  return kThreadBytes * gpu.multiprocessors * (for_data_centres ? 2048 : 1536) + kCodeAndStagingBytes;
}

std::string TierName(const Gpu& gpu) {
  return fmt::format("capability {}.{}: {}, {} KiB of shared memory, {} dependent launch{}", gpu.capability / 10,
                     gpu.capability % 10, gpu.warpgroups ? "wgmma" : "mma.sync", gpu.shared_bytes / 1024,
                     gpu.HasDependentLaunch() ? "with" : "no", gpu.library ? ", CUTLASS for large GEMMs" : "");
}

std::string GenerationName(int capability) {
  if (capability < 89) return "Ampere";
  if (capability < 100) return capability == 89 ? "Ada" : "Hopper";
  return fmt::format("compute capability {}.x", capability / 10);
}

}  // namespace cuda

std::unique_ptr<DeviceSpec> DescribeGpu(size_t bytes, int capability, std::string name) {
  const auto* later = std::ranges::upper_bound(cuda::kCards, capability, {}, &cuda::Card::capability);
  if (later == cuda::kCards.begin()) throw Error("--cuda-capability must be at least 8.0, which is Ampere's");
  const cuda::Card& card = *std::prev(later);
  const cuda::Gpu real = {capability, card.multiprocessors, std::numeric_limits<size_t>::max()};
  if (name.empty()) name = fmt::format("{}-class GPU of {}", card.name, Bytes(bytes));
  return std::make_unique<cuda::DescribedGpu>(std::move(name), cuda::DispatchAs(real, capability), bytes);
}

}  // namespace winnow
