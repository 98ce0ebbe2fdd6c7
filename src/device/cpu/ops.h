#pragma once

#include "device/cpu/context.h"
#include "device/ops.h"

// The operations, each finished when it returns. They do no work for dead rows.
namespace winnow::cpu {

// residual_ops.cc
void Execute(Context& context, const GatherOp& op);
void Execute(Context& context, const TransposeOp& op);
void Execute(Context& context, const JoinDraftInputOp& op);
void Execute(Context& context, const LinearOp& op);
void Execute(Context& context, const ProjectOp& op);
void Execute(Context& context, const LogitsOp& op);
// out = or += the sum of the terms, in their order. Each is [rows, out.normed.width].
void SumInto(Context& context, int rows, std::span<const Bf16* const> terms, bool add, const Hidden& out,
             const float* next_norm);

// mla_ops.cc
void Execute(Context& context, const PrepareMlaOp& op);
void Execute(Context& context, const MlaOp& op);
void Execute(Context& context, const ValueUpOp& op);

// gqa_ops.cc
void Execute(Context& context, const PrepareGqaOp& op);
void Execute(Context& context, const GqaOp& op);

// recurrent_ops.cc
void Execute(Context& context, const KeepRowsOp& op);
void Execute(Context& context, const KdaOp& op);
void Execute(Context& context, const PoolIndexKeysOp& op);

// stream_ops.cc
void Execute(Context& context, const GatherStreamsOp& op);
void Execute(Context& context, const CollapseStreamsOp& op);
void Execute(Context& context, const UpdateStreamsOp& op);

// indexer_ops.cc
void Execute(Context& context, const ScoreKeysOp& op);
void Execute(Context& context, const SelectKeysOp& op);
void Execute(Context& context, const MergeCandidatesOp& op);
void Execute(Context& context, const ShardSelectionOp& op);

// cache_ops.cc
void CopyPages(const CopyPagesOp& op);
inline void Execute(Context& /*context*/, const CopyPagesOp& op) { CopyPages(op); }

// ffn_ops.cc
void Execute(Context& context, const MlpOp& op);
void Execute(Context& context, const RouteOp& op);
void Execute(Context& context, const ExpertsOp& op);
void Execute(Context& context, const CombineOp& op);

// sampling_ops.cc
void Execute(Context& context, const SampleOp& op);
void Execute(Context& context, const PartialSampleOp& op);
void Execute(Context& context, const LogprobsOp& op);

inline void Execute(Context& /*context*/, const ReduceSamplesOp& op) {
  for (int line = 0; line < op.sample.count; ++line) op.Decide(line, op.Best(line));
}

inline void Execute(Context& /*context*/, const PrepareInputsOp& op) {
  for (int row = 0; row < op.rows.count; ++row) op.Run(row);
}

inline void Execute(Context& /*context*/, const AcceptOp& op) {
  for (int i = 0; i < op.count; ++i) op.Run(i);
}

inline void Execute(Context& /*context*/, const AppendDraftsOp& op) {
  for (int i = 0; i < op.draft_rows.count; ++i) op.Run(i);
}

}  // namespace winnow::cpu
