#pragma once

#include "device/cuda/kernels/common/ptx_sm90.cuh"

// A wgmma whose width is chosen at run time. An instruction must name each of its registers.
namespace winnow::cuda {

#if WINNOW_HOPPER

// clang-format off
#define WINNOW_TAIL_16 "%128,%129,%130,%131,%132,%133,%134,%135"
#define WINNOW_TAIL_32 WINNOW_TAIL_16 ",%136,%137,%138,%139,%140,%141,%142,%143"

#define WINNOW_STEP(n, sums, operands) \
  "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" sums "}, " operands ", 1, 1, 0;"

#define WINNOW_STEPS(n, sums, b0, b1, b2, b3)                  \
  WINNOW_STEP(n, sums, "{%144,%145,%146,%147}, " b0 ", add")   \
  WINNOW_STEP(n, sums, "{%148,%149,%150,%151}, " b1 ", 1")     \
  WINNOW_STEP(n, sums, "{%152,%153,%154,%155}, " b2 ", 1")     \
  WINNOW_STEP(n, sums, "{%156,%157,%158,%159}, " b3 ", 1")

#define WINNOW_CASE(name, steps) \
  name ": wgmma.fence.sync.aligned;" steps "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; bra.uni done;"

#define WINNOW_HEAD(n) WINNOW_STEPS(n, WINNOW_COLUMNS_##n, "%160", "%161", "%162", "%163")
#define WINNOW_WIDTH(n) WINNOW_CASE("n" #n, WINNOW_HEAD(n))
#define WINNOW_WIDER(n) \
  WINNOW_CASE("plus" #n, WINNOW_HEAD(256) WINNOW_STEPS(n, WINNOW_TAIL_##n, "%164", "%165", "%166", "%167"))

#define WINNOW_WORDS(v) "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
#define WINNOW_OPERANDS(b) \
  "l"((b).descriptor()), "l"((b + 32).descriptor()), "l"((b + 64).descriptor()), "l"((b + 96).descriptor())

// sums[64 x n] = a[64 x 64] b[64 x n] as in WarpgroupMma, for an n of at least 16 (width + 1). It waits for the result.
// One jump through a table chooses n: the compiler's tree of branches takes as long as a quarter of the widest MMA.
__device__ inline void PartialMma(int width, float (&sums)[144], const uint4 (&a)[4], SharedOperand b, bool add) {
  asm volatile(
      "{ .reg .pred add; setp.ne.b32 add, %168, 0;"
      "widths: .branchtargets n32, n32, n64, n64, n96, n96, n128, n128, n144, n160, n176, n192, n208, n224, n240, n256,"
      "                       plus16, plus32;"
      "brx.idx.uni %169, widths;"
      WINNOW_WIDTH(32) WINNOW_WIDTH(64) WINNOW_WIDTH(96) WINNOW_WIDTH(128) WINNOW_WIDTH(144) WINNOW_WIDTH(160)
      WINNOW_WIDTH(176) WINNOW_WIDTH(192) WINNOW_WIDTH(208) WINNOW_WIDTH(224) WINNOW_WIDTH(240) WINNOW_WIDTH(256)
      WINNOW_WIDER(16) WINNOW_WIDER(32)
      "done: }"
      : WINNOW_SUMS_64(sums, 0), WINNOW_SUMS_64(sums, 64), WINNOW_SUMS_8(sums, 128), WINNOW_SUMS_8(sums, 136)
      : WINNOW_WORDS(a[0]), WINNOW_WORDS(a[1]), WINNOW_WORDS(a[2]), WINNOW_WORDS(a[3]), WINNOW_OPERANDS(b),
        WINNOW_OPERANDS(b + 256 * 128), "r"(int{add}), "r"(width)
      : "memory");
}
// clang-format on

#endif

}  // namespace winnow::cuda
