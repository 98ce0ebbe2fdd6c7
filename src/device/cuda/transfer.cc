#include "device/cuda/transfer.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>

#include "base/error.h"
#include "device/cuda/kernels/packed_matrix.h"

namespace winnow::cuda {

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

StreamEvent::StreamEvent(cudaStream_t stream) : stream_(stream) {
  cudaEvent_t event = nullptr;
  Check(cudaEventCreate(&event), "creating an event");
  event_.reset(event);
}

void StreamEvent::Record() { Check(cudaEventRecord(event_.get(), stream_), "recording an event"); }

void StreamEvent::Wait() {
  using std::chrono::steady_clock;
  constexpr std::chrono::seconds kDeadline(300);
  constexpr std::chrono::milliseconds kSpinTime(2);  // Past it, the step is long enough to hide a sleep.
  const auto start = steady_clock::now();
  cudaError_t status = cudaSuccess;
  while ((status = cudaEventQuery(event_.get())) == cudaErrorNotReady) {
    const auto waited = steady_clock::now() - start;
    if (waited > kDeadline) throw Error("the GPU has not finished a step in {} s", kDeadline.count());
    if (waited > kSpinTime) std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
  Check(status, "running a step");
}

double StreamEvent::MillisecondsSince(const Event& earlier) const {
  float milliseconds = 0;
  Check(cudaEventElapsedTime(&milliseconds, dynamic_cast<const StreamEvent&>(earlier).event_.get(), event_.get()),
        "reading a timer");
  return milliseconds;
}

Uploader::Uploader(Queue& queue)
    : queue_(queue),
      drained_{StreamEvent(queue.stream()), StreamEvent(queue.stream())},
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

void Uploader::Send(void* to, const std::byte* pinned, size_t bytes) {
  Check(cudaMemcpyAsync(to, pinned, bytes, cudaMemcpyHostToDevice, queue_.stream()), "copying to the GPU");
  queue_.Fence();
}

void Uploader::Upload(void* to, const void* from, size_t bytes) {
  for (size_t done = 0; done < bytes; done += kChunkBytes) {
    const size_t part = std::min(kChunkBytes, bytes - done);
    std::byte* pinned = Reserve(part);
    std::memcpy(pinned, static_cast<const std::byte*>(from) + done, part);
    Send(static_cast<std::byte*>(to) + done, pinned, part);
  }
}

void Uploader::WriteMatrix(const Matrix& matrix, int index, const HostMatrix& source, Placement placement) {
  WINNOW_CHECK(source.format == matrix.shape.format);
  // A part is some bands of kStagedBlock rows, followed by their scales.
  const size_t row_bytes = static_cast<size_t>(source.cols) * BitsPerWeight(source.format) / 8;
  const int band_scales = source.scales != nullptr ? CeilDiv(source.cols, kStagedBlock) : 0;
  const auto part_rows =
      static_cast<int>(kChunkBytes / (kStagedBlock * row_bytes + band_scales * sizeof(float))) * kStagedBlock;
  if (part_rows == 0) throw Error("a matrix of {} columns is too wide to load", source.cols);

  for (int first = 0; first < source.rows; first += part_rows) {
    const int rows = std::min(part_rows, source.rows - first);
    const int scale_count = CeilDiv(rows, kStagedBlock) * band_scales;
    const size_t code_bytes = rows * row_bytes;
    const size_t bytes = code_bytes + scale_count * sizeof(float);
    std::byte* pinned = Reserve(bytes);
    for (int row = 0; row < rows; ++row) std::memcpy(pinned + row * row_bytes, source.Row(first + row), row_bytes);
    auto* scales = reinterpret_cast<float*>(pinned + code_bytes);
    for (int i = 0; i < scale_count; ++i) {
      scales[i] = source.Scale(first + i / band_scales * kStagedBlock, i % band_scales * kStagedBlock);
    }
    Send(staged_.get(), pinned, bytes);
    const auto* staged_scales = reinterpret_cast<const float*>(staged_.get() + code_bytes);
    LaunchPack(queue_, matrix, index, {staged_.get(), staged_scales, first, rows, source.cols}, placement);
  }
}

}  // namespace winnow::cuda
