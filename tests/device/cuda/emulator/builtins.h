#pragma once

#include <math.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <numeric>
#include <type_traits>
#include <utility>

#include "threads.h"

// What nvcc gives every kernel without being asked. A mask is always that of the whole warp.
#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static thread_local

template <typename A, typename B>
constexpr auto min(A a, B b) {
  return std::min<std::common_type_t<A, B>>(a, b) + 0;
}

template <typename A, typename B>
constexpr auto max(A a, B b) {
  return std::max<std::common_type_t<A, B>>(a, b) + 0;
}

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float x, float y) { return x / y; }
#define __expf expf  // The C library declares the name, and keeps it to itself.

inline void sincospif(float x, float* sine, float* cosine) {
  *sine = static_cast<float>(sin(x * M_PI));
  *cosine = static_cast<float>(cos(x * M_PI));
}

inline int __float_as_int(float x) { return std::bit_cast<int>(x); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline float __int_as_float(int x) { return std::bit_cast<float>(x); }
inline float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
inline int __float2int_rn(float x) { return static_cast<int>(lrintf(x)); }
inline int __clz(unsigned x) { return std::countl_zero(x); }
inline unsigned __popc(unsigned x) { return std::popcount(x); }
inline int __ffs(unsigned x) { return x == 0 ? 0 : std::countr_zero(x) + 1; }

template <typename T>
T __ldcg(const T* from) {
  return *from;
}
#define __ldcs __ldcg
#define __ldcv __ldcg
#define __ldg __ldcg

inline int atomicAdd(int* to, int value) { return std::exchange(*to, *to + value); }
inline unsigned atomicAdd(unsigned* to, unsigned value) { return std::exchange(*to, *to + value); }
inline unsigned atomicMax(unsigned* to, unsigned value) { return std::exchange(*to, std::max(*to, value)); }
inline unsigned atomicOr(unsigned* to, unsigned bits) { return std::exchange(*to, *to | bits); }
inline unsigned atomicInc(unsigned* to, unsigned last) { return std::exchange(*to, *to >= last ? 0 : *to + 1); }

inline void __threadfence() {}
inline void __threadfence_system() {}
inline void __nanosleep(unsigned /*time*/) {}
inline void __trap() { __builtin_trap(); }
inline void __syncthreads() { emulator::MeetBlock(false); }
inline int __syncthreads_count(bool vote) { return emulator::MeetBlock(vote); }
inline bool __syncthreads_or(bool vote) { return emulator::MeetBlock(vote) > 0; }

namespace emulator {

// Meets the warp, and calls Combine()(lane) once, where lane(i) is what lane i passed.
template <typename Mine, typename Combine>
void Meet(Mine& mine, Combine /*combine*/) {
  MeetWarp(&mine, [](void* const(&lanes)[kLanes]) {
    Combine()([&](unsigned i) -> Mine& { return *static_cast<Mine*>(lanes[i]); });
  });
}

template <typename Reduce, typename T>
T ReduceWarp(T value, Reduce /*reduce*/) {
  Meet(value, [](auto lane) {
    T total = lane(0);
    for (unsigned i = 1; i < kLanes; ++i) total = Reduce()(total, lane(i));
    for (unsigned i = 0; i < kLanes; ++i) lane(i) = total;
  });
  return value;
}

}  // namespace emulator

inline void __syncwarp() { emulator::ReduceWarp(0, std::bit_or()); }
inline bool __all_sync(unsigned /*mask*/, bool vote) { return emulator::ReduceWarp(vote, std::logical_and()); }
inline bool __any_sync(unsigned /*mask*/, bool vote) { return emulator::ReduceWarp(vote, std::logical_or()); }

inline unsigned __ballot_sync(unsigned /*mask*/, bool vote) {
  return emulator::ReduceWarp(unsigned{vote} << threadIdx.x % emulator::kLanes, std::bit_or());
}

template <typename T>
T __reduce_add_sync(unsigned /*mask*/, T value) {
  return emulator::ReduceWarp(value, std::plus());
}

template <typename T>
T __reduce_max_sync(unsigned /*mask*/, T value) {
  return emulator::ReduceWarp(value, [](T a, T b) { return std::max(a, b); });
}

template <typename T>
T __reduce_min_sync(unsigned /*mask*/, T value) {
  return emulator::ReduceWarp(value, [](T a, T b) { return std::min(a, b); });
}

template <typename T>
T __shfl_sync(unsigned /*mask*/, T value, unsigned source) {
  struct {
    T given, taken;
    unsigned source;
  } mine = {value, value, source % emulator::kLanes};
  emulator::Meet(mine, [](auto lane) {
    for (unsigned i = 0; i < emulator::kLanes; ++i) lane(i).taken = lane(lane(i).source).given;
  });
  return mine.taken;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, unsigned bits) {
  return __shfl_sync(mask, value, threadIdx.x ^ bits);
}

template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
  return __shfl_sync(mask, value, threadIdx.x - (threadIdx.x % emulator::kLanes < distance ? 0 : distance));
}
