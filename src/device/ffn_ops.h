#pragma once

#include <cmath>
#include <cstdint>

#include "device/tensors.h"

// Feed-forward networks (FFN), dense or a mixture of experts. See layer_ops.h for the precision.
namespace winnow {

// down(silu(gate x) * up x), with the inner product held as BF16.
struct MlpWeights {
  Matrix gate_up;          // Gated, [2 * width, hidden]
  Matrix down;             // [hidden, width]
  float limit = INFINITY;  // gate x is clamped from above, and up x from both sides. A NaN stays one.
};

// Sigmoid routing in FP32. The experts with the largest score + bias are chosen, the lower index winning a tie.
// With groups, the experts are split into that many equal runs, of at least two each. A group scores the sum of its two
// largest score + bias, and the lower group wins a tie. Only the experts of the best `groups_per_token` can be chosen,
// whatever the sign of their score + bias; there are at least `experts_per_token` of them.
struct Router {
  Matrix gate;                  // [experts, hidden]
  const float* bias = nullptr;  // [experts]
  int experts_per_token = 0;
  bool normalize = true;  // Divides the chosen scores by their sum + 1e-20.
  float scale = 1;
  int groups = 1;  // At most kMaxExpertGroups.
  int groups_per_token = 1;
};

// A dense FFN: out = mlp(x), or out += mlp(x). `x` may be `out.normed`.
struct MlpOp {
  Rows rows;
  Normed x;
  MlpWeights weights;
  bool add = true;
  Hidden out;
  const float* next_norm = nullptr;
};

// What the three operations of a mixture of experts (MoE) pass on. A null `weights` or `outputs` leaves that array to
// the device, which may then fuse the operations and never store it. All three must then be consecutive in one Run.
struct MoeBuffers {
  int experts_per_token = 0;
  int32_t* chosen = nullptr;  // [rows, experts_per_token] Best first; -1 in dead rows.
  float* weights = nullptr;   // [rows, experts_per_token]
  Bf16* outputs = nullptr;    // [rows, experts_per_token + 1, hidden] The last of each row is the shared expert's.
};

// Writes `chosen` and `weights`.
struct RouteOp {
  Rows rows;
  Normed x;
  Router router;
  MoeBuffers moe;
};

// Writes the output of each chosen expert, and of the shared one if there is one. It skips a choice of -1, so several
// of these can divide a layer's experts among them.
struct ExpertsOp {
  Rows rows;
  Normed x;
  MlpWeights routed;
  MlpWeights shared;
  MoeBuffers moe;
};

// out = or += the shared expert's output + the sum over the chosen experts of weight * output.
struct CombineOp {
  Rows rows;
  MoeBuffers moe;
  bool has_shared = false;
  bool add = true;
  Hidden out;
  const float* next_norm = nullptr;
};

}  // namespace winnow
