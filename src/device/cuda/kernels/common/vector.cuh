#pragma once

#include "device/cuda/config.h"
#include "device/cuda/kernels/common/ptx.cuh"
#include "device/tensors.h"

// Arithmetic on four values at a time, and across warps and blocks. Every sum has a fixed order.
namespace winnow::cuda {

inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

__device__ inline int Lane() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ inline int Warp() { return static_cast<int>(threadIdx.x / kWarpSize); }

// For a whole warp to call, with the same value. The compiler then knows that the lanes agree, and branch together.
__device__ inline int Uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
__device__ inline int UniformWarp() { return Uniform(Warp()); }

__device__ inline uint2 PackBf16(float4 values) { return {PackBf16(values.x, values.y), PackBf16(values.z, values.w)}; }

__device__ inline float2 UnpackBf16(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U)};
}

__device__ inline float4 UnpackBf16(uint2 pairs) {
  const float2 low = UnpackBf16(pairs.x);
  const float2 high = UnpackBf16(pairs.y);
  return {low.x, low.y, high.x, high.y};
}

__device__ inline float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
__device__ inline float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
__device__ inline float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
__device__ inline float Sum(float4 a) { return (a.x + a.y) + (a.z + a.w); }
__device__ inline float MaxMagnitude(float4 a) {
  return fmaxf(fmaxf(fabsf(a.x), fabsf(a.y)), fmaxf(fabsf(a.z), fabsf(a.w)));
}

__device__ inline float4 Fma(float4 a, float b, float4 c) {
  return {fmaf(a.x, b, c.x), fmaf(a.y, b, c.y), fmaf(a.z, b, c.z), fmaf(a.w, b, c.w)};
}

__device__ inline float4 MulAdd(float4 a, float4 b, float4 c) {
  return {fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y), fmaf(a.z, b.z, c.z), fmaf(a.w, b.w, c.w)};
}

template <typename Function>
__device__ inline float4 Map(float4 x, Function f) {
  return {f(x.x), f(x.y), f(x.z), f(x.w)};
}

__device__ inline float Sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
__device__ inline float Silu(float x) { return __fdividef(x, 1 + __expf(-x)); }

// See MlpWeights::limit. fminf would turn a NaN into the limit.
__device__ inline float Swiglu(float gate, float up, float limit) {
  return Silu(gate > limit ? limit : gate) * (fabsf(up) > limit ? copysignf(limit, up) : up);
}

__device__ inline float4 Load4(const float* from) { return *reinterpret_cast<const float4*>(from); }
__device__ inline float4 Load4(const Bf16* from) { return UnpackBf16(*reinterpret_cast<const uint2*>(from)); }
__device__ inline void Store4(Bf16* to, float4 values) { *reinterpret_cast<uint2*>(to) = PackBf16(values); }

// As ToFp8, which is one instruction for two values from Ada on.
__device__ inline uint32_t PackFp8(float4 values) {
#if __CUDA_ARCH__ >= 890
  uint32_t word;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w));
  return word;
#else
  return ToFp8(values.x).bits | ToFp8(values.y).bits << 8 | ToFp8(values.z).bits << 16 |
         static_cast<uint32_t>(ToFp8(values.w).bits) << 24;
#endif
}

__device__ inline void Store4(Fp8* to, float4 values) { *reinterpret_cast<uint32_t*>(to) = PackFp8(values); }

// The same value from the lane whose number differs by `mask`, for any plain type.
template <typename T>
__device__ inline T ShuffleXor(T value, int mask) {
  static_assert(sizeof(T) % 4 == 0);
  uint32_t words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (uint32_t& word : words) word = __shfl_xor_sync(kAllLanes, word, mask);
  memcpy(&value, words, sizeof(T));
  return value;
}

struct Add {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Over each run of kLanes lanes, all of which get the result. `combine` must be commutative.
template <int kLanes = kWarpSize, typename T, typename Combine>
__device__ inline T WarpReduce(T value, Combine combine) {
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) value = combine(value, ShuffleXor(value, mask));
  return value;
}

__device__ inline float WarpSquares(float4 x) { return WarpReduce(Sum(x * x), Add{}); }

// The same as WarpReduce with Max, in one instruction, but a NaN may win.
__device__ inline float WarpMax(float value) {
  const auto order = [](int bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); };
  return __int_as_float(order(__reduce_max_sync(kAllLanes, order(__float_as_int(value)))));
}

// The largest magnitude among all the lanes' values, or NaN if any is. Magnitudes compare as their bits do.
template <typename... Floats>
__device__ inline float WarpMaxMagnitude(Floats... values) {
  int peak = 0;
  ((peak = max(peak, __float_as_int(values) & 0x7FFFFFFF)), ...);
  return __int_as_float(__reduce_max_sync(kAllLanes, peak));
}

// Every thread gets the result.
template <typename T, typename Combine>
__device__ inline T BlockReduce(T value, T identity, Combine combine) {
  __shared__ T by_warp[kWarpSize];
  value = WarpReduce(value, combine);
  __syncthreads();  // An earlier call may still be reading.
  if (Lane() == 0) by_warp[Warp()] = value;
  __syncthreads();
  return WarpReduce(Lane() < blockDim.x / kWarpSize ? by_warp[Lane()] : identity, combine);
}

struct PrefixSum {
  int before;  // Of the threads before this one.
  int total;
};

__device__ inline PrefixSum BlockPrefixSum(int value) {
  __shared__ int by_warp[kWarpSize];
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, sum, distance);
    if (Lane() >= distance) sum += earlier;
  }
  __syncthreads();  // An earlier call may still be reading.
  if (Lane() == kWarpSize - 1) by_warp[Warp()] = sum;
  __syncthreads();
  const int of_warp = Lane() < blockDim.x / kWarpSize ? by_warp[Lane()] : 0;
  return {sum - value + __reduce_add_sync(kAllLanes, Lane() < Warp() ? of_warp : 0),
          __reduce_add_sync(kAllLanes, of_warp)};
}

// Calls use(i, load(i)) for i = first, first + step... below `end`, with several loads in flight.
template <int kInFlight = 8, typename Load, typename Use>
__device__ inline void Sweep(int first, int end, int step, Load load, Use use) {
  for (int base = first; base < end; base += kInFlight * step) {
    decltype(load(0)) values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) values[i] = load(min(base + i * step, end - 1));
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (base + i * step < end) use(base + i * step, values[i]);
    }
  }
}

// 1 / RMS of a row of a Normed. A whole warp calls it.
__device__ inline float InverseRms(const Normed& x, unsigned row) {
  constexpr int kInFlight = 4;
  const unsigned quads = static_cast<unsigned>(x.width) / (4 * kNormTile);
  const float4* squares = reinterpret_cast<const float4*>(x.squares) + uint64_t{quads} * row + Lane();
  float sum = 0;
#pragma unroll 1
  for (int left = quads - Lane(); left > 0; left -= kInFlight * kWarpSize, squares += kInFlight * kWarpSize) {
    float4 loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) loaded[i] = i * kWarpSize < left ? __ldcg(squares + i * kWarpSize) : float4{};
#pragma unroll
    for (const float4& four : loaded) sum += Sum(four);
  }
  return rsqrtf(__fdividef(WarpReduce(sum, Add{}), static_cast<float>(x.width)) + x.epsilon);
}

// Stores four values of a row, starting at `col`, as a Hidden, or as a Normed alone if there is no residual. It finds
// its places and starts its loads when it is made, which a kernel may do long before it has the values. A negative row
// stores nothing.
class HiddenStore {
 public:
  HiddenStore() = default;

  __device__ HiddenStore(const Hidden& out, const float* norm, bool add, int row, int col) {
    if (row < 0) return;
    const uint64_t at = uint64_t{static_cast<unsigned>(row)} * static_cast<unsigned>(out.normed.width) + col;
    if (out.residual != nullptr) residual_ = reinterpret_cast<uint2*>(out.residual + at);
    if (out.normed.values == nullptr) return;
    weights_ = Load4(norm + col);
    if (add && out.residual != nullptr) old_ = __ldcg(residual_);
    normed_ = out.normed.values + at;
    if (col % kNormTile == 0) squares_ = out.normed.squares + at / kNormTile;
  }

  __device__ float4 PlusResidual(float4 values) const { return values + UnpackBf16(old_); }

  // A whole warp calls these, with four neighbouring lanes to each tile.
  __device__ void operator()(float4 values) const { Replace(PlusResidual(values)); }

  __device__ void Replace(float4 values) const {
    if (residual_ != nullptr) {
      const uint2 rounded = PackBf16(values);
      *residual_ = rounded;
      values = UnpackBf16(rounded);
    }
    if (normed_ != nullptr) Store4(normed_, values * weights_);
    float squares = Sum(values * values);
    squares += ShuffleXor(squares, 1);
    squares += ShuffleXor(squares, 2);
    if (squares_ != nullptr) *squares_ = squares;
  }

 private:
  float4 weights_ = {};
  uint2 old_ = {};
  uint2* residual_ = nullptr;
  Bf16* normed_ = nullptr;
  float* squares_ = nullptr;
};

}  // namespace winnow::cuda
