#include "engine/executor/graph_sizes.h"

#include <algorithm>
#include <bit>

#include "model/layers/decoder_layer.h"

namespace winnow {
namespace {

// Every number up to 8, and then four to each doubling: under a fifth is padding. None is padded past `fence`.
std::vector<int> Ladder(int most, int fence = kMaxExactRows) {
  std::vector<int> sizes;
  for (int rung = 0; rung < most;) {
    const int next = rung + std::max(static_cast<int>(std::bit_floor(static_cast<unsigned>(rung))) / 4, 1);
    if (rung < fence && fence < std::min(next, most)) sizes.push_back(fence);
    sizes.push_back(std::min(next, most));
    rung = next;
  }
  return sizes;
}

}  // namespace

GraphSizes::GraphSizes(const Capacity& capacity, bool last_stage) {
  if (capacity.graphs == GraphMode::kNone) return;
  const int decode_rows = std::min(capacity.Samples(), capacity.rows);
  forward = Ladder(std::max(decode_rows, capacity.PiecewisePrefillRows()));
  if (!last_stage) return;
  if (capacity.drafts > 0) drafts = Ladder(capacity.slots);

  if (capacity.graphs == GraphMode::kPiecewise) return;
  if (capacity.IsPipeline()) {
    for (const int rows : Ladder(decode_rows)) whole.push_back(StepSize::OfRows(rows, capacity.slots));
    return;
  }
  for (const int count : Ladder(decode_rows / capacity.chain, kMaxExactRows / capacity.chain)) {
    whole.push_back(StepSize::OfChains(count, capacity.chain));
  }
}

int64_t GraphSizes::EstimateKernels(const Capacity& capacity, const Stage& stage) const {
  const int sampling_kernels = stage.shard.ranks > 1 ? 11 : 7;  // With the head, and for a draft with its input.
  const std::vector<DecoderLayer> held = HeldLayers(stage);
  const auto layers = [&](int rows) {
    int64_t count = 0;
    for (int i = 0; i < stage.layers.end - stage.layers.begin; ++i) count += held[i].EstimateKernels(rows);
    return count;
  };
  const auto passes = [&](int count) {
    return int64_t{capacity.drafts} * (held.back().EstimateKernels(count) + sampling_kernels);
  };

  int64_t kernels = 0;
  for (const StepSize& size : whole) {
    kernels += layers(size.rows) + sampling_kernels + (capacity.IsPipeline() ? 0 : passes(size.runs));
  }
  for (const int rows : forward) kernels += layers(rows);
  for (const int count : drafts) kernels += passes(count);
  return kernels;
}

}  // namespace winnow
