#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "device/cuda/expert_streamer.h"
#include "device/cuda/kernels/offload/offload.h"
#include "device/offload/host_experts.h"

namespace winnow::cuda {

// Owns all that one GPU needs for its offloaded experts, on both sides of the bus.
class Offloader final : public ExpertOffload {
 public:
  // For the current GPU, which must be that of `stream`. `threads` is DeviceOptions::expert_threads.
  Offloader(Stream& stream, const OffloadSetup& setup, int threads);
  Offloader(const Offloader&) = delete;
  Offloader& operator=(const Offloader&) = delete;
  ~Offloader() override;

  ExpertTraffic Traffic() const override;
  int Threads() const override { return host_.threads(); }
  HostRates Calibrate() override;
  void SetBusShare(double share) override;
  HostRates MeasureBandwidth() override;
  double MeasureBusAlone() override;

  offload::HostExperts& host() { return host_; }
  ExpertStreamer& streamer() { return streamer_; }
  const HostLink& link() const { return link_; }

  // For kernels that will post it once. Unless they are being recorded, the CPU's threads now wait for them.
  SharedGemm Share(const Matrix& matrix, const int32_t* chosen, int choices, int choices_per_input);
  // Calls `recording`, and returns how many GEMMs it shared. The CPU must be told to expect them at each launch.
  int CountShared(const std::function<void()>& recording);

 private:
  // Times the bus on one matrix, while the CPU multiplies that by so many rows, if any, or with 0 only reads it. Beside
  // a GEMM a kernel reads, as when it fetches. Otherwise the copy engine does, which is a little faster.
  HostRates Measure(int index, std::optional<int> rows);
  void CopyToStaging(const std::byte* from, size_t bytes);

  Stream& stream_;
  std::vector<MatrixShape> shapes_;
  Buffer gpu_memory_;
  offload::GpuLayout layout_;
  Buffer pinned_memory_;
  offload::PinnedLayout pinned_;
  offload::HostExperts host_;
  std::vector<Owned<void*, cudaHostUnregister>> registered_;
  ExpertStreamer streamer_;
  HostLink link_;
  std::optional<int> recorded_;
};

}  // namespace winnow::cuda
