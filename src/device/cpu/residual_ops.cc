// The operations that start, add to and read the residual stream.

#include <algorithm>

#include "device/cpu/gemm.h"
#include "device/cpu/ops.h"

namespace winnow::cpu {
namespace {

// out = RMS(x * scale; norm), by way of `wide`.
void NormRow(const Bf16* x, float scale, const float* norm, int width, float epsilon, float* wide, Bf16* out) {
  Widen(x, scale, width, wide);
  const float inverse_rms = InverseRms(SumOfSquares(wide, width), width, epsilon);
  Multiply(wide, norm, width, wide);
  Narrow(wide, inverse_rms, width, out);
}

}  // namespace

void Execute(Context& context, const GatherOp& op) {
  const int width = op.out.normed.width;
  context.pool.For(op.rows, width, [&](int row, int /*thread*/) {
    const int from = op.index == nullptr ? row : op.index[row];
    for (int col = 0; col < width; col += kPanelRows) {
      float x[kPanelRows] = {};
      if (from >= 0) Widen(Line(op.source, from, width) + col, 1, kPanelRows, x);
      WriteHidden(op.out, row, col, x, /*add=*/false, op.next_norm);
    }
  });
}

void Execute(Context& context, const TransposeOp& op) {
  context.pool.For(op.outer * op.inner, op.width, [&](int line, int /*thread*/) {
    std::copy_n(Line(op.from, line, op.width), op.width,
                Line(op.to, line % op.inner * op.outer + line / op.inner, op.width));
  });
}

void Execute(Context& context, const JoinDraftInputOp& op) {
  const int width = op.state.width;
  const float epsilon = op.state.epsilon;
  float* wide = context.workspace.wide_sums.Take(op.rows.count, width);
  context.pool.For(op.rows.count, width, [&](int row, int /*thread*/) {
    if (op.rows.slot[row] < 0) return;
    Bf16* out = Line(op.out, row, int64_t{2} * width);
    const bool zeroed = op.zero_first_embedding && op.rows.position[row] == 0;
    NormRow(Line(op.embedding, op.rows.token[row], width), zeroed ? 0 : 1, op.embedding_norm, width, epsilon,
            Line(wide, row, width), out + (op.state_first ? width : 0));
    NormRow(Line(op.state.values, row, width), op.state.squares != nullptr ? InverseRms(op.state, row) : 1,
            op.state_norm, width, epsilon, Line(wide, row, width), out + (op.state_first ? 0 : width));
  });
}

void Execute(Context& context, const LinearOp& op) {
  const std::span<const int32_t> live = context.LiveRows(op.rows);
  for (const LinearOp::Gemm& gemm : op.gemms) {
    if (gemm.weights.IsAbsent()) continue;
    const NormedRows x(gemm.x, live, context.workspace.inverse_rms);
    x.Multiply(context.pool, gemm.weights, [&](int row, const Outputs& outputs) {
      Narrow(outputs.sums, 1, kPanelRows, Line(gemm.out, row, gemm.stride) + outputs.first);
    });
  }
}

void Execute(Context& context, const ProjectOp& op) {
  MultiplyAll(
      context.pool, op.weights, op.rows, [&](int row, int /*matrix*/) { return Line(op.x, row, op.Stride()); },
      [&](int row, const Outputs& outputs) {
        WriteHidden(op.out, row, outputs.first, outputs.sums, op.add, op.next_norm);
      });
}

void SumInto(Context& context, int rows, std::span<const Bf16* const> terms, bool add, const Hidden& out,
             const float* next_norm) {
  const int width = out.normed.width;
  context.pool.For(rows, width * std::ssize(terms), [&](int row, int /*thread*/) {
    for (int col = 0; col < width; col += kPanelRows) {
      float sum[kPanelRows] = {};
      for (const Bf16* term : terms) {
        float values[kPanelRows];
        Widen(Line(term, row, width) + col, 1, kPanelRows, values);
        AddScaled(values, 1, kPanelRows, sum);
      }
      WriteHidden(out, row, col, sum, add, next_norm);
    }
  });
}

void Execute(Context& context, const LogitsOp& op) {
  const auto row_of = [&](int i) { return op.index == nullptr ? i : op.index[i]; };
  float* inverse_rms = context.workspace.inverse_rms.Take(op.count);
  for (int i = 0; i < op.count; ++i) inverse_rms[i] = InverseRms(op.x, row_of(i));
  MultiplyAll(
      context.pool, op.head, op.count, [&](int i, int /*matrix*/) { return Line(op.x.values, row_of(i), op.x.width); },
      [&](int i, const Outputs& outputs) {
        Affine(outputs.sums, inverse_rms[i], 0, outputs.count, Line(op.logits, i, op.Stride()) + outputs.first);
      });
}

}  // namespace winnow::cpu
