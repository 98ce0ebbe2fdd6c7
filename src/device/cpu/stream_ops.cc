#include <algorithm>

#include "device/cpu/gemm.h"
#include "device/cpu/ops.h"

namespace winnow::cpu {
namespace {

// kPanelRows columns of each of a row's streams.
struct StreamPanels {
  StreamPanels(const Normed& streams, int row, int col) {
    for (ptrdiff_t i = 0; i < kStreams; ++i) {
      Widen(Line(streams.values, row, streams.width) + i * (streams.width / kStreams) + col, 1, kPanelRows, values[i]);
    }
  }

  float values[kStreams][kPanelRows];
};

// Writes kPanelRows values, from column `col` of all the streams on. It overwrites `x`.
void WriteStreams(const Normed& streams, int row, int col, float* x) {
  Bf16* const out = Line(streams.values, row, streams.width) + col;
  Narrow(x, 1, kPanelRows, out);
  Widen(out, 1, kPanelRows, x);
  float* const squares = Line(streams.squares, row, streams.width / kNormTile) + col / kNormTile;
  for (int i = 0; i < kPanelRows; i += kNormTile) squares[i / kNormTile] = SumOfSquares(x + i, kNormTile);
}

}  // namespace

void Execute(Context& context, const GatherStreamsOp& op) {
  context.pool.For(op.rows, op.streams.width, [&](int row, int /*thread*/) {
    const int from = op.index == nullptr ? row : op.index[row];
    for (int col = 0; col < op.streams.width; col += kPanelRows) {
      float x[kPanelRows] = {};
      if (from >= 0) Widen(Line(op.source, from, op.source_width) + col % op.source_width, 1, kPanelRows, x);
      WriteStreams(op.streams, row, col, x);
    }
  });
}

void Execute(Context& context, const CollapseStreamsOp& op) {
  const int width = op.out.normed.width;
  context.pool.For(op.rows.count, op.streams.width, [&](int row, int /*thread*/) {
    if (op.rows.slot[row] < 0) return;
    float weights[kStreams];
    for (int i = 0; i < kStreams; ++i) weights[i] = op.mixer.InputWeight(row, i);
    for (int col = 0; col < width; col += kPanelRows) {
      const StreamPanels streams(op.streams, row, col);
      float sum[kPanelRows] = {};
      for (int i = 0; i < kStreams; ++i) AddScaled(streams.values[i], weights[i], kPanelRows, sum);
      WriteHidden(op.out, row, col, sum, /*add=*/false, op.norm);
    }
    std::fill_n(Line(op.out.residual, row, width), width, Bf16{});
  });
}

void Execute(Context& context, const UpdateStreamsOp& op) {
  const int width = op.streams.width / kStreams;
  context.pool.For(op.rows.count, int64_t{kStreams} * op.streams.width, [&](int row, int /*thread*/) {
    if (op.rows.slot[row] < 0) return;
    const StreamMixer::Update weights = op.mixer.UpdateWeights(row);
    for (int col = 0; col < width; col += kPanelRows) {
      const StreamPanels streams(op.streams, row, col);
      for (int to = 0; to < kStreams; ++to) {
        float sum[kPanelRows];
        Widen(Line(op.output, row, width) + col, weights.output[to], kPanelRows, sum);
        for (int from = 0; from < kStreams; ++from)
          AddScaled(streams.values[from], weights.streams[from][to], kPanelRows, sum);
        WriteStreams(op.streams, row, to * width + col, sum);
      }
    }
  });
}

}  // namespace winnow::cpu
