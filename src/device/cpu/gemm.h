#pragma once

#include <algorithm>
#include <cmath>

#include "device/cpu/context.h"
#include "device/cpu/gemm_kernels.h"
#include "device/cpu/vector_kernels.h"

// GEMMs whose results are handed over panel by panel, while they are in the cache, and the norms around them.
namespace winnow::cpu {

// A rough cost of a panel's GEMM, for ThreadPool::For.
inline int64_t PanelCycles(int cols, int inputs) { return int64_t{cols} * (10 + 2 * inputs); }

// Calls emit(i, sums) with the GEMM of each panel and input(i), for i in [first, last).
template <size_t Panels, typename Input, typename Emit>
void MultiplyPanels(const Panel (&panels)[Panels], int first, int last, const Input& input, const Emit& emit) {
  for (; first < last; first += kMaxPanelInputs) {
    const int count = std::min(kMaxPanelInputs, last - first);
    const Bf16* x[kMaxPanelInputs];
    for (int i = 0; i < count; ++i) x[i] = input(first + i);
    alignas(64) PanelSums sums[Panels][kMaxPanelInputs];
    for (size_t p = 0; p < Panels; ++p) MultiplyPanel(panels[p], x, count, sums[p]);
    for (int i = 0; i < count; ++i) {
      float* of_input[Panels];
      for (size_t p = 0; p < Panels; ++p) of_input[p] = sums[p][i];
      emit(first + i, of_input);
    }
  }
}

// A run of outputs of one GEMM.
struct Outputs {
  int matrix;  // The head, where there is a matrix for each.
  int first;
  int count;    // At most kPanelRows.
  float* sums;  // [kPanelRows] The receiver may overwrite them.
};

// Multiplies each of the matrices m by input(i, m), for i in [0, inputs), and calls emit(i, outputs) from any thread.
template <typename Input, typename Emit>
void MultiplyAll(ThreadPool& pool, const Matrix& matrix, int inputs, const Input& input, const Emit& emit) {
  constexpr int kInputsPerTask = 4 * kMaxPanelInputs;
  const MatrixShape& shape = matrix.shape;
  const int panels = PanelCount(shape);
  const int tasks = CeilDiv(inputs, kInputsPerTask) * shape.count * panels;
  pool.For(tasks, PanelCycles(shape.cols, std::min(inputs, kInputsPerTask)), [&](int task, int /*thread*/) {
    const int panel = task % panels;
    const int m = task / panels % shape.count;
    const int first = task / panels / shape.count * kInputsPerTask;
    const int row = panel * kPanelRows;
    MultiplyPanels(
        {PanelOf(matrix, m, panel)}, first, std::min(inputs, first + kInputsPerTask),
        [&](int i) { return input(i, m); },
        [&](int i, float* const* sums) { emit(i, Outputs{m, row, std::min(kPanelRows, shape.rows - row), sums[0]}); });
  });
}

inline float InverseRms(float sum_of_squares, int width, float epsilon) {
  return 1 / std::sqrt(sum_of_squares / static_cast<float>(width) + epsilon);
}

inline float InverseRms(const Normed& x, int row) {
  const int tiles = x.width / kNormTile;
  return InverseRms(Sum(Line(x.squares, row, tiles), tiles), x.width, x.epsilon);
}

// Some rows of a Normed, ready to be multiplied.
class NormedRows {
 public:
  NormedRows(const Normed& x, std::span<const int32_t> rows, const Scratch<float>& scratch)
      : x_(x), rows_(rows), inverse_rms_(scratch.Take(rows.size())) {
    for (size_t i = 0; i < rows.size(); ++i) inverse_rms_[i] = x.squares != nullptr ? InverseRms(x, rows[i]) : 1;
  }

  int size() const { return static_cast<int>(rows_.size()); }
  const Bf16* values(int i) const { return Line(x_.values, rows_[i], x_.width); }
  float inverse_rms(int i) const { return inverse_rms_[i]; }

  // Calls emit(row, outputs) with the matrix times each row's normed value.
  template <typename Emit>
  void Multiply(ThreadPool& pool, const Matrix& matrix, const Emit& emit) const {
    MultiplyAll(
        pool, matrix, size(), [&](int i, int /*matrix*/) { return values(i); },
        [&](int i, const Outputs& outputs) {
          Affine(outputs.sums, inverse_rms_[i], 0, kPanelRows, outputs.sums);
          emit(rows_[i], outputs);
        });
  }

  // The same, into out[row, matrix.rows].
  void MultiplyInto(ThreadPool& pool, const Matrix& matrix, float* out) const {
    Multiply(pool, matrix, [&](int row, const Outputs& outputs) {
      std::copy_n(outputs.sums, outputs.count, Line(out, row, matrix.shape.rows) + outputs.first);
    });
  }

 private:
  Normed x_;
  std::span<const int32_t> rows_;
  float* inverse_rms_;
};

// Writes kPanelRows columns of a row, from `col` on.
inline void WriteNormed(const Normed& out, int row, int col, const float* x, const float* norm) {
  WriteNormed(x, norm + col, kPanelRows, Line(out.values, row, out.width) + col,
              Line(out.squares, row, out.width / kNormTile) + col / kNormTile);
}

// The same for the residual stream, to which `x` is added if `add` is set. It overwrites `x`.
inline void WriteHidden(const Hidden& out, int row, int col, float* x, bool add, const float* norm) {
  Bf16* residual = Line(out.residual, row, out.normed.width) + col;
  if (add) {
    float before[kPanelRows];
    Widen(residual, 1, kPanelRows, before);
    AddScaled(before, 1, kPanelRows, x);
  }
  Narrow(x, 1, kPanelRows, residual);
  if (out.normed.values == nullptr) return;
  Widen(residual, 1, kPanelRows, x);
  WriteNormed(out.normed, row, col, x, norm);
}

}  // namespace winnow::cpu
