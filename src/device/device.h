#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "checkpoint/host_matrix.h"
#include "device/benchmark_support.h"
#include "device/device_spec.h"
#include "device/offload.h"
#include "device/ops.h"

namespace winnow {

// Owns an allocation, aligned to 256 bytes. Its contents start undefined.
using Buffer = std::unique_ptr<std::byte, void (*)(std::byte*)>;

// A point in the device's stream.
class Event {
 public:
  virtual ~Event() = default;
  virtual void Record() = 0;
  // Blocks until the device has passed the point. Throws Error if the device has failed or stalls.
  virtual void Wait() = 0;
  // Both events must have been passed.
  virtual double MillisecondsSince(const Event& earlier) const = 0;
};

// Operations recorded with their arguments, which read memory as it is at each launch.
class Graph {
 public:
  virtual ~Graph() = default;
  virtual void Launch() = 0;
  virtual int KernelCount() const = 0;
};

// Copies to and from pinned host memory while the device's own stream computes. Copies run in the order of the calls.
// None of the waits blocks the host.
class CopyStream {
 public:
  virtual ~CopyStream() = default;
  // `pinned` must stay unchanged until the copy has ended.
  virtual void Upload(void* to, const void* pinned, size_t bytes) = 0;
  virtual void Download(void* pinned, const void* from, size_t bytes) = 0;
  virtual void Run(const CopyPagesOp& op) = 0;
  // Later copies wait for all that the device, or another of its copy streams, has been given so far.
  virtual void WaitForDevice() = 0;
  virtual void WaitFor(CopyStream& other) = 0;
  // All that the device is given later waits for the copies so far.
  virtual void MakeDeviceWait() = 0;
};

// Which part of a Matrix a HostMatrix supplies.
enum class Placement : uint8_t { kWhole, kGate, kUp };

// Whether WriteMatrix's arguments suit one another.
inline bool SourceFits(const MatrixShape& shape, int index, const HostMatrix& source, Placement placement) {
  const int outputs = shape.gated ? shape.rows / 2 : shape.rows;
  return shape.gated == (placement != Placement::kWhole) && !(shape.gated && shape.transposed) &&
         source.encoding == shape.encoding && index >= 0 && index < shape.count &&
         source.rows == (shape.transposed ? shape.cols : outputs) &&
         source.cols == (shape.transposed ? outputs : shape.cols);
}

// A processor with one stream, which runs copies and operations in the order of the calls. A call may return before its
// work is done. One thread uses a device at a time, though not always the one that opened it.
class Device : public DeviceSpec {
 public:
  // Memory. Allocation throws Error if there is too little; the CPU commits pages only when they are touched.
  virtual Buffer Allocate(size_t bytes) = 0;
  virtual Buffer AllocatePinned(size_t bytes) = 0;              // Host memory for Download and CopyStream.
  virtual void ReserveWorkspace(const Workload& workload) = 0;  // Before any operation. Voids earlier graphs.

  // Only a GPU offloads. It takes the memory that SizeOffload gives and the cache, in place of any earlier setup's.
  virtual void ReserveOffload(const OffloadSetup& setup) = 0;
  virtual ExpertOffload* offload() = 0;  // Null until then.

  // `from` is any host memory, and may be reused as soon as the call returns.
  virtual void Upload(void* to, const void* from, size_t bytes) = 0;
  // `to` is filled once a later event is passed. Unless it is pinned, the call waits for the stream.
  virtual void Download(void* to, const void* from, size_t bytes) = 0;
  virtual void Fill(void* to, uint8_t byte, size_t bytes) = 0;

  // Weights. A source's window starts at a multiple of 64 rows.
  virtual void WriteMatrix(const Matrix& matrix, int index, const HostMatrix& source, Placement placement) = 0;

  // Runs the operations in order. Give it a layer's together: a device fuses and overlaps only those that it sees in
  // one call. That changes no result.
  virtual void Run(std::span<const Op> ops) = 0;
  void Run(const Op& op) { Run(std::span(&op, 1)); }

  // Calls `operations`, which may use Run alone, and records what it asks for instead of doing it.
  virtual std::unique_ptr<Graph> Record(const std::function<void()>& operations) = 0;
  virtual std::unique_ptr<Event> CreateEvent() = 0;
  virtual std::unique_ptr<CopyStream> CreateCopyStream() = 0;
  virtual void Synchronize() = 0;

  // For a thread that would otherwise first use the device by freeing something of it.
  virtual void SelectForCleanUp() const noexcept {}
  // The cores of its NUMA node, on which to run the thread that feeds it. None if any will do.
  virtual std::span<const int> NearbyCores() const { return {}; }

  virtual BenchmarkSupport& benchmark_support() = 0;
};

enum class DeviceKind : uint8_t { kAuto, kCpu, kCuda };

struct DeviceOptions {
  DeviceKind kind = DeviceKind::kAuto;
  int gpu = 0;
  std::optional<int> cuda_capability;  // Dispatches as on that older GPU: 80 is 8.0.
  int threads = 0;                     // 0 is one for each core that the process may use.
  int expert_threads = 0;              // For offloaded experts, which all GPUs share. See cpu::PlaceThreads.
  std::optional<std::chrono::duration<double>> wait_timeout;  // For a GPU to reach an event.
};

// A rank's stream waits for its peers', so two streams that CUDA put in one hardware queue would deadlock. This asks
// for all 32 queues instead of 8. Call it before any GPU is opened, if ranks will share one.
void ExpectSharedGpus();

// kAuto takes the GPU if it is usable, and otherwise logs why not. kCuda throws Error with that reason.
std::unique_ptr<Device> OpenDevice(const DeviceOptions& options);

}  // namespace winnow
