#pragma once

#include "device/cuda/kernels/mla/mla.h"
#include "device/cuda/kernels/quant/convert.cuh"

// What the two prefill kernels share. Their blocks are persistent, and claim jobs from the query tiles that
// LaunchMergeSelections has listed.
namespace winnow::cuda {

// Up to 64 of a query tile's queries, in the order of MlaOp::queries.
class PrefillJob {
 public:
  __device__ PrefillJob(const MlaPrefillParams& params, int index)
      : params_(params),
        query_tile_(params.query_tiles[index / Parts(params)]),
        skipped_(index % Parts(params) * kBlockQueries) {}

  __device__ static int Parts(const MlaPrefillParams& params) { return CeilDiv(params.op.heads, int{kBlockQueries}); }

  __device__ const ListedTile* list() const { return params_.lists + query_tile_.first_tile; }
  // The compiler learns that all lanes agree.
  __device__ int tiles() const { return __shfl_sync(kAllLanes, query_tile_.tiles, 0); }

  __device__ int Row(int query) const { return (skipped_ + query) / Heads(); }
  __device__ bool Has(int query) const {
    return Row(query) < params_.query_tile_rows && (query_tile_.members >> Row(query) & 1);
  }
  __device__ int64_t Index(int query) const { return int64_t{query_tile_.first_row} * Heads() + skipped_ + query; }

 private:
  __device__ int Heads() const { return params_.op.heads; }

  const MlaPrefillParams& params_;
  SparseQueryTile query_tile_;
  int skipped_;
};

// Each job ends in one claim, and the last of all leaves the counters as zeros.
__device__ inline int ClaimJob(QueryTileCounters& counters, int jobs) {
  const int claim = atomicAdd(&counters.claimed_jobs, 1);
  if (claim == jobs - 1) counters = {};
  return gridDim.x + claim;
}

template <typename Combine>
__device__ float QuadReduce(float value, Combine combine) {
  value = combine(value, ShuffleXor(value, 1));
  return combine(value, ShuffleXor(value, 2));
}

// The operand that 16 columns of sums make, with a factor for each query.
__device__ inline uint4 PackFragment(const float* sums, float2 factors = {1, 1}) {
  return {PackBf16(sums[0] * factors.x, sums[1] * factors.x), PackBf16(sums[2] * factors.y, sums[3] * factors.y),
          PackBf16(sums[4] * factors.x, sums[5] * factors.x), PackBf16(sums[6] * factors.y, sums[7] * factors.y)};
}

// Of a thread's two queries. Scores are counted from a level that rises only when one is far above it, so the sums
// seldom have to decay.
class PrefillSoftmax {
 public:
  static constexpr uint32_t kNoDecay = PowerOfTwo(0);

  // Turns a tile's dots into probabilities, and returns the decays of the earlier ones. A whole warp calls it.
  template <int kDots>
  __device__ uint32_t Weigh(float (&dots)[kDots], const uint2 (&masks)[2], float scale) {
    if (__any_sync(kAllLanes, ~(masks[0].x & masks[0].y & masks[1].x & masks[1].y) != 0)) {
#pragma unroll
      for (int i = 0; i < kDots; ++i) {
        const uint32_t bits = (i < 16 ? masks[Query(i)].x : masks[Query(i)].y) >> Lane() % 4 * 2;
        if ((bits >> (i % 16 / 4 * 8 + i % 2) & 1) == 0) dots[i] = -INFINITY;
      }
    }
    float runs[4] = {dots[0], dots[1], dots[2], dots[3]};
#pragma unroll
    for (int i = 4; i < kDots; ++i) runs[i % 4] = fmaxf(runs[i % 4], dots[i]);
    const float peaks[2] = {scale * fmaxf(runs[0], runs[1]), scale * fmaxf(runs[2], runs[3])};

    uint32_t decays = kNoDecay;
    if (__any_sync(kAllLanes, fmaxf(peaks[0] - levels_[0], peaks[1] - levels_[1]) > kHeadroom)) {
      decays = PackBf16(Raise(0, peaks[0]), Raise(1, peaks[1]));
    }
#pragma unroll
    for (int i = 0; i < kDots; ++i) totals_[Query(i)] += dots[i] = Exp2(fmaf(dots[i], scale, -levels_[Query(i)]));
    return decays;
  }

  __device__ float Inverse(int query) const {
    const float total = QuadReduce(totals_[query], Add{});
    return total == 0 ? 0 : __fdividef(1, total);
  }

 private:
  static constexpr float kHeadroom = 10;  // In bits.

  __device__ static constexpr int Query(int sum) { return sum / 2 % 2; }

  __device__ float Raise(int query, float peak) {
    const float level = fmaxf(levels_[query], ceilf(QuadReduce(peak, Max{})));
    const float decay = Exp2(levels_[query] - level);
    levels_[query] = level;
    totals_[query] *= decay;
    return decay;
  }

  float levels_[2] = {-1e30F, -1e30F};  // Finite, so that a tile may have none of a row's keys.
  float totals_[2] = {};                // Of this lane's keys.
};

}  // namespace winnow::cuda
