#include "device/cpu/cpu_device.h"

#include <hwy/targets.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <utility>
#include <vector>

#include "base/error.h"
#include "device/cpu/gemm_kernels.h"
#include "device/cpu/host.h"
#include "device/cpu/latent_cache.h"
#include "device/cpu/ops.h"
#include "device/cpu/packed_matrix.h"
#include "device/cpu/vector_kernels.h"
#include "device/dummy.h"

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

  void Randomize(const Matrix& matrix, float deviation, uint64_t key) override {
    PackRandom(context_.pool, matrix, deviation, key);
  }

  void Randomize(Bf16* values, size_t count, float deviation, uint64_t key) override {
    constexpr size_t kRun = 4096;
    context_.pool.For(static_cast<int>(CeilDiv(count, kRun)), kRun, [&](int task, int /*thread*/) {
      const size_t first = task * kRun;
      float normals[kRun];
      Bf16 rounded[kRun];
      RandomNormals(key, first, 1, kRun, normals);
      Narrow(normals, deviation, kRun, rounded);
      std::copy_n(rounded, std::min(kRun, count - first), values + first);
    });
  }

  void Randomize(const LatentCache& cache, size_t pages, uint64_t key) override {
    context_.pool.For(static_cast<int>(pages), kPageTokens * kKeyDim, [&](int page, int /*thread*/) {
      for (int64_t token = int64_t{page} * kPageTokens; token < (page + 1L) * kPageTokens; ++token) {
        float normals[kKeyDim];
        RandomNormals(key, token * kKeyDim, 1, kKeyDim, normals);
        WriteKey(cache, token, normals);
      }
    });
  }

  void Randomize(IndexPage* pages, size_t count, uint64_t key) override {
    constexpr int kValues = kPageTokens * kIndexDim;
    context_.pool.For(static_cast<int>(count), kValues, [&](int page, int /*thread*/) {
      float normals[kValues];
      RandomNormals(key, uint64_t{kValues} * page, 1, kValues, normals);
      Quantize(normals, kDummyFp8Deviation, kValues, &pages[page].keys[0][0]);
      std::fill_n(pages[page].scales, kPageTokens, 1 / kDummyFp8Deviation);
    });
  }

  void Run(const GatherOp& op) override { Submit(op); }
  void Run(const JoinDraftInputOp& op) override { Submit(op); }
  void Run(const ProjectOp& op) override { Submit(op); }
  void Run(const PrepareAttentionOp& op) override { Submit(op); }
  void Run(const ScoreKeysOp& op) override { Submit(op); }
  void Run(const SelectKeysOp& op) override { Submit(op); }
  void Run(const AttendOp& op) override { Submit(op); }
  void Run(const PrepareGroupedOp& op) override { Submit(op); }
  void Run(const AttendGroupedOp& op) override { Submit(op); }
  void Run(const FeedForwardOp& op) override { Submit(op); }
  void Run(const LogitsOp& op) override { Submit(op); }
  void Run(const OpenRowsOp& op) override { Submit(op); }
  void Run(const SampleOp& op) override { Submit(op); }
  void Run(const ProposeOp& op) override { Submit(op); }
  void Run(const ElectOp& op) override { Submit(op); }
  void Run(const LogprobsOp& op) override { Submit(op); }
  void Run(const AcceptOp& op) override { Submit(op); }
  void Run(const ExtendChainsOp& op) override { Submit(op); }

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
  void Synchronize() override { WINNOW_CHECK(recording_ == nullptr); }

  double MeasureReadBandwidth() override {
    constexpr int kRunValues = 1 << 18;
    constexpr size_t kRunBytes = kRunValues * sizeof(float);
    const auto runs = static_cast<int>(std::clamp<size_t>(Memory().free / 4 / kRunBytes, 1, 1024));
    const Buffer buffer = MapMemory(runs * kRunBytes);
    const auto run = [&](int task) { return Line(reinterpret_cast<float*>(buffer.get()), task, kRunValues); };
    context_.pool.For(runs, kRunValues, [&](int task, int /*thread*/) { std::fill_n(run(task), kRunValues, 1.0F); });

    std::chrono::duration<double> best = std::chrono::hours(1);
    for (int attempt = 0; attempt < 3; ++attempt) {
      const Clock::time_point start = Clock::now();
      context_.pool.For(runs, kRunValues,
                        [&](int task, int /*thread*/) { run(task)[0] = SumStream(run(task), kRunValues); });
      best = std::min<std::chrono::duration<double>>(best, Clock::now() - start);
    }
    return static_cast<double>(runs * kRunBytes) / best.count();
  }

  void Enqueue(Task task) { recording_ != nullptr ? recording_->Append(std::move(task)) : task(context_); }

 private:
  template <typename Op>
  void Submit(const Op& op) {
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
