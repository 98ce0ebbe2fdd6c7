#pragma once

#include <variant>

#include "device/ffn_ops.h"
#include "device/gqa_ops.h"
#include "device/layer_ops.h"
#include "device/mla_ops.h"
#include "device/sequence_ops.h"

namespace winnow {

// Everything that a device can run. Each is a plain struct of sizes and device pointers.
using Op = std::variant<GatherOp, JoinDraftInputOp, ProjectOp, LogitsOp,          // layer_ops.h
                        PrepareAttentionOp, ScoreKeysOp, SelectKeysOp, AttendOp,  // mla_ops.h
                        PrepareGroupedOp, AttendGroupedOp,                        // gqa_ops.h
                        MlpOp, RouteOp, ExpertsOp, CombineOp,                     // ffn_ops.h
                        OpenRowsOp, SampleOp, ProposeOp, ElectOp, LogprobsOp, AcceptOp, ExtendChainsOp>;

}  // namespace winnow
