#pragma once

#include "device/cuda/kernels/common/vector.cuh"

// Hopper's own instructions, by name. They exist only in code for sm_90a. For any other target a kernel that uses them
// is empty, and dispatch never chooses it: see Gpu::warpgroups.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define WINNOW_HOPPER 1
#else
#define WINNOW_HOPPER 0
#endif

namespace winnow::cuda {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpSize;

#if WINNOW_HOPPER

// Dynamic shared memory, aligned as swizzled operands need.
template <typename T>
__device__ inline T& SwizzledShared() {
  extern __shared__ __align__(1024) uint4 swizzled_memory[];
  return *reinterpret_cast<T*>(swizzled_memory);
}

// A whole warpgroup gives up registers, or waits for those that others give up.
template <int kRegisters>
__device__ inline void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// One of the block's numbered barriers, for `threads` in all. __syncthreads has number 0.
__device__ inline void SyncAt(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// The same, and returns for how many of them the condition `holds`.
__device__ inline int CountAt(int barrier, int threads, bool holds) {
  int count;
  asm volatile("{ .reg .pred holds; setp.ne.b32 holds, %3, 0; bar.red.popc.u32 %0, %1, %2, holds; }"
               : "=r"(count)
               : "r"(barrier), "r"(threads), "r"(int{holds})
               : "memory");
  return count;
}

__device__ inline void ArriveAt(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// True for one lane of a warp, all of which must call it.
__device__ inline bool IsElected() {
  int elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.b32 %0, 1, 0, one; }" : "=r"(elected));
  return elected != 0;
}

// A barrier in shared memory. It starts a new phase whenever it has had its count of arrivals.
class Barrier {
 public:
  __device__ void Init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(SharedAddress(this)), "r"(arrivals) : "memory");
  }

  __device__ void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(SharedAddress(this)) : "memory");
  }

  // One arrival for a whole warp.
  __device__ void ArriveAsWarp() {
    __syncwarp();
    if (IsElected()) Arrive();
  }

  // Arrives once the copies that this thread has started with CopyAsync are complete.
  __device__ void ArriveAfterCopies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(SharedAddress(this)) : "memory");
  }

  // It will also wait for so many bytes of TmaLoad.
  __device__ void Expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(SharedAddress(this)), "r"(bytes) : "memory");
  }

  // Until the phase of that parity has ended. The first is even.
  __device__ void Await(int parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::"r"(
            SharedAddress(this)),
        "r"(parity)
        : "memory");
  }

 private:
  uint64_t state_;
};

// Starts to copy a box of the matrix that `map` describes. What is read only `once` is the first to leave L2.
__device__ inline void TmaLoad(void* to, const void* map, int col, int row, Barrier& done, bool once = false) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3}], [%4], %5;"
      :
      : "r"(SharedAddress(to)), "l"(map), "r"(col), "r"(row), "r"(SharedAddress(&done)),
        "l"(once ? kEvictFirst : kEvictNormally)
      : "memory");
}

// A thread that has written an operand to shared memory calls this before the barrier that hands it on.
__device__ inline void PublishOperands() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The inverse of LoadMatrices.
__device__ inline void StoreMatrices(void* row, const uint4& a) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(SharedAddress(row)), "r"(a.x),
               "r"(a.y), "r"(a.z), "r"(a.w)
               : "memory");
}

__device__ inline void StoreMatricesTransposed(void* row, const uint4& a) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(SharedAddress(row)),
               "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w)
               : "memory");
}

// Two matrices, of which a lane has what it has of an MMA's sums. Lanes 8i to 8i + 7 give the places of their
// columns.
__device__ inline void StoreMatricesTransposed(void* column, const uint2& a) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1,%2};" ::"r"(SharedAddress(column)), "r"(a.x),
               "r"(a.y)
               : "memory");
}

// CopyAsync if `wanted`, without a branch.
__device__ inline void CopyOrZeroIf(bool wanted, void* to, const void* from, bool present) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::"r"(
                   SharedAddress(to)),
               "l"(from), "r"(present ? 16 : 0), "r"(int{wanted})
               : "memory");
}

// Accesses to shared memory that the compiler keeps in their order.
__device__ inline uint4 LoadInOrder(const uint4& from) {
  uint4 a;
  asm volatile("ld.volatile.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(a.x), "=r"(a.y), "=r"(a.z), "=r"(a.w)
               : "r"(SharedAddress(&from))
               : "memory");
  return a;
}

__device__ inline void StoreInOrder(uint4& to, const uint4& a) {
  asm volatile("st.volatile.shared.v4.u32 [%0], {%1,%2,%3,%4};" ::"r"(SharedAddress(&to)), "r"(a.x), "r"(a.y), "r"(a.z),
               "r"(a.w)
               : "memory");
}

// An operand of wgmma in shared memory: lines of 128 bytes, in which the 16 bytes at `piece` lie at
// piece ^ line % 8. A line runs along the sum, unless the operand is transposed. Then it holds 64 outputs, and the next
// 64 are `panel_bytes` further on.
class SharedOperand {
 public:
  __device__ explicit SharedOperand(const void* lines, int panel_bytes = 16)
      : low_(SharedAddress(lines) % (1 << 18) / 16 | panel_bytes / 16 << 16) {}

  // Or else one that is not swizzled, and lies as [2][64] pieces.
  __device__ static SharedOperand Plain(const void* pieces) { return {SharedOperand(pieces, 64 * 16).low_, 128 / 16}; }

  __device__ SharedOperand operator+(int bytes) const { return {low_ + bytes / 16, high_}; }
  __device__ uint64_t descriptor() const { return uint64_t{high_} << 32 | low_; }

 private:
  __device__ SharedOperand(uint32_t low, uint32_t high) : low_(low), high_(high) {}

  uint32_t low_;
  uint32_t high_ = 1 << 30 | 8 * 128 / 16;  // The swizzle, and the distance between each 8 lines.
};

// wgmma runs in the background. These keep the compiler from touching its sums meanwhile.
template <int kCount>
__device__ inline void PinSums(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

__device__ inline void FenceWgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

template <int kCount>
__device__ inline void BeginWgmma(float (&sums)[kCount]) {
  PinSums(sums);
  FenceWgmma();
}

__device__ inline void CommitWgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for this warp's MMAs, but for the last kPending groups.
template <int kPending = 0, int kCount>
__device__ inline void WaitWgmma(float (&sums)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  PinSums(sums);
}

// clang-format off
#define WINNOW_SUMS_4(s, i) "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3])
#define WINNOW_SUMS_8(s, i) WINNOW_SUMS_4(s, i), WINNOW_SUMS_4(s, i + 4)
#define WINNOW_SUMS_16(s, i) WINNOW_SUMS_8(s, i), WINNOW_SUMS_8(s, i + 8)
#define WINNOW_SUMS_32(s, i) WINNOW_SUMS_16(s, i), WINNOW_SUMS_16(s, i + 16)
#define WINNOW_SUMS_64(s, i) WINNOW_SUMS_32(s, i), WINNOW_SUMS_32(s, i + 32)
// The operands that hold a thread's sums, for an MMA of so many columns.
#define WINNOW_COLUMNS_8 "%0,%1,%2,%3"
#define WINNOW_COLUMNS_16 WINNOW_COLUMNS_8 ",%4,%5,%6,%7"
#define WINNOW_COLUMNS_24 WINNOW_COLUMNS_16 ",%8,%9,%10,%11"
#define WINNOW_COLUMNS_32 WINNOW_COLUMNS_24 ",%12,%13,%14,%15"
#define WINNOW_COLUMNS_40 WINNOW_COLUMNS_32 ",%16,%17,%18,%19"
#define WINNOW_COLUMNS_48 WINNOW_COLUMNS_40 ",%20,%21,%22,%23"
#define WINNOW_COLUMNS_64 WINNOW_COLUMNS_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define WINNOW_COLUMNS_80 WINNOW_COLUMNS_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define WINNOW_COLUMNS_88 WINNOW_COLUMNS_80 ",%40,%41,%42,%43"
#define WINNOW_COLUMNS_96 WINNOW_COLUMNS_88 ",%44,%45,%46,%47"
#define WINNOW_COLUMNS_112 WINNOW_COLUMNS_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define WINNOW_COLUMNS_120 WINNOW_COLUMNS_112 ",%56,%57,%58,%59"
#define WINNOW_COLUMNS_128 WINNOW_COLUMNS_120 ",%60,%61,%62,%63"
#define WINNOW_COLUMNS_144 WINNOW_COLUMNS_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define WINNOW_COLUMNS_160 WINNOW_COLUMNS_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define WINNOW_COLUMNS_176 WINNOW_COLUMNS_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define WINNOW_COLUMNS_192 WINNOW_COLUMNS_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define WINNOW_COLUMNS_208 WINNOW_COLUMNS_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define WINNOW_COLUMNS_224 WINNOW_COLUMNS_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define WINNOW_COLUMNS_240 WINNOW_COLUMNS_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define WINNOW_COLUMNS_256 WINNOW_COLUMNS_240 ",%120,%121,%122,%123,%124,%125,%126,%127"
// clang-format on

// sums[64 x n] = a[64 x 16] b[16 x n] in BF16, plus the old sums if `add`. Each warp has 16 rows, and holds an operand
// and each 8 columns of sums as for Mma. So n is twice the number of a thread's sums.
// It may be 64, or a multiple of 8 up to 48. The bits are those that Mma gives.
template <int kCount>
__device__ inline void WarpgroupMma(float (&sums)[kCount], const uint4& a, SharedOperand b, bool add) {
#define WINNOW_MMA(n, places, operands, predicate, ...)                                                    \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " predicate ", 0; wgmma.mma_async.sync.aligned.m64n" #n \
               "k16.f32.bf16.bf16 {" places "}, " operands ", add, 1, 1, 0; }"                             \
               : __VA_ARGS__                                                                               \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b.descriptor()), "r"(int{add}))
  if constexpr (kCount == 4) {
    WINNOW_MMA(8, WINNOW_COLUMNS_8, "{%4,%5,%6,%7}, %8", "%9", WINNOW_SUMS_4(sums, 0));
  } else if constexpr (kCount == 8) {
    WINNOW_MMA(16, WINNOW_COLUMNS_16, "{%8,%9,%10,%11}, %12", "%13", WINNOW_SUMS_8(sums, 0));
  } else if constexpr (kCount == 12) {
    WINNOW_MMA(24, WINNOW_COLUMNS_24, "{%12,%13,%14,%15}, %16", "%17", WINNOW_SUMS_8(sums, 0), WINNOW_SUMS_4(sums, 8));
  } else if constexpr (kCount == 16) {
    WINNOW_MMA(32, WINNOW_COLUMNS_32, "{%16,%17,%18,%19}, %20", "%21", WINNOW_SUMS_16(sums, 0));
  } else if constexpr (kCount == 20) {
    WINNOW_MMA(40, WINNOW_COLUMNS_40, "{%20,%21,%22,%23}, %24", "%25", WINNOW_SUMS_16(sums, 0),
               WINNOW_SUMS_4(sums, 16));
  } else if constexpr (kCount == 24) {
    WINNOW_MMA(48, WINNOW_COLUMNS_48, "{%24,%25,%26,%27}, %28", "%29", WINNOW_SUMS_16(sums, 0),
               WINNOW_SUMS_8(sums, 16));
  } else {
    static_assert(kCount == 32);
    WINNOW_MMA(64, WINNOW_COLUMNS_64, "{%32,%33,%34,%35}, %36", "%37", WINNOW_SUMS_32(sums, 0));
  }
#undef WINNOW_MMA
}

// The same with `a` in shared memory, for n of 16, 32 or 64.
template <bool kTransposeA = false, int kCount>
__device__ inline void WarpgroupMma(float (&sums)[kCount], SharedOperand a, SharedOperand b, bool add) {
  if constexpr (kCount == 8) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %10, 0; wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 "
        "{%0,%1,%2,%3,%4,%5,%6,%7}, %8, %9, add, 1, 1, %11, 0; }"
        : WINNOW_SUMS_8(sums, 0)
        : "l"(a.descriptor()), "l"(b.descriptor()), "r"(int{add}), "n"(int{kTransposeA}));
  } else if constexpr (kCount == 16) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %18, 0; wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 "
        "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, %16, %17, add, 1, 1, %19, 0; }"
        : WINNOW_SUMS_8(sums, 0), WINNOW_SUMS_8(sums, 8)
        : "l"(a.descriptor()), "l"(b.descriptor()), "r"(int{add}), "n"(int{kTransposeA}));
  } else {
    static_assert(kCount == 32);
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %34, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
        "{" WINNOW_COLUMNS_64 "}, %32, %33, add, 1, 1, %35, 0; }"
        : WINNOW_SUMS_32(sums, 0)
        : "l"(a.descriptor()), "l"(b.descriptor()), "r"(int{add}), "n"(int{kTransposeA}));
  }
}

// The same with `b` transposed.
__device__ inline void WarpgroupMmaTransposed(float (&sums)[128], SharedOperand a, SharedOperand b, bool add) {
  asm volatile(
      "{ .reg .pred add; setp.ne.b32 add, %130, 0; wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 "
      "{" WINNOW_COLUMNS_256 "}, %128, %129, add, 1, 1, 0, 1; }"
      : WINNOW_SUMS_64(sums, 0), WINNOW_SUMS_64(sums, 64)
      : "l"(a.descriptor()), "l"(b.descriptor()), "r"(int{add}));
}

// The same for a[64 x 32] in FP8, of which a word holds four values where it held two. Sums keep only about 14 bits.
template <int kCount>
__device__ inline void WarpgroupMmaFp8(float (&sums)[kCount], const uint4& a, SharedOperand b, bool add) {
#define WINNOW_MMA(n, operands, predicate, ...)                                                            \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " predicate ", 0; wgmma.mma_async.sync.aligned.m64n" #n \
               "k32.f32.e4m3.e4m3 {" WINNOW_COLUMNS_##n "}, " operands ", add, 1, 1; }"                    \
               : __VA_ARGS__                                                                               \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b.descriptor()), "r"(int{add}))
  if constexpr (kCount == 16) {
    WINNOW_MMA(32, "{%16,%17,%18,%19}, %20", "%21", WINNOW_SUMS_16(sums, 0));
  } else if constexpr (kCount == 32) {
    WINNOW_MMA(64, "{%32,%33,%34,%35}, %36", "%37", WINNOW_SUMS_32(sums, 0));
  } else if constexpr (kCount == 40) {
    WINNOW_MMA(80, "{%40,%41,%42,%43}, %44", "%45", WINNOW_SUMS_32(sums, 0), WINNOW_SUMS_8(sums, 32));
  } else if constexpr (kCount == 44) {
    WINNOW_MMA(88, "{%44,%45,%46,%47}, %48", "%49", WINNOW_SUMS_32(sums, 0), WINNOW_SUMS_8(sums, 32),
               WINNOW_SUMS_4(sums, 40));
  } else if constexpr (kCount == 48) {
    WINNOW_MMA(96, "{%48,%49,%50,%51}, %52", "%53", WINNOW_SUMS_32(sums, 0), WINNOW_SUMS_16(sums, 32));
  } else if constexpr (kCount == 56) {
    WINNOW_MMA(112, "{%56,%57,%58,%59}, %60", "%61", WINNOW_SUMS_32(sums, 0), WINNOW_SUMS_16(sums, 32),
               WINNOW_SUMS_8(sums, 48));
  } else if constexpr (kCount == 60) {
    WINNOW_MMA(120, "{%60,%61,%62,%63}, %64", "%65", WINNOW_SUMS_32(sums, 0), WINNOW_SUMS_16(sums, 32),
               WINNOW_SUMS_8(sums, 48), WINNOW_SUMS_4(sums, 56));
  } else {
    static_assert(kCount == 64);
    WINNOW_MMA(128, "{%64,%65,%66,%67}, %68", "%69", WINNOW_SUMS_64(sums, 0));
  }
#undef WINNOW_MMA
}

#endif

}  // namespace winnow::cuda
