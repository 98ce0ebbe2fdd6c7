#pragma once

#include <cstddef>
#include <cstdint>

#include "base/numeric.h"

// Single instructions, by name. All of them exist from Ampere on, or fall away there.
namespace winnow::cuda {

__device__ inline std::byte* DynamicShared() {
  extern __shared__ __align__(128) uint4 memory[];
  return reinterpret_cast<std::byte*>(memory);
}

// Lets the next kernel start, once every block of this one has said so. See Stream.
__device__ inline void ReleaseSuccessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until the kernel before this one has finished, then releases the one after.
__device__ inline void AwaitPredecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  ReleaseSuccessor();
}

__device__ inline void PrefetchToL2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// For memory that another GPU or the host uses meanwhile. Each half of the 16 bytes is moved whole.
__device__ inline void StoreVolatile(uint4* to, uint4 value) {
  asm volatile("st.volatile.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(value.x), "r"(value.y), "r"(value.z),
               "r"(value.w)
               : "memory");
}

__device__ inline uint4 LoadVolatile(const uint4* from) {
  uint4 value;
  asm volatile("ld.volatile.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(from)
               : "memory");
  return value;
}

// A count by which blocks of one kernel hand data on. Whoever reads a count sees all that was written before it rose.
__device__ inline void RaiseCount(unsigned* count, unsigned by) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(count), "r"(by) : "memory");
}

__device__ inline unsigned ReadCount(const unsigned* count) {
  unsigned value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(count) : "memory");
  return value;
}

// The same with the host, in pinned memory.
__device__ inline void SetHostFlag(uint32_t* flag, uint32_t value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

__device__ inline uint32_t ReadHostFlag(const uint32_t* flag) {
  uint32_t value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts to copy 16 bytes to shared memory, or 16 zeros if the source is not `present`.
__device__ inline void CopyAsync(void* to, const void* from, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(to)), "l"(from),
               "r"(present ? 16 : 0)
               : "memory");
}

// Starts to copy if `wanted`, without a branch.
__device__ inline void CopyAsyncIf(bool wanted, uint4* to, const uint4* from) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(SharedAddress(to)),
      "l"(from), "r"(int{wanted})
      : "memory");
}

__device__ inline void CopyAsyncIf(bool wanted, uint2* to, const uint2* from) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 8; }" ::"r"(SharedAddress(to)),
      "l"(from), "r"(int{wanted})
      : "memory");
}

// A lane's place in shared memory, which the compiler cannot trace. ptxas makes an illegal instruction of a copy that
// has a cache hint if part of its address is in a uniform register. So only constants may be added.
class OpaquePlace {
 public:
  __device__ explicit OpaquePlace(const void* place)
      : address_(__shfl_xor_sync(~0U, __shfl_xor_sync(~0U, SharedAddress(place), 1), 1)) {}

  __device__ OpaquePlace operator+(int places) const {
    OpaquePlace sum = *this;
    sum.address_ += places * sizeof(uint4);
    return sum;
  }

  __device__ uint32_t address() const { return address_; }
  __device__ void* pointer() const { return __cvta_shared_to_generic(address_); }

 private:
  uint32_t address_;
};

// The same address, which then takes one register. Otherwise the compiler may keep its terms as well.
template <typename T>
__device__ inline T* Opaque(T* place) {
  return static_cast<T*>(OpaquePlace(place).pointer());
}

// Keeps the compiler from holding a local array in registers.
__device__ inline void KeepInMemory(void* array) { asm volatile("" ::"l"(array) : "memory"); }

// Policies for L2, as createpolicy gives them on Hopper.
inline constexpr uint64_t kEvictNormally = 0x1000000000000000;
inline constexpr uint64_t kEvictFirst = 0x12F0000000000000;

// For what will not be read again soon. It is the first to leave L2, so that code and activations stay there. Only
// Hopper's machine code, where that is known to work, has the hint.
__device__ inline void CopyOnceIf(bool wanted, OpaquePlace to, const uint4* from) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %3; }" ::"r"(
          to.address()),
      "l"(from), "r"(int{wanted}), "l"(kEvictFirst)
      : "memory");
#else
  CopyAsyncIf(wanted, static_cast<uint4*>(to.pointer()), from);
#endif
}

__device__ inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's copies, but for the last kPending groups.
template <int kPending>
__device__ inline void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// sums[16 x 8] += a[16 x 16] b[16 x 8], in BF16. With g = lane / 4 and t = lane % 4, a lane holds
//   a:    (g, 2t..), (g + 8, 2t..), (g, 2t + 8..), (g + 8, 2t + 8..)
//   b:    (2t.., g), (2t + 8.., g)
//   sums: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
__device__ inline void Mma(float (&sums)[4], const uint4& a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Four 8 x 8 matrices from shared memory. Lanes 8i to 8i + 7 give the rows of matrix i.
__device__ inline uint4 LoadMatrices(const Bf16* row) {
  uint4 a;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(a.x), "=r"(a.y), "=r"(a.z), "=r"(a.w)
               : "r"(SharedAddress(row))
               : "memory");
  return a;
}

__device__ inline uint4 LoadMatricesTransposed(const Bf16* row) {
  uint4 a;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(a.x), "=r"(a.y), "=r"(a.z), "=r"(a.w)
               : "r"(SharedAddress(row))
               : "memory");
  return a;
}

// Picks four of the eight bytes by the selector's nibbles. One with its top bit set gives that byte's sign in every
// bit.
__device__ inline uint32_t PermuteBytes(uint32_t low, uint32_t high, uint32_t selector) {
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(low) : "r"(low), "r"(high), "r"(selector));
  return low;
}

// One half of a word in both. An operand of FmaBf16 gets this for nothing.
__device__ inline uint32_t RepeatHalf(uint32_t pair, bool high) {
  if (high) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(pair));
  } else {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(pair));
  }
  return pair;
}

// (value & mask) | bits. The compiler would take two instructions, since one has room for only one constant.
__device__ inline uint32_t MaskAndSet(uint32_t value, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(value) : "r"(value), "r"(mask), "r"(bits));
  return value;
}

// sum + the dot product of two signed 16-bit numbers and the two unsigned bytes in one half of a word.
template <int kHalf>
__device__ inline int DotPairs(int pair, uint32_t bytes, int sum) {
  if (kHalf == 0) asm("dp2a.lo.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(pair), "r"(bytes));
  if (kHalf == 1) asm("dp2a.hi.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(pair), "r"(bytes));
  return sum;
}

// a * b + c on pairs of BF16, subnormals included.
__device__ inline uint32_t FmaBf16(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
  return a;
}

__device__ inline float2 UnpackF16(uint32_t pair) {
  float2 values;
  asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair));
  return values;
}

__device__ inline float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline uint32_t PackBf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

}  // namespace winnow::cuda
