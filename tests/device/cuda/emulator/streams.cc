// Streams, events, graphs and launches.

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <future>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "base/channel.h"
#include "base/environment.h"
#include "device/cuda/tma_descriptor.h"
#include "state.h"
#include "threads.h"

struct CUgraph_st {
  std::shared_ptr<std::vector<std::function<void()>>> work = std::make_shared<std::vector<std::function<void()>>>();
};

struct CUstream_st {
  int gpu = emulator::CurrentGpu();
  cudaGraph_t recording = nullptr;
  double seconds = 0;  // On the simulated clock.
  winnow::Channel<std::function<void()>> queue;
  std::thread thread;
};

struct CUevent_st {
  int gpu = emulator::CurrentGpu();
  std::shared_future<double> passed;  // With the time, as it was last recorded.
};

namespace emulator {
namespace {

constexpr double kLaunchSeconds = 1e-6;

std::mutex streams_mutex;
std::set<cudaStream_t> streams;
constinit thread_local cudaStream_t running = nullptr;
constinit thread_local cudaEvent_t polled = nullptr;  // Since the thread last yielded.

std::shared_future<double> Mark(cudaStream_t stream) {
  const auto promise = std::make_shared<std::promise<double>>();
  std::shared_future<double> passed = promise->get_future();
  stream->queue.Push([promise] { promise->set_value(running->seconds); });
  return passed;
}

void LoadKernel(const void* kernel) {
  static std::set<std::pair<int, const void*>> loaded;
  static const bool kIsEager = winnow::Variable("CUDA_MODULE_LOADING") == "EAGER";
  const std::scoped_lock lock(streams_mutex);
  if (!kIsEager && loaded.emplace(CurrentGpu(), kernel).second) CountAllocation();
}

}  // namespace

void Enqueue(cudaStream_t stream, std::function<void()> work) {
  RequireCurrent(stream->gpu);
  stream->recording != nullptr ? stream->recording->work->push_back(std::move(work))
                               : stream->queue.Push(std::move(work));
}

void Drain(std::optional<int> gpu) {
  std::vector<std::shared_future<double>> marks;
  std::unique_lock lock(streams_mutex);
  for (cudaStream_t stream : streams) {
    if (gpu.value_or(stream->gpu) == stream->gpu) marks.push_back(Mark(stream));
  }
  lock.unlock();
  for (const auto& mark : marks) {
    if (mark.wait_for(std::chrono::minutes(2)) == std::future_status::timeout) {
      BreakRule("memory is freed while a kernel runs for ever");
    }
  }
}

int RunningGpu() { return running->gpu; }
void Spend(double seconds) { running->seconds += seconds; }

void CrossLink(double bytes) {
  Count(&Counts::link_bytes, static_cast<int64_t>(bytes));
  Spend(bytes / Installed().link_bytes_per_second);
}

}  // namespace emulator

// In place of the C library's, to see it called.
extern "C" int sched_yield() noexcept {
  emulator::polled = nullptr;
  return static_cast<int>(syscall(SYS_sched_yield));
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* created, int /*flags*/) {
  auto* const stream = *created = new CUstream_st;
  stream->thread = std::thread([stream] {
    emulator::running = stream;
    while (const std::function<void()> work = stream->queue.Pop()) work();
  });
  const std::scoped_lock lock(emulator::streams_mutex);
  emulator::streams.insert(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  emulator::CurrentGpu();
  {
    const std::scoped_lock lock(emulator::streams_mutex);
    emulator::streams.erase(stream);
  }
  stream->queue.Push(nullptr);
  stream->thread.join();
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (stream->recording != nullptr) return cudaErrorInvalidConfiguration;
  emulator::Mark(stream).wait();
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  emulator::CurrentGpu();
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  emulator::RequireCurrent(event->gpu);
  emulator::RequireCurrent(stream->gpu);
  if (stream->recording != nullptr) return cudaErrorInvalidConfiguration;
  event->passed = emulator::Mark(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  emulator::Enqueue(stream, [passed = event->passed] { passed.wait(); });
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  emulator::RequireCurrent(event->gpu);
  const bool passed =
      !event->passed.valid() || event->passed.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  if (std::exchange(emulator::polled, passed ? nullptr : event) == event)
    emulator::Count(&emulator::Counts::busy_polls);
  return passed ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (cudaEventQuery(start) != cudaSuccess || cudaEventQuery(end) != cudaSuccess) return cudaErrorNotReady;
  *milliseconds = static_cast<float>(1000 * (end->passed.get() - start->passed.get()));
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int /*mode*/) {
  emulator::RequireCurrent(stream->gpu);
  stream->recording = new CUgraph_st;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = std::exchange(stream->recording, nullptr);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph) {
  emulator::CountAllocation();
  *executable = new CUgraph_st(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t /*executable*/, cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  emulator::NoteCores();
  emulator::Enqueue(stream, [work = executable->work] {
    for (const auto& node : *work) node();
  });
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  emulator::CurrentGpu();
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return cudaGraphDestroy(executable); }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  emulator::CurrentGpu();
  emulator::LoadKernel(kernel);
  *attributes = {.ptxVersion = 80};
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* /*kernel*/, int /*attribute*/, int /*value*/) { return cudaSuccess; }

cudaError_t cudaLaunchEmulated(const cudaLaunchConfig_t& config, std::span<const std::byte> params,
                               std::function<void()> thread) {
  if (config.blockDim.x > emulator::kMaxThreads || config.gridDim.y > 0xFFFF || config.gridDim.z > 0xFFFF ||
      config.dynamicSmemBytes > emulator::kSharedBytes) {
    return cudaErrorInvalidConfiguration;
  }
  // No other value looks like one of our allocations. Padding may hold half of a pointer, which lands elsewhere.
  for (const void* word = nullptr; params.size() >= sizeof word; params = params.subspan(sizeof word)) {
    std::memcpy(static_cast<void*>(&word), params.data(), sizeof word);
    if (emulator::WasAllocated(word)) emulator::RequireAccess(emulator::CurrentGpu(), word);
  }
  emulator::Enqueue(config.stream, [config, thread = std::move(thread)] {
    emulator::Spend(emulator::kLaunchSeconds);
    emulator::RunGrid(config, thread);
  });
  return cudaSuccess;
}

// Only Hopper has these.
bool winnow::cuda::DescribeRows(TmaDescriptor&, Bf16*, int, int, int, int) { return false; }
void winnow::cuda::DescribeCodes(TmaDescriptor&, const PackedMatrix&, int, int) {}
