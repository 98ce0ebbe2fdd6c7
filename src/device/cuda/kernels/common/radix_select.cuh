#pragma once

#include "device/cuda/kernels/common/vector.cuh"

// Exact selection by one block of kSelectThreads threads. It counts keys instead of collecting them, so no number of
// equal or nearly equal keys can overflow anything.
namespace winnow::cuda {

inline constexpr int kSelectThreads = 1024;
inline constexpr int kSelectBins = 2 * kSelectThreads;
inline constexpr int kAllTies = INT32_MAX;

__device__ inline uint4 OrderedKeys(float4 values) {
  return {OrderedKey(values.x), OrderedKey(values.y), OrderedKey(values.z), OrderedKey(values.w)};
}

// Makes four keys at a time out of value(0) to value(count - 1).
template <typename Value>
__device__ inline auto KeysOf(int count, Value value) {
  return [=](int i) {
    return OrderedKeys(
        {value(i), value(min(i + 1, count - 1)), value(min(i + 2, count - 1)), value(min(i + 3, count - 1))});
  };
}

__device__ inline int* SelectionHistogram() {
  __shared__ int bins[kSelectBins + 1];  // The last takes the keys that are out of the running, which saves a branch.
  return bins;
}

// Selects among `count` keys. For a multiple of 4 below `count`, load(i) gives keys i to i + 3.
template <typename Load>
class Selector {
 public:
  struct Threshold {
    uint32_t key;
    int ties;  // How many keys equal to it are among the largest, or kAllTies.
  };

  __device__ Selector(int count, Load load) : count_(count), load_(load), first_(LoadRun(threadIdx.x * kRun)) {}

  // The k-th largest key, for k from 1 to the count, found a digit at a time. Unless it must be `exact`, the search
  // ends at any key that has just k at or above it.
  __device__ Threshold FindThreshold(int k, bool exact = true) const {
    __shared__ Threshold found;
    int* histogram = SelectionHistogram();
    const int high_bin = kSelectBins - 1 - 2 * static_cast<int>(threadIdx.x);
    histogram[high_bin] = histogram[high_bin - 1] = 0;
    __syncthreads();

    Threshold threshold = {0, k};
    uint32_t known_bits = 0;
#pragma unroll 1
    for (int pass = 0; pass < 3; ++pass) {
      const int shift = pass == 0 ? 21 : pass == 1 ? 10 : 0;
      ForEachRun([&](int first, const Run& run) {
        if (first >= count_) return;
#pragma unroll
        for (const uint32_t key : run.keys) {
          atomicAdd(&histogram[(key & known_bits) == threshold.key ? (key >> shift) % kSelectBins : kSelectBins], 1);
        }
      });
      __syncthreads();

      const int high = histogram[high_bin];
      const int low = histogram[high_bin - 1];
      histogram[high_bin] = histogram[high_bin - 1] = 0;
      const int wanted = threshold.ties - BlockPrefixSum(high + low).before;
      if (wanted > 0 && wanted <= high + low) {
        const uint32_t bin = wanted <= high ? high_bin : high_bin - 1;
        const bool takes_all = !exact && bin > 0 && (wanted == high || wanted == high + low);
        found = {threshold.key | bin << shift, takes_all ? kAllTies : wanted <= high ? wanted : wanted - high};
      }
      __syncthreads();
      threshold = found;
      known_bits = ~0U << shift;
      if (threshold.ties == kAllTies) break;
    }
    return threshold;
  }

  // Calls emit(rank, index) for the k largest keys, ranked by index. The lower index wins a tie.
  template <typename Emit>
  __device__ void SelectLargest(int k, Emit emit) const {
    const Threshold threshold = FindThreshold(k, /*exact=*/false);
    int larger_so_far = 0;
    int equal_so_far = 0;
    ForEachRun([&](int first, const Run& run) {
      uint32_t larger = 0;  // A bit for each key.
      uint32_t equal = 0;
      if (first < count_) {
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          larger |= run.keys[i] > threshold.key ? 1U << i : 0;
          equal |= run.keys[i] == threshold.key ? 1U << i : 0;
        }
      }
      const PrefixSum sums = BlockPrefixSum(__popc(larger) + (__popc(equal) << 16));
      const int equal_before = equal_so_far + (sums.before >> 16);
      uint32_t taken = larger | equal;
      for (int ties = equal_before; equal != 0; equal &= equal - 1, ++ties) {
        if (ties >= threshold.ties) taken -= equal & -equal;
      }
      int rank = larger_so_far + (sums.before & 0xFFFF) + min(equal_before, threshold.ties);
      for (; taken != 0; taken &= taken - 1) emit(rank++, first + __ffs(taken) - 1);
      larger_so_far += sums.total & 0xFFFF;
      equal_so_far += sums.total >> 16;
    });
  }

 private:
  // A thread takes runs of neighbouring keys, and keeps its first in registers. Past the end keys are 0, and lose.
  static constexpr int kRun = 16;
  struct Run {
    uint32_t keys[kRun];
  };

  __device__ Run LoadRun(int first) const {
    Run run = {};
    if (first >= count_) return run;
#pragma unroll
    for (int i = 0; i < kRun; i += 4) {
      const uint4 four = load_(first + i < count_ ? first + i : first);
      memcpy(run.keys + i, &four, sizeof four);
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) run.keys[i] = first + i < count_ ? run.keys[i] : 0;
    return run;
  }

  // Every thread makes the same number of calls.
  template <typename Use>
  __device__ void ForEachRun(Use use) const {
    constexpr int kStep = kRun * kSelectThreads;
    Run next = first_;
    for (int base = 0; base < count_; base += kStep) {
      const int first = base + threadIdx.x * kRun;
      const Run run = next;
      if (base + kStep < count_) next = LoadRun(first + kStep);
      use(first, run);
    }
  }

  int count_;
  Load load_;
  Run first_;
};

template <typename Load>
__device__ inline Selector<Load> SelectAmong(int count, Load load) {
  return {count, load};
}

}  // namespace winnow::cuda
