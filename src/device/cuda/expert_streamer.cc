#include "device/cuda/expert_streamer.h"

#include "device/cuda/kernels/quant/pack.h"
#include "device/cuda/matrix_layout.h"

namespace winnow::cuda {

using offload::SlicedMatrix;

ExpertStreamer::ExpertStreamer(Stream& compute, const offload::GpuLayout& layout)
    : compute_(compute), copies_(compute.gpu(), compute.wait_timeout()), repacked_(layout.staging) {
  for (std::byte* memory : layout.ring) ring_.push_back({memory, StreamEvent(copies_), StreamEvent(compute_)});
}

MlpWeights ExpertStreamer::Bring(const MlpWeights& weights, const SlicedMatrix& gate_up, const SlicedMatrix& down,
                                 int first, int count) {
  Slot& slot = ring_[next_++ % ring_.size()];
  if (next_ > ring_.size()) slot.drained.HoldBack(copies_);
  const SlicedMatrix gate_up_copy = Copy(gate_up, first, count, slot.memory);
  const SlicedMatrix down_copy = Copy(down, first, count, slot.memory + gate_up_copy.Bytes());
  slot.filled.Record();

  MlpWeights batch = {{offload::Repacked(weights.gate_up.shape, count), repacked_},
                      {offload::Repacked(weights.down.shape, count)},
                      weights.limit};
  batch.down.data = repacked_ + PackedBytes(batch.gate_up.shape);
  slot.filled.HoldBack(compute_);
  LaunchRepack(compute_, batch.gate_up, gate_up_copy);
  LaunchRepack(compute_, batch.down, down_copy);
  slot.drained.Record();
  return batch;
}

SlicedMatrix ExpertStreamer::Copy(const SlicedMatrix& from, int first, int count, std::byte* to) {
  SlicedMatrix copy = from;
  copy.first = from.first.At(to);
  copy.experts = count;
  for (int slice = 0; slice < from.slices; ++slice) {
    Check(cudaMemcpyAsync(copy.Slice(0, slice), from.Slice(first, slice), count * from.SliceBytes(),
                          cudaMemcpyHostToDevice, copies_.handle()),
          "copying experts to the GPU");
  }
  bytes_ += static_cast<int64_t>(copy.Bytes());
  return copy;
}

}  // namespace winnow::cuda
