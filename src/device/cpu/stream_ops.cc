#include <algorithm>
#include <array>
#include <cmath>

#include "device/cpu/gemm.h"
#include "device/cpu/ops.h"

namespace winnow::cpu {
namespace {

using StreamWeights = std::array<float, kStreams>;

StreamWeights Logits(const Streams& streams, int row, int first) {
  StreamWeights logits{};
  std::copy_n(streams.Logits(row) + first, kStreams, logits.begin());
  return logits;
}

// It also leaves all the row's logits.
StreamWeights InputWeights(const Streams& streams, const StreamMixer& mixer, int row) {
  StreamWeights weights{};
  weights.fill(1.0F / kStreams);
  if (mixer.mix == nullptr) return weights;
  const float* const sums = streams.Sums(row, 0);
  const float inverse_rms = InverseRms(sums[kStreamMixes], kStreams * streams.width, streams.norm_epsilon);
  for (int i = 0; i < kStreamMixes; ++i)
    streams.Logits(row)[i] = sums[i] * inverse_rms * mixer.Scale(i) + mixer.bias[i];
  weights = Logits(streams, row, StreamMixer::kInput);
  for (float& weight : weights) weight = 1 / (1 + std::exp(-weight)) + mixer.epsilon;
  return weights;
}

// [from][to]
std::array<StreamWeights, kStreams> StreamMatrix(const Streams& streams, const StreamMixer& mixer, int row) {
  std::array<StreamWeights, kStreams> matrix{};
  for (int i = 0; i < kStreams; ++i) {
    matrix[i] = Logits(streams, row, StreamMixer::kMatrix + i * kStreams);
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
  StreamPanels(const Streams& streams, int row, int col) {
    for (int i = 0; i < kStreams; ++i) Widen(streams.Stream(row, i) + col, 1, kPanelRows, values[i]);
  }

  float values[kStreams][kPanelRows];
};

// All of a row is one part.
void Mix(const Streams& streams, int row, const Bf16* mix) {
  const Bf16* const x = streams.Stream(row, 0);
  const int count = kStreams * streams.width;
  float* const sums = streams.Sums(row, 0);
  for (int i = 0; i < kStreamMixes; ++i) sums[i] = Dot(x, Line(mix, i, count), count);
  sums[kStreamMixes] = Dot(x, x, count);
}

int64_t RowCycles(const Streams& streams) { return int64_t{4} * kStreams * streams.width; }

}  // namespace

void Execute(Context& context, const GatherStreamsOp& op) {
  const int width = op.streams.width;
  context.pool.For(op.rows, RowCycles(op.streams), [&](int row, int /*thread*/) {
    const int from = op.index == nullptr ? row : op.index[row];
    for (int i = 0; i < kStreams; ++i) {
      Bf16* const out = op.streams.Stream(row, i);
      if (from < 0) {
        std::fill_n(out, width, Bf16{});
      } else {
        std::copy_n(Line(op.source, from, op.source_width) + i * width % op.source_width, width, out);
      }
    }
    Mix(op.streams, row, op.next_mix);
  });
}

void Execute(Context& context, const CollapseStreamsOp& op) {
  const int width = op.streams.width;
  context.pool.For(op.rows.count, int64_t{kStreams} * width, [&](int row, int /*thread*/) {
    if (op.rows.slot[row] < 0) return;
    const StreamWeights weights = InputWeights(op.streams, op.mixer, row);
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
  const int width = op.streams.width;
  context.pool.For(op.rows.count, RowCycles(op.streams), [&](int row, int /*thread*/) {
    if (op.rows.slot[row] < 0) return;
    const auto matrix = StreamMatrix(op.streams, op.mixer, row);
    StreamWeights shares = Logits(op.streams, row, StreamMixer::kOutput);
    for (float& share : shares) share = 2 / (1 + std::exp(-share));
    for (int col = 0; col < width; col += kPanelRows) {
      const StreamPanels streams(op.streams, row, col);
      for (int to = 0; to < kStreams; ++to) {
        float sum[kPanelRows];
        Widen(Line(op.output, row, width) + col, shares[to], kPanelRows, sum);
        for (int from = 0; from < kStreams; ++from) AddScaled(streams.values[from], matrix[from][to], kPanelRows, sum);
        Narrow(sum, 1, kPanelRows, op.streams.Stream(row, to) + col);
      }
    }
    if (op.next_mix != nullptr) Mix(op.streams, row, op.next_mix);
  });
}

}  // namespace winnow::cpu
