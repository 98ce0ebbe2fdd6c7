#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "base/error.h"
#include "device/device.h"
#include "support/devices.h"

namespace winnow::test {

// Passes everything on to a real device and counts it. It can also pose as a GPU of any size, and fail on demand.
class WatchedDevice : public Device {
 public:
  explicit WatchedDevice(DeviceKind kind) : real_(OpenTestDevice(kind)) {}

  std::optional<DeviceMemory> gpu_memory;
  std::atomic<bool> failing = false;
  std::atomic<size_t> allocated = 0;  // In bytes, with the workspace.
  std::atomic<int> pinned_buffers = 0;
  std::atomic<int> uploads = 0;
  std::atomic<int> downloads = 0;
  std::atomic<int> operations = 0;  // Run or recorded.
  std::atomic<int> graphs = 0;
  std::atomic<int> graph_kernels = 0;

  std::string Name() const override { return real_->Name(); }
  bool IsGpu() const override { return gpu_memory || real_->IsGpu(); }
  std::string Generation() const override { return real_->Generation(); }
  DeviceMemory Memory() const override { return gpu_memory.value_or(real_->Memory()); }
  size_t GraphBytes(int64_t count) const override { return real_->GraphBytes(count); }
  std::string KernelTier() const override { return real_->KernelTier(); }
  std::string MatrixKernel(const MatrixShape& shape) const override { return real_->MatrixKernel(shape); }
  Buffer Allocate(size_t bytes) override {
    allocated += bytes;
    return real_->Allocate(bytes);
  }
  Buffer AllocatePinned(size_t bytes) override {
    ++pinned_buffers;
    return real_->AllocatePinned(bytes);
  }
  size_t WorkspaceBytes(const Workload& workload) const override { return real_->WorkspaceBytes(workload); }
  void ReserveWorkspace(const Workload& workload) override {
    allocated += WorkspaceBytes(workload);
    real_->ReserveWorkspace(workload);
  }
  void ReserveOffload(const OffloadSetup& setup) override {
    allocated += SizeOffload(setup).workspace + setup.cache_bytes;
    real_->ReserveOffload(setup);
  }
  ExpertOffload* offload() override { return real_->offload(); }

  void Upload(void* to, const void* from, size_t bytes) override {
    if (failing) throw Error("the device fell off the bus");
    ++uploads;
    real_->Upload(to, from, bytes);
  }
  void Download(void* to, const void* from, size_t bytes) override {
    ++downloads;
    real_->Download(to, from, bytes);
  }
  void Fill(void* to, uint8_t byte, size_t bytes) override { real_->Fill(to, byte, bytes); }

  size_t MatrixBytes(const MatrixShape& shape) const override { return real_->MatrixBytes(shape); }
  void WriteMatrix(const Matrix& matrix, int index, const HostMatrix& source, Placement placement) override {
    real_->WriteMatrix(matrix, index, source, placement);
  }

  using Device::Run;
  void Run(std::span<const Op> ops) override {
    operations += static_cast<int>(ops.size());
    real_->Run(ops);
  }

  std::unique_ptr<Graph> Record(const std::function<void()>& record) override {
    std::unique_ptr<Graph> graph = real_->Record(record);
    ++graphs;
    graph_kernels += graph->KernelCount();
    return graph;
  }
  std::unique_ptr<Event> CreateEvent() override { return real_->CreateEvent(); }
  void Synchronize() override { real_->Synchronize(); }
  std::unique_ptr<CopyStream> CreateCopyStream() override { return real_->CreateCopyStream(); }
  BenchmarkSupport& benchmark_support() override { return real_->benchmark_support(); }

 private:
  std::unique_ptr<Device> real_;
};

}  // namespace winnow::test
