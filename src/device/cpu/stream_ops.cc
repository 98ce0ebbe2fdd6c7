#include <algorithm>
#include <array>
#include <cmath>

#include "device/cpu/gemm.h"
#include "device/cpu/ops.h"

namespace winnow::cpu {
namespace {

using StreamWeights = std::array<float, kStreams>;

StreamWeights Logits(const StreamMixer& mixer, int row, StreamMixer::Group group, int first = 0) {
  StreamWeights logits{};
  for (int i = 0; i < kStreams; ++i)
    logits[i] = mixer.Logit(row, group, first + i, [](const float* mix) { return *mix; });
  return logits;
}

StreamWeights InputWeights(const StreamMixer& mixer, int row) {
  StreamWeights weights{};
  weights.fill(1.0F / kStreams);
  if (mixer.mixes == nullptr) return weights;
  weights = Logits(mixer, row, StreamMixer::kInput);
  for (float& weight : weights) weight = 1 / (1 + std::exp(-weight)) + mixer.epsilon;
  return weights;
}

// [from][to]
std::array<StreamWeights, kStreams> StreamMatrix(const StreamMixer& mixer, int row) {
  std::array<StreamWeights, kStreams> matrix{};
  for (int i = 0; i < kStreams; ++i) {
    matrix[i] = Logits(mixer, row, StreamMixer::kMatrix, i * kStreams);
    const float peak = std::ranges::max(matrix[i]);
    float total = 0;
    for (float& weight : matrix[i]) total += weight = std::exp(weight - peak);
    for (float& weight : matrix[i]) weight = weight / total + mixer.epsilon;
  }
  for (int turn = 1; turn < 2 * mixer.sinkhorn_iterations; ++turn) {
    for (int line = 0; line < kStreams; ++line) {
      const auto entry = [&](int i) -> float& { return turn % 2 == 1 ? matrix[i][line] : matrix[line][i]; };
      float total = mixer.epsilon;
      for (int i = 0; i < kStreams; ++i) total += entry(i);
      for (int i = 0; i < kStreams; ++i) entry(i) /= total;
    }
  }
  return matrix;
}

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
    const StreamWeights weights = InputWeights(op.mixer, row);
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
    const auto matrix = StreamMatrix(op.mixer, row);
    StreamWeights shares = Logits(op.mixer, row, StreamMixer::kOutput);
    for (float& share : shares) share = 2 / (1 + std::exp(-share));
    for (int col = 0; col < width; col += kPanelRows) {
      const StreamPanels streams(op.streams, row, col);
      for (int to = 0; to < kStreams; ++to) {
        float sum[kPanelRows];
        Widen(Line(op.output, row, width) + col, shares[to], kPanelRows, sum);
        for (int from = 0; from < kStreams; ++from) AddScaled(streams.values[from], matrix[from][to], kPanelRows, sum);
        WriteStreams(op.streams, row, to * width + col, sum);
      }
    }
  });
}

}  // namespace winnow::cpu
