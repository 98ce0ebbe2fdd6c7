#pragma once

#include "device/cuda/kernels/vector.cuh"

// Exact selection by one block of kSelectThreads threads. It counts keys instead of collecting them, so no number of
// equal or nearly equal keys can overflow anything.
namespace winnow::cuda {

inline constexpr int kSelectThreads = 1024;

struct Threshold {
  uint32_t key;
  int ties;  // How many keys equal to it are among the largest.
};

inline constexpr int kBins = 2 * kSelectThreads;

__device__ inline int* Histogram() {
  __shared__ int bins[kBins];
  return bins;
}

// The k-th largest of key(0) to key(count - 1), for k from 1 to count, found a digit at a time.
template <typename Key>
__device__ inline Threshold FindThreshold(int count, int k, Key key) {
  __shared__ Threshold found;
  int* histogram = Histogram();

  Threshold threshold = {0, k};
  uint32_t known_bits = 0;
#pragma unroll 1
  for (int pass = 0; pass < 3; ++pass) {
    const int shift = pass == 0 ? 21 : pass == 1 ? 10 : 0;
    const int high_bin = kBins - 1 - 2 * static_cast<int>(threadIdx.x);
    histogram[high_bin] = histogram[high_bin - 1] = 0;
    __syncthreads();
    Sweep(threadIdx.x, count, kSelectThreads, key, [&](int, uint32_t value) {
      if ((value & known_bits) == threshold.key) atomicAdd(&histogram[(value >> shift) % kBins], 1);
    });
    __syncthreads();

    const int high = histogram[high_bin];
    const int low = histogram[high_bin - 1];
    const int wanted = threshold.ties - BlockPrefixSum(high + low);
    if (wanted > 0 && wanted <= high + low) {
      const uint32_t bin = wanted <= high ? high_bin : high_bin - 1;
      found = {threshold.key | bin << shift, wanted <= high ? wanted : wanted - high};
    }
    __syncthreads();
    threshold = found;
    known_bits = ~0U << shift;
  }
  return threshold;
}

// Calls emit(rank, index) for the k largest keys, ranked by index. The lower index wins a tie.
template <typename Key, typename Emit>
__device__ inline void SelectLargest(int count, int k, Key key, Emit emit) {
  const Threshold threshold = FindThreshold(count, k, key);

  // Each warp takes a run of indices: once to count, so that it knows its first rank, and once to emit.
  const int share = RoundUp(CeilDiv(count, kSelectThreads / kWarpSize), int{kWarpSize});
  const int begin = Warp() * share + Lane();
  const int end = min((Warp() + 1) * share, RoundUp(count, int{kWarpSize}));
  const auto clamped = [&](int i) { return key(min(i, count - 1)); };
  int larger = 0;
  int equal = 0;
  Sweep(begin, end, kWarpSize, clamped, [&](int i, uint32_t value) {
    larger += i < count && value > threshold.key;
    equal += i < count && value == threshold.key;
  });
  larger = __shfl_sync(kAllLanes, BlockPrefixSum(larger), 0);
  equal = __shfl_sync(kAllLanes, BlockPrefixSum(equal), 0);

  const unsigned earlier_lanes = (1U << Lane()) - 1;
  Sweep(begin, end, kWarpSize, clamped, [&](int i, uint32_t value) {
    const bool is_larger = i < count && value > threshold.key;
    const bool is_equal = i < count && value == threshold.key;
    const unsigned larger_lanes = __ballot_sync(kAllLanes, is_larger);
    const unsigned equal_lanes = __ballot_sync(kAllLanes, is_equal);
    const int earlier_ties = equal + __popc(equal_lanes & earlier_lanes);
    if (is_larger || (is_equal && earlier_ties < threshold.ties)) {
      emit(larger + __popc(larger_lanes & earlier_lanes) + min(earlier_ties, threshold.ties), i);
    }
    larger += __popc(larger_lanes);
    equal += __popc(equal_lanes);
  });
}

}  // namespace winnow::cuda
