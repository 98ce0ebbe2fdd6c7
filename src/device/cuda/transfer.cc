#include "device/cuda/transfer.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/stall_timer.h"
#include "device/cuda/config.h"
#include "device/cuda/kernels/copy_pages.h"
#include "device/cuda/kernels/quant/pack.h"

namespace winnow::cuda {
namespace {

class CudaCopyStream final : public CopyStream {
 public:
  explicit CudaCopyStream(Stream& compute) : compute_(compute), copies_(compute.gpu(), compute.wait_timeout()) {}

  void Upload(void* to, const void* pinned, size_t bytes) override {
    copies_.Select();
    Check(cudaMemcpyAsync(to, pinned, bytes, cudaMemcpyHostToDevice, copies_.handle()), "copying to the GPU");
  }

  void Download(void* pinned, const void* from, size_t bytes) override {
    copies_.Select();
    Check(cudaMemcpyAsync(pinned, from, bytes, cudaMemcpyDeviceToHost, copies_.handle()), "copying from the GPU");
  }

  void Run(const CopyPagesOp& op) override {
    copies_.Select();
    copies_.Fence();
    LaunchCopyPages(copies_, op);
  }

  void WaitFor(CopyStream& other) override {
    StreamEvent& theirs = dynamic_cast<CudaCopyStream&>(other).copied_;
    theirs.Record();
    theirs.HoldBack(copies_);
  }

  void WaitForDevice() override {
    computed_.Record();
    computed_.HoldBack(copies_);
  }

  void MakeDeviceWait() override {
    copied_.Record();
    copied_.HoldBack(compute_);
  }

 private:
  Stream& compute_;
  Stream copies_;
  StreamEvent computed_{compute_};
  StreamEvent copied_{copies_};
};

}  // namespace

std::unique_ptr<CopyStream> MakeCopyStream(Stream& compute) { return std::make_unique<CudaCopyStream>(compute); }

Buffer AllocateOnGpu(size_t bytes) {
  void* memory = nullptr;
  Check(cudaMalloc(&memory, bytes), fmt::format("allocating {} MiB", CeilDiv<size_t>(bytes, 1 << 20)).c_str());
  return {static_cast<std::byte*>(memory), [](std::byte* owned) { cudaFree(owned); }};
}

Buffer AllocatePinnedOnHost(size_t bytes) {
  void* memory = nullptr;
  Check(cudaMallocHost(&memory, bytes), "pinning host memory");
  return {static_cast<std::byte*>(memory), [](std::byte* owned) { cudaFreeHost(owned); }};
}

StreamEvent::StreamEvent(const Stream& stream) : stream_(stream) {
  cudaEvent_t event = nullptr;
  Check(cudaEventCreate(&event), "creating an event");
  event_.reset(event);
}

void StreamEvent::Record() {
  stream_.Select();
  Check(cudaEventRecord(event_.get(), stream_.handle()), "recording an event");
}

void StreamEvent::Wait() {
  constexpr std::chrono::milliseconds kSpinTime(2);  // Past it, the step is long enough to hide a sleep.
  const Stream::Timeout timeout = stream_.wait_timeout();
  stream_.Select();
  StallTimer timer;
  cudaError_t status = cudaSuccess;
  while ((status = cudaEventQuery(event_.get())) == cudaErrorNotReady) {
    const auto waited = timer.Elapsed();
    if (timeout && waited > *timeout)
      throw Error("the GPU has stalled for {} s: see --stall-timeout", timeout->count());
    std::this_thread::yield();  // There may be more ranks than cores.
    if (waited > kSpinTime) std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
  Check(status, "running a step");
  stream_.RequireSound();
}

bool StreamEvent::HasPassed() const { return cudaEventQuery(event_.get()) != cudaErrorNotReady; }

void StreamEvent::HoldBack(Stream& other) const {
  Check(cudaStreamWaitEvent(other.handle(), event_.get(), 0), "ordering two streams");
  other.Fence();
}

double StreamEvent::MillisecondsSince(const Event& earlier) const {
  stream_.Select();
  float milliseconds = 0;
  Check(cudaEventElapsedTime(&milliseconds, dynamic_cast<const StreamEvent&>(earlier).event_.get(), event_.get()),
        "reading a timer");
  return milliseconds;
}

Uploader::Uploader(Stream& stream)
    : stream_(stream),
      drained_{StreamEvent(stream), StreamEvent(stream)},
      pinned_(AllocatePinnedOnHost(drained_.size() * kChunkBytes)),
      staged_(AllocateOnGpu(kChunkBytes)) {}

std::byte* Uploader::Reserve(size_t bytes) {
  if (used_ + bytes > kChunkBytes) {
    drained_[chunk_].Record();
    chunk_ = (chunk_ + 1) % drained_.size();
    drained_[chunk_].Wait();
    used_ = 0;
  }
  std::byte* reserved = pinned_.get() + chunk_ * kChunkBytes + used_;
  used_ += RoundUp<size_t>(bytes, 256);
  return reserved;
}

void Uploader::CopyLines(std::byte* to, const std::byte* from, size_t stride, size_t bytes, int lines) {
  // A step's small uploads are not worth waking a thread.
  const int64_t cycles = bytes * lines < kChunkBytes / 16 ? 0 : static_cast<int64_t>(bytes);
  copiers_.For(lines, cycles,
               [&](int line, int /*thread*/) { std::memcpy(to + line * bytes, from + line * stride, bytes); });
}

void Uploader::Send(void* to, const std::byte* pinned, size_t bytes) {
  Check(cudaMemcpyAsync(to, pinned, bytes, cudaMemcpyHostToDevice, stream_.handle()), "copying to the GPU");
  stream_.Fence();
}

void Uploader::Upload(void* to, const void* from, size_t bytes) {
  constexpr size_t kLineBytes = size_t{64} << 10;
  for (size_t done = 0; done < bytes; done += kChunkBytes) {
    const size_t part = std::min(kChunkBytes, bytes - done);
    std::byte* pinned = Reserve(part);
    const std::byte* source = static_cast<const std::byte*>(from) + done;
    const size_t whole = part / kLineBytes * kLineBytes;
    CopyLines(pinned, source, kLineBytes, kLineBytes, static_cast<int>(whole / kLineBytes));
    std::memcpy(pinned + whole, source + whole, part - whole);
    Send(static_cast<std::byte*>(to) + done, pinned, part);
  }
}

void Uploader::WriteMatrix(const Matrix& matrix, int index, const HostMatrix& source, Placement placement) {
  WINNOW_CHECK(SourceFits(matrix.shape, index, source, placement));
  // A part is some blocks of rows, with the lines of the tables that they use.
  const Encoding& encoding = source.encoding;
  const size_t table_bytes =
      encoding.IsQuantized() ? source.group_stride * (ScaleBytes(encoding.scale_type) + size_t{1}) : 0;
  const size_t block_bytes = kUnitCols * (source.RowBytes() + table_bytes);
  const size_t map_bytes = encoding.scattered ? source.cols * sizeof(int32_t) : 0;
  if (block_bytes + map_bytes > kChunkBytes) throw Error("a matrix of {} columns is too wide to load", source.cols);
  const int part_rows = static_cast<int>((kChunkBytes - map_bytes) / block_bytes) * kUnitCols;

  for (int first = 0; first < source.rows; first += part_rows) {
    const HostMatrix part = source.SliceRows(first, std::min(part_rows, source.rows - first));
    LaunchPack(stream_, matrix, index, Stage(part), first, placement);
  }
}

HostMatrix Uploader::Stage(const HostMatrix& part) {
  const Encoding& encoding = part.encoding;
  const int last_group = (part.cols - 1) / encoding.group_cols;
  const size_t entries = encoding.IsQuantized() ? part.Entry(part.rows - 1, last_group) + 1 : 0;
  const size_t map_bytes = encoding.scattered ? part.cols * sizeof(int32_t) : 0;
  const size_t scale_bytes = entries * ScaleBytes(encoding.scale_type);
  const size_t zero_bytes = encoding.zero_points ? entries : 0;
  std::byte* const pinned = Reserve(map_bytes + part.rows * part.RowBytes() + scale_bytes + zero_bytes);

  size_t used = 0;
  const auto append = [&]<typename T>(const T* from, size_t bytes) {
    std::copy_n(reinterpret_cast<const std::byte*>(from), bytes, pinned + used);
    return reinterpret_cast<const T*>(staged_.get() + std::exchange(used, used + bytes));
  };
  HostMatrix staged = part;
  staged.group_of = append(part.group_of, map_bytes);  // First, since it alone must be aligned.
  staged.codes = staged_.get() + used;
  staged.code_stride = part.RowBytes();
  CopyLines(pinned + used, part.codes, part.code_stride, part.RowBytes(), part.rows);
  used += part.rows * part.RowBytes();
  staged.scales = append(part.scales, scale_bytes);
  staged.zero_points = append(part.zero_points, zero_bytes);
  Send(staged_.get(), pinned, used);
  return staged;
}

}  // namespace winnow::cuda
