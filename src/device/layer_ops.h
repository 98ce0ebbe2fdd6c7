#pragma once

#include <array>
#include <cstdint>

#include "device/tensors.h"

// The operations that every kind of layer shares. In all operations, GEMMs take BF16 inputs and sum in FP32. On one
// device, a row's result is the same bit for bit whatever the other rows are, up to kMaxExactRows of them.
namespace winnow {

// out[r] = source[index[r]], or zeros where the index is negative: an embedding, a stage's input, or a choice of rows.
struct GatherOp {
  int rows = 0;
  const Bf16* source = nullptr;    // [.., width] It must not overlap `out`.
  const int32_t* index = nullptr;  // [rows] Null means 0, 1, 2...
  Hidden out;
  const float* next_norm = nullptr;  // [width]
};

// to[j, i] = from[i, j], which must not overlap.
struct TransposeOp {
  const Bf16* from = nullptr;  // [outer, inner, width]
  Bf16* to = nullptr;          // [inner, outer, width]
  int outer = 0;
  int inner = 0;
  int width = 0;  // A multiple of kColumnStep.
};

// The MTP layer's input: out[r] = [RMS(embedding[token[r]]; embedding_norm) | RMS(state[r]; state_norm)].
struct JoinDraftInputOp {
  Rows rows;
  const Bf16* embedding = nullptr;  // [vocabulary, width]
  const float* embedding_norm = nullptr;
  Normed state;  // Its normed value is the state, or without `squares` its values are. Its epsilon serves both norms.
  const float* state_norm = nullptr;
  Bf16* out = nullptr;                // [rows, 2 * width]
  bool state_first = false;           // Swaps the halves.
  bool zero_first_embedding = false;  // At position 0.
};

// Independent GEMMs of the same rows, which a device may run together. Those with normed inputs have the same one.
struct LinearOp {
  struct Gemm {
    Normed x;  // Without `squares`, the values are used as they are.
    Matrix weights;
    Bf16* out = nullptr;  // [rows, stride] It may write as far as a multiple of kColumnStep outputs.
    int stride = 0;
  };

  Rows rows;
  std::array<Gemm, 4> gemms{};  // Any with absent weights are skipped.
};

// out = W x, or out += W x.
struct ProjectOp {
  int rows = 0;
  const Bf16* x = nullptr;  // [rows, Stride()]
  Matrix weights;
  bool add = true;
  Hidden out;
  const float* next_norm = nullptr;
  int stride = 0;  // 0 means weights.cols.

  int Stride() const { return stride > 0 ? stride : weights.shape.cols; }
};

// logits[i] = head x[index[i]]
struct LogitsOp {
  int count = 0;
  Normed x;
  const int32_t* index = nullptr;  // [count] Valid rows of x. Null means 0, 1, 2...
  Matrix head;
  float* logits = nullptr;  // [count, Stride()]
  int stride = 0;           // 0 means head.rows.

  int Stride() const { return stride > 0 ? stride : head.shape.rows; }
};

}  // namespace winnow
