#pragma once

#include "device/cuda/kernels/gemm/gemm.h"
#include "device/ffn_ops.h"

// The parts of a mixture of experts that are not plain GEMMs. A row's pairs are its chosen experts, best first, and
// then the shared expert.
namespace winnow::cuda {

struct RouteParams {
  Rows rows;
  Router router;
  Normed x;                       // The logits are yet to be divided by its RMS.
  const float* logits = nullptr;  // [rows, slices, RouterStride] To be summed over the slices.
  int slices = 0;
  int32_t* chosen = nullptr;  // [rows, experts_per_token]
  float* weights = nullptr;   // [rows, experts_per_token]
  ExpertGroups groups;
  unsigned* finished_blocks = nullptr;  // Zero before and after.
  int first_expert = 0;  // LaunchPermute groups only as many from this one on as the router has, and counts from it.
};

// Chooses each row's experts. It also groups the pairs by expert, if the groups are of kMmaRows.
void LaunchRoute(Stream& stream, const RouteParams& params);

// Makes larger groups, whose size is a multiple of kJobRowStep.
void LaunchPermute(Stream& stream, const RouteParams& params);

inline constexpr int kUsualTerms = 9;  // Of the weighted sum. Kernels have a variant for more.

struct MoeCombineParams {
  int rows = 0;
  int experts_per_token = 0;
  bool shared = false;
  const float* weights = nullptr;  // [rows, experts_per_token]
  Hidden hidden;
  const float* next_norm = nullptr;
  bool add = true;
};

struct DownCombineParams {
  MoeCombineParams weighted_sum;
  PackedMatrix experts;
  PackedMatrix shared;
  ExpertGroups groups;          // Of kMmaRows.
  const Bf16* inner = nullptr;  // [pairs, inner_stride]
  int inner_stride = 0;
  bool starts_early = false;
};

// For up to kMmaRows rows: the down GEMMs and their weighted sum, in one kernel.
void LaunchDownCombine(Stream& stream, const DownCombineParams& params);

// The same sum, of down GEMMs that are in `outputs`, [pairs, hidden]. It also clears kMaxChainedGroups `counts`, if
// any.
void LaunchMoeCombine(Stream& stream, const MoeCombineParams& params, const Bf16* outputs, unsigned* counts = nullptr);

}  // namespace winnow::cuda
