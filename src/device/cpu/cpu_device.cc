#include "device/cpu/cpu_device.h"

#include <hwy/targets.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <utility>
#include <vector>

#include "base/error.h"
#include "device/cpu/benchmark_support.h"
#include "device/cpu/host.h"
#include "device/cpu/ops.h"
#include "device/cpu/packed_matrix.h"

namespace winnow::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// Work is done by the time its call returns, so an event is only a time.
class CpuEvent final : public Event {
 public:
  void Record() override { time_ = Clock::now(); }
  void Wait() override {}
  double MillisecondsSince(const Event& earlier) const override {
    return std::chrono::duration<double, std::milli>(time_ - static_cast<const CpuEvent&>(earlier).time_).count();
  }

 private:
  Clock::time_point time_;
};

class CpuCopyStream final : public CopyStream {
 public:
  void Upload(void* to, const void* pinned, size_t bytes) override {
    std::copy_n(static_cast<const std::byte*>(pinned), bytes, static_cast<std::byte*>(to));
  }
  void Download(void* pinned, const void* from, size_t bytes) override { Upload(pinned, from, bytes); }
  void Run(const CopyPagesOp& op) override { CopyPages(op); }
  void WaitForDevice() override {}
  void WaitFor(CopyStream& /*other*/) override {}
  void MakeDeviceWait() override {}
};

// It holds copies of its operations, and is as strict as a GPU's graph, so that misuse shows without a GPU.
class CpuGraph final : public Graph {
 public:
  CpuGraph(Context& context, const int& generation)
      : context_(context), generation_(generation), recorded_generation_(generation) {}

  void Append(Task task) { operations_.push_back(std::move(task)); }

  void Launch() override {
    WINNOW_CHECK(generation_ == recorded_generation_);
    for (const auto& operation : operations_) operation(context_);
  }

  int KernelCount() const override { return static_cast<int>(operations_.size()); }

 private:
  Context& context_;
  const int& generation_;
  int recorded_generation_;
  std::vector<Task> operations_;
};

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(int threads) : context_(threads) {}

  std::string Name() const override {
    const int threads = context_.pool.threads();
    return fmt::format("CPU ({} thread{}, {})", threads, threads == 1 ? "" : "s", KernelTier());
  }
  bool IsGpu() const override { return false; }
  std::string Generation() const override { return KernelTier(); }

  std::string KernelTier() const override {
    const int64_t targets = hwy::SupportedTargets() & HWY_TARGETS;  // The lowest bit is the best.
    return hwy::TargetName(targets & -targets);
  }

  std::string MatrixKernel(const MatrixShape& shape) const override {
    constexpr std::array kNames = {"bf16", "f16", "fp8", "int8", "int4", "fp4"};
    return kNames.at(static_cast<size_t>(shape.encoding.format));
  }

  DeviceMemory Memory() const override { return HostMemory(); }
  Buffer Allocate(size_t bytes) override { return MapMemory(bytes); }
  Buffer AllocatePinned(size_t bytes) override { return MapMemory(bytes); }

  size_t WorkspaceBytes(const Workload& workload) const override {
    return Workspace(workload, context_.pool.threads(), nullptr).bytes;
  }

  size_t GraphBytes(int64_t /*kernels*/) const override { return 0; }

  void ReserveWorkspace(const Workload& workload) override {
    workspace_memory_ = MapMemory(WorkspaceBytes(workload));
    context_.workspace = Workspace(workload, context_.pool.threads(), workspace_memory_.get());
    ++generation_;
  }

  void ReserveOffload(const OffloadSetup& /*setup*/) override { throw Error("only a GPU can offload experts"); }
  ExpertOffload* offload() override { return nullptr; }

  void Upload(void* to, const void* from, size_t bytes) override { Copy(to, from, bytes); }
  void Download(void* to, const void* from, size_t bytes) override { Copy(to, from, bytes); }

  void Fill(void* to, uint8_t byte, size_t bytes) override {
    WINNOW_CHECK(recording_ == nullptr);
    std::fill_n(static_cast<uint8_t*>(to), bytes, byte);
  }

  size_t MatrixBytes(const MatrixShape& shape) const override { return PackedBytes(shape); }

  void WriteMatrix(const Matrix& matrix, int index, const HostMatrix& source, Placement placement) override {
    Pack(context_.pool, matrix, index, source, placement);
  }

  void Run(std::span<const Op> ops) override {
    for (const Op& op : ops) std::visit([this](const auto& each) { Submit(each); }, op);
  }

  std::unique_ptr<Graph> Record(const std::function<void()>& operations) override {
    WINNOW_CHECK(recording_ == nullptr);
    recording_ = std::make_unique<CpuGraph>(context_, generation_);
    try {
      operations();
    } catch (...) {
      recording_.reset();
      throw;
    }
    return std::move(recording_);
  }

  std::unique_ptr<Event> CreateEvent() override { return std::make_unique<CpuEvent>(); }
  std::unique_ptr<CopyStream> CreateCopyStream() override { return std::make_unique<CpuCopyStream>(); }
  void Synchronize() override { WINNOW_CHECK(recording_ == nullptr); }
  BenchmarkSupport& benchmark_support() override { return *benchmark_support_; }

  void Enqueue(Task task) { recording_ != nullptr ? recording_->Append(std::move(task)) : task(context_); }

 private:
  template <typename Operation>
  void Submit(const Operation& op) {
    if (recording_ != nullptr) {
      recording_->Append([op](Context& context) { Execute(context, op); });
    } else {
      Execute(context_, op);
    }
  }

  void Copy(void* to, const void* from, size_t bytes) const {
    WINNOW_CHECK(recording_ == nullptr);
    std::copy_n(static_cast<const std::byte*>(from), bytes, static_cast<std::byte*>(to));
  }

  Context context_;
  std::unique_ptr<BenchmarkSupport> benchmark_support_ = MakeBenchmarkSupport(context_.pool);
  Buffer workspace_memory_{nullptr, nullptr};
  int generation_ = 0;  // Of the workspace.
  std::unique_ptr<CpuGraph> recording_;
};

}  // namespace

void Enqueue(Device& device, Task task) { dynamic_cast<CpuDevice&>(device).Enqueue(std::move(task)); }

}  // namespace winnow::cpu

namespace winnow {

std::unique_ptr<Device> OpenCpuDevice(int threads) {
  return std::make_unique<cpu::CpuDevice>(threads > 0 ? threads : cpu::UsableCores());
}

}  // namespace winnow
