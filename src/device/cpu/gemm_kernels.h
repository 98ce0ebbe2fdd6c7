#pragma once

#include "device/cpu/packed_matrix.h"
#include "device/tensors.h"

// The SIMD kernels that are bound by multiply-adds or by reading weights. All sum in FP32, in a fixed order, but
// for integer and FP4 codes within a run of up to kBlockCols inputs, which are summed as integers: see IntegerInputs.
namespace winnow::cpu {

inline constexpr int kMaxPanelInputs = 48;  // Their sums and a decoded block fit in the first-level cache.
using PanelSums = float[kPanelRows];

// sums[i] = panel x[i], for `count` vectors.
void MultiplyPanel(const Panel& panel, const Bf16* const* x, int count, PanelSums* sums);

// The same for vectors of PreparedBytes each, in kPanelSplits splits. With fused multiply-adds, these are the bits that
// a GPU gets from an offloaded expert.
void MultiplyPrepared(const Panel& panel, const std::byte* const* x, int count, PanelSums* sums);
bool HasFusedMultiplyAdd();

// Reads a multiple of 64 bytes as a GEMM reads weights, with next to no arithmetic. Returns a digest of them.
int32_t ReadStream(const std::byte* data, size_t bytes);

// Attention takes heads and keys in groups of these sizes.
inline constexpr int kHeadGroup = 4;
inline constexpr int kKeyGroup = 4;

// scores[h * stride + s] = queries[h] . keys[s], for one group of heads, [kHeadGroup, kKeyDim], and whole key groups.
void DotKeys(const float* queries, const Bf16* const* keys, int count, float* scores, int stride);

// sums[h] += sum over s of weights[h * stride + s] * the latent of keys[s], where sums is [kHeadGroup, kLatentDim].
void MixLatents(const float* weights, int stride, const Bf16* const* keys, int count, float* sums);

// One row's indexer queries with a head in each lane. The lanes past `heads` hold zeros.
struct alignas(64) IndexHeads {
  int heads;
  alignas(64) float values[kIndexDim][kMaxIndexHeads];
  float weights[kMaxIndexHeads];
};

// The scores of ScoreKeysOp for the first `count` tokens of a page.
void ScorePage(const IndexHeads& queries, const IndexPage& page, int count, float* scores);

}  // namespace winnow::cpu
