#pragma once

#include <atomic>
#include <cstdint>
#include <deque>

#include "device/cuda/transfer.h"
#include "device/ffn_ops.h"
#include "device/offload/layout.h"

namespace winnow::cuda {

// Brings batches of offloaded experts to the tensor cores, for a large pass. The copies wait only for room in the ring,
// and the host launches layers ahead of the GPU. So a layer's first batches arrive while the layer before it runs.
class ExpertStreamer {
 public:
  ExpertStreamer(Stream& compute, const offload::GpuLayout& layout);

  // Returns experts `first` to `first` + `count` - 1, which last until the next call. `weights` gives their shapes.
  MlpWeights Bring(const MlpWeights& weights, const offload::SlicedMatrix& gate_up, const offload::SlicedMatrix& down,
                   int first, int count);

  int64_t bytes() const { return bytes_; }

 private:
  struct Slot {
    std::byte* memory;
    StreamEvent filled;
    StreamEvent drained;
  };

  // Returns the copy, at `to`.
  offload::SlicedMatrix Copy(const offload::SlicedMatrix& from, int first, int count, std::byte* to);

  Stream& compute_;
  Stream copies_;
  std::byte* repacked_;
  std::deque<Slot> ring_;
  size_t next_ = 0;
  std::atomic<int64_t> bytes_ = 0;
};

}  // namespace winnow::cuda
