#pragma once

#include <variant>

#include "device/cache_ops.h"
#include "device/ffn_ops.h"
#include "device/gqa_ops.h"
#include "device/layer_ops.h"
#include "device/mla_ops.h"
#include "device/recurrent_ops.h"
#include "device/sequence_ops.h"
#include "device/stream_ops.h"

namespace winnow {

// Everything that a device can run. Each is a plain struct of sizes and device pointers.
using Op =
    std::variant<GatherOp, TransposeOp, JoinDraftInputOp, LinearOp, ProjectOp, LogitsOp,  // layer_ops.h
                 PrepareMlaOp, ScoreKeysOp, SelectKeysOp, MlaOp, ValueUpOp,               // mla_ops.h
                 MergeCandidatesOp, ShardSelectionOp,                                     // and under -dcp
                 CopyPagesOp,                                                             // cache_ops.h
                 PrepareGqaOp, GqaOp,                                                     // gqa_ops.h
                 KeepRowsOp, KdaOp, PoolIndexKeysOp,                                      // recurrent_ops.h
                 GatherStreamsOp, CollapseStreamsOp, UpdateStreamsOp,                     // stream_ops.h
                 MlpOp, RouteOp, ExpertsOp, CombineOp,                                    // ffn_ops.h
                 PrepareInputsOp, SampleOp, PartialSampleOp, ReduceSamplesOp, LogprobsOp, AcceptOp, AppendDraftsOp>;

}  // namespace winnow
