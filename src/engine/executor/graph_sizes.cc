#include "engine/executor/graph_sizes.h"

#include <algorithm>
#include <bit>

#include "engine/spec/verifier.h"
#include "model/layers/decoder_layer.h"

namespace winnow {

std::vector<int> CaptureSizes(int most, int fence) {
  std::vector<int> sizes;
  for (int rung = 0; rung < most;) {
    const int next = rung + std::max(static_cast<int>(std::bit_floor(static_cast<unsigned>(rung))) / 4, 1);
    if (rung < fence && fence < std::min(next, most)) sizes.push_back(fence);
    sizes.push_back(std::min(next, most));
    rung = next;
  }
  return sizes;
}

GraphSizes::GraphSizes(const Capacity& capacity, bool last_stage) {
  if (capacity.graphs == GraphMode::kNone) return;
  const int decode_rows = std::min(capacity.Samples(), capacity.GraphRows());
  forward = CaptureSizes(std::max(decode_rows, capacity.PiecewisePrefillRows()));
  if (!last_stage) return;
  if (capacity.Drafting().mtp_layer) drafts = CaptureSizes(std::min(capacity.slots, capacity.GraphRows()));

  if (capacity.graphs != GraphMode::kPiecewise) whole = VerifierFor(capacity).FullGraphSizes(decode_rows, capacity);
}

int64_t GraphSizes::EstimateKernels(const Capacity& capacity, const Stage& stage) const {
  const int sampling_kernels = stage.shard.ranks > 1 ? 11 : 7;  // With the head, and for a draft with its input.
  const std::vector<LayerGroup> groups = GroupByKind(stage, stage.layers);
  const DecoderLayer draft_layer(stage, stage.config.LayerCount());
  const auto layers = [&](int rows) {
    int64_t total = 0;
    for (const auto& [layer, count] : groups) total += int64_t{count} * layer.EstimateKernels(rows);
    return total;
  };
  const auto passes = [&](int count, int64_t depth) {
    return depth * (draft_layer.EstimateKernels(count) + sampling_kernels);
  };

  int64_t kernels = 0;
  for (const StepSize& size : whole) {
    kernels +=
        layers(size.rows) + sampling_kernels + passes(size.runs, VerifierFor(capacity).PassesInStep(capacity.drafts));
  }
  for (const int rows : forward) kernels += layers(rows);
  for (const int count : drafts) kernels += passes(count, capacity.drafts);
  return kernels;
}

}  // namespace winnow
