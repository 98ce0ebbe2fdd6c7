#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "device/cuda/dispatch.h"
#include "device/cuda/matrix_layout.h"
#include "device/cuda/workspace.h"
#include "device/device_spec.h"

// A GPU's sizes and kernels. They need no GPU or CUDA toolkit.
namespace winnow::cuda {

// Estimates of what the driver allocates by itself. The engine's GpuMemory test prints the real figures.
size_t EstimateDriverBytes(const Gpu& gpu);
inline constexpr size_t kGraphKernelBytes = size_t{5} << 10;

std::string TierName(const Gpu& gpu);
std::string GenerationName(int capability);

// The real device and a described one both derive from this, so a plan cannot differ from what is allocated.
template <typename Interface>
class GpuSpec : public Interface {
 public:
  // `capability` is the card's own, and `gpu` how its kernels are chosen.
  GpuSpec(std::string name, int capability, const Gpu& gpu)
      : name_(std::move(name)), capability_(capability), gpu_(gpu) {}

  std::string Name() const final { return name_; }
  bool IsGpu() const final { return true; }
  std::string Generation() const final { return GenerationName(capability_); }

  size_t MatrixBytes(const MatrixShape& shape) const final { return PackedBytes(shape); }
  size_t WorkspaceBytes(const Workload& workload) const final { return LayOutWorkspace(gpu_, workload, nullptr).bytes; }
  size_t GraphBytes(int64_t kernels) const final { return kGraphKernelBytes * kernels; }

  std::string KernelTier() const final { return TierName(gpu_); }
  std::string MatrixKernel(const MatrixShape& shape) const final { return DequantizerName(ChooseDequantizer(shape)); }

 private:
  std::string name_;
  int capability_;
  Gpu gpu_;
};

}  // namespace winnow::cuda
