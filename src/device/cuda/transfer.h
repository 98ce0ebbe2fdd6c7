#pragma once

#include <array>
#include <cstddef>

#include "device/cpu/thread_pool.h"
#include "device/cuda/stream.h"
#include "device/device.h"

namespace winnow::cuda {

Buffer AllocateOnGpu(size_t bytes);
Buffer AllocatePinnedOnHost(size_t bytes);

class StreamEvent final : public Event {
 public:
  explicit StreamEvent(const Stream& stream);

  void Record() override;
  void Wait() override;
  double MillisecondsSince(const Event& earlier) const override;
  bool HasPassed() const;
  // What the other stream is given from now on waits for this event, as it was last recorded.
  void HoldBack(Stream& other) const;

 private:
  const Stream& stream_;
  Owned<cudaEvent_t, cudaEventDestroy> event_;
};

// For the current GPU, which must be that of `compute`.
std::unique_ptr<CopyStream> MakeCopyStream(Stream& compute);

// Copies from the host through a ring of pinned memory, so that the caller waits only when the ring is full.
class Uploader {
 public:
  explicit Uploader(Stream& stream);

  void Upload(void* to, const void* from, size_t bytes);
  void WriteMatrix(const Matrix& matrix, int index, const HostMatrix& source, Placement placement);

 private:
  static constexpr size_t kChunkBytes = size_t{8} << 20;
  static constexpr int kCopiers = 4;  // One thread cannot fill the link.

  // Pinned memory that no copy is reading. At most kChunkBytes.
  std::byte* Reserve(size_t bytes);
  // Packs `lines` lines of `bytes`, which lie `stride` apart, into pinned memory.
  void CopyLines(std::byte* to, const std::byte* from, size_t stride, size_t bytes, int lines);
  void Send(void* to, const std::byte* pinned, size_t bytes);
  // Returns a copy in `staged_`.
  HostMatrix Stage(const HostMatrix& part);

  Stream& stream_;
  cpu::ThreadPool copiers_{kCopiers};
  std::array<StreamEvent, 2> drained_;  // By chunk.
  Buffer pinned_;
  Buffer staged_;  // One chunk on the GPU, for weights that wait to be packed.
  size_t chunk_ = 0;
  size_t used_ = 0;
};

}  // namespace winnow::cuda
