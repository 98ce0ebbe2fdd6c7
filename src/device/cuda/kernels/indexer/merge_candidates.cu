// The top-k of a row whose keys lie on several ranks, with one block for each row. Every rank has listed its own top-k,
// so the row's are among those. Each rank finds the same threshold, and keeps its own keys that pass it.

#include "device/cuda/kernels/common/radix_select.cuh"
#include "device/cuda/kernels/mla/mla.h"

namespace winnow::cuda {
namespace {

// Writes the values among value(0) to value(count - 1) that are not negative, in order, and pads them with -1.
template <typename Value>
__device__ void Compact(int count, Value value, int32_t* to, int capacity) {
  int written = 0;
  for (int base = 0; base < count; base += 2 * kSelectThreads) {
    const int i = base + 2 * threadIdx.x;
    const int first = i < count ? value(i) : -1;
    const int second = i + 1 < count ? value(i + 1) : -1;
    const PrefixSum sums = BlockPrefixSum((first >= 0) + (second >= 0));
    const int place = written + sums.before;
    if (first >= 0 && place < capacity) to[place] = first;
    if (second >= 0 && place + (first >= 0) < capacity) to[place + (first >= 0)] = second;
    written += sums.total;
  }
  for (int i = written + threadIdx.x; i < capacity; i += kSelectThreads) to[i] = -1;
}

__global__ __launch_bounds__(kSelectThreads) void MergeCandidatesKernel(const __grid_constant__ MergeCandidatesOp op) {
  const KeyCandidates& candidates = op.candidates;
  const int row = blockIdx.x;
  const int top_k = candidates.top_k;
  const int length = __ldcg(op.rows.slot + row) < 0 ? 0 : __ldcg(op.rows.position + row) + 1;
  // The first rank holds the most keys. Beyond so many, every list is padding.
  const int listed = RoundUp(min(ContextShard{0, op.shard.ranks}.Count(length), top_k), 4);
  const int count = listed * op.shard.ranks;
  const auto score_of = [&](int i) { return candidates.Scores(row, i / listed) + i % listed; };
  const auto position_of = [&](int i) { return candidates.Positions(row, i / listed) + i % listed; };
  AwaitPredecessor();

  uint32_t least_key = 0;
  uint32_t last_tie = UINT32_MAX;  // The position up to which keys equal to the least are chosen.
  if (length > top_k) {
    const auto keys = [&](int i) { return OrderedKeys(Load4(score_of(i))); };
    const auto threshold = SelectAmong(count, keys).FindThreshold(top_k, /*exact=*/false);
    least_key = threshold.key;
    if (threshold.ties != kAllTies) {
      const auto earliness = [&](int i) {
        const uint4 its = keys(i);
        const uint4 at = *reinterpret_cast<const uint4*>(position_of(i));
        const auto of = [&](uint32_t key, uint32_t position) { return key == least_key ? ~position : 0; };
        return uint4{of(its.x, at.x), of(its.y, at.y), of(its.z, at.z), of(its.w, at.w)};
      };
      last_tie = ~SelectAmong(count, earliness).FindThreshold(threshold.ties).key;
    }
  }

  const auto chosen = [&](int rank, int i) {
    const uint32_t key = OrderedKey(candidates.Scores(row, rank)[i]);
    const int position = candidates.Positions(row, rank)[i];
    return key > least_key || (key == least_key && static_cast<uint32_t>(position) <= last_tie) ? position : -1;
  };
  const auto own = [&](int i) {
    const int position = chosen(op.shard.rank, i);
    return position < 0 ? -1 : op.shard.Count(position);
  };
  Compact(listed, own, op.selection + int64_t{row} * top_k, top_k);
  if (op.whole == nullptr) return;
  Compact(count, [&](int i) { return chosen(i / listed, i % listed); }, op.whole + int64_t{row} * top_k, top_k);
}

__global__ __launch_bounds__(kSelectThreads) void ShardSelectionKernel(const __grid_constant__ ShardSelectionOp op) {
  const int64_t line = int64_t{blockIdx.x} * op.top_k;
  AwaitPredecessor();
  const auto own = [&](int i) {
    const int position = op.whole[line + i];
    return position >= 0 && op.shard.Holds(position) ? op.shard.Count(position) : -1;
  };
  Compact(op.top_k, own, op.selection + line, op.top_k);
}

}  // namespace

void LaunchMergeCandidates(Stream& stream, const MergeCandidatesOp& op) {
  stream.Launch(MergeCandidatesKernel, {dim3(op.rows.count), kSelectThreads}, op);
}

void LaunchShardSelection(Stream& stream, const ShardSelectionOp& op) {
  stream.Launch(ShardSelectionKernel, {dim3(op.rows), kSelectThreads}, op);
}

}  // namespace winnow::cuda
