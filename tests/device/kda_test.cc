// The recurrent layer, against its definition in double precision.

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <optional>

#include "base/random.h"
#include "device/comparison.h"
#include "device/test_matrix.h"

namespace winnow::test {
namespace {

constexpr int kHeads = 2;
constexpr int kChannels = kHeads * kKdaDim;
constexpr int kWidth = KdaOp::kBeta * kChannels + kColumnStep;
constexpr int kKdaSlots = 8;
constexpr int kRewind = 4;
constexpr int kMostRows = 640;

// A text is a key for each token, from which its projections come.
using Text = std::vector<uint64_t>;

Text MakeText(uint64_t seed, int length) {
  Text text(length);
  for (int i = 0; i < length; ++i) text[i] = DeriveKey(seed, i);
  return text;
}

Bf16 Projection(uint64_t token, int column) { return ToBf16(RandomNormal(token, column)); }
Bf16 Gate(uint64_t token, int channel) { return Projection(token, kWidth + channel); }
double Logistic(double x) { return 1 / (1 + std::exp(-x)); }

Floats Normals(uint64_t key, int count, float deviation, float mean = 0) {
  Floats values(count);
  for (int i = 0; i < count; ++i) values[i] = RandomNormal(key, i) * deviation + mean;
  return values;
}

// Rows [begin, end) of a text.
struct Piece {
  int slot = 0;
  Text text;
  int begin = 0;
  int end = 0;
  std::map<int, int> snapshots;  // Their slots, by their lengths.
};

class Kda : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (IsSkipped()) return;
    Workload workload = kSmallWorkload;
    workload.rows = kMostRows;
    workload.kda_heads = kHeads;
    device().ReserveWorkspace(workload);
    rings_.emplace(device(), size_t{kKdaSlots} * (kRewind + RecentRows::kLookBack) * kWidth, "the rings");
    states_.emplace(device(), size_t{kKdaSlots} * kChannels * kKdaDim, "the states");
    committed_.emplace(device(), size_t{kKdaSlots} * KdaOp{.heads = kHeads}.CommittedStride());
  }

  // Runs a pass, and returns the largest relative error of a row.
  double Error(const std::vector<Piece>& runs) {
    Ints slots, positions, snapshots;
    std::vector<Bf16> lines, gates;
    for (const Piece& run : runs) {
      for (int position = run.begin; position < run.end; ++position) {
        slots.push_back(run.slot);
        positions.push_back(position);
        snapshots.push_back(run.snapshots.contains(position + 1) ? run.snapshots.at(position + 1) : -1);
        for (int i = 0; i < kWidth; ++i) lines.push_back(Projection(run.text[position], i));
        for (int i = 0; i < kChannels; ++i) gates.push_back(Gate(run.text[position], i));
      }
    }
    const RowArrays rows(device(), slots, positions);
    const Array pass(device(), lines), gate_array(device(), gates);
    const Array snapshot_array(device(), snapshots);
    const Array taps(device(), taps_), bias(device(), bias_), rate(device(), log_rate_), norm(device(), norm_);
    const Array<Bf16> out(device(), gates.size(), "the output");
    KdaOp op{.rows = rows.view(),
             .heads = kHeads,
             .recent = {pass.data(), rings_.value().data(), kWidth, kRewind},
             .gates = gate_array.data(),
             .decay_bias = bias.data(),
             .log_rate = rate.data(),
             .least_log_decay = least_log_decay_,
             .norm = norm.data(),
             .epsilon = kEpsilon,
             .states = states_.value().data(),
             .committed = committed_.value().data(),
             .snapshots = snapshot_array.data(),
             .out = out.data()};
    for (ptrdiff_t part = 0; part < 3; ++part) op.convolutions[part] = taps.data() + part * kChannels * kConvTaps;
    device().Run(op);
    device().Run(KeepRowsOp{op.rows, op.recent});

    const std::vector<Bf16> actual = out.Read();
    double worst = 0;
    for (size_t row = 0; const Piece& run : runs) {
      const std::vector<Doubles> expected = run.slot < 0 ? std::vector<Doubles>() : Expected(run.text, run.end);
      for (int position = run.begin; position < run.end; ++position, ++row) {
        if (run.slot < 0) continue;
        Doubles ours(kChannels);
        for (int i = 0; i < kChannels; ++i) ours[i] = ToFloat(actual[row * kChannels + i]);
        const double error = RelativeError(ours, expected[position]);
        worst = std::max(worst, std::isfinite(error) ? error : 1);
      }
    }
    return worst;
  }

  // One rounding of the output to BF16 gives about 0.002. Chunks on a GPU also round their operands.
  static constexpr double kStepwiseLimit = 0.003;
  static double LargePassLimit() { return device().IsGpu() ? 0.01 : kStepwiseLimit; }

  float least_log_decay_ = -5;

 private:
  static constexpr float kEpsilon = 1e-5F;

  Doubles Convolved(const Text& text, int position, int part, int head) const {
    Doubles values(kKdaDim);
    for (int i = 0; i < kKdaDim; ++i) {
      const int column = part * kChannels + head * kKdaDim + i;
      for (int back = 0; back < kConvTaps && back <= position; ++back) {
        values[i] += taps_[(column + 1) * kConvTaps - 1 - back] * ToFloat(Projection(text[position - back], column));
      }
      values[i] *= Logistic(values[i]);
    }
    return values;
  }

  static double Squares(const Doubles& x) { return std::inner_product(x.begin(), x.end(), x.begin(), 0.0); }

  std::vector<Doubles> Expected(const Text& text, int length) const {
    std::vector<Doubles> outputs(length);
    for (int head = 0; head < kHeads; ++head) {
      std::vector<Doubles> state(kKdaDim, Doubles(kKdaDim));  // [values][keys]
      for (int position = 0; position < length; ++position) {
        const uint64_t token = text[position];
        Doubles q = Convolved(text, position, KdaOp::kQuery, head);
        Doubles k = Convolved(text, position, KdaOp::kKey, head);
        const Doubles v = Convolved(text, position, KdaOp::kValue, head);
        const double q_length = std::sqrt((Squares(q) + 1e-6) * kKdaDim);
        const double k_length = std::sqrt(Squares(k) + 1e-6);
        const double beta = Logistic(ToFloat(Projection(token, KdaOp::kBeta * kChannels + head)));
        Doubles decay(kKdaDim), result(kKdaDim);
        for (int i = 0, channel = head * kKdaDim; i < kKdaDim; ++i, ++channel) {
          q[i] /= q_length;
          k[i] /= k_length;
          const double logit = ToFloat(Projection(token, KdaOp::kDecay * kChannels + channel)) + bias_[channel];
          decay[i] = std::exp(least_log_decay_ * Logistic(std::exp(log_rate_[head]) * logit));
        }
        for (int j = 0; j < kKdaDim; ++j)
          result[j] = Step(q.data(), k.data(), decay.data(), v[j], beta, state[j].data());
        const double rms = std::sqrt(Squares(result) / kKdaDim + kEpsilon);
        for (int j = 0; j < kKdaDim; ++j) {
          outputs[position].push_back(result[j] / rms * norm_[j] * Logistic(ToFloat(Gate(token, head * kKdaDim + j))));
        }
      }
    }
    return outputs;
  }

  // For one value.
  static double Step(const double* q, const double* k, const double* decay, double value, double beta, double* state) {
    double result = 0;
    for (int i = 0; i < kKdaDim; ++i) value -= (state[i] *= decay[i]) * k[i];
    for (int i = 0; i < kKdaDim; ++i) result += (state[i] += k[i] * beta * value) * q[i];
    return result;
  }

  const Floats taps_ = Normals(1, 3 * kChannels * kConvTaps, 0.5F);
  const Floats bias_ =
      Normals(2, kChannels, 6, -2);  // Some channels decay as fast as they can, and some hardly at all.
  const Floats log_rate_ = Normals(3, kHeads, 0.3F);
  const Floats norm_ = Normals(4, kKdaDim, 0.1F, 1);
  std::optional<Array<Bf16>> rings_;
  std::optional<Array<float>> states_;
  std::optional<Array<int32_t>> committed_;
};

// The same text up to `kept`, and another from there.
Text Edited(Text text, int kept) {
  for (size_t i = kept; i < text.size(); ++i) text[i] = DeriveKey(text[i], 1);
  return text;
}

TEST_P(Kda, RewoundRowsLeaveNoTrace) {
  Text text = MakeText(1, 80);
  EXPECT_LT(Error({{1, text, 0, 50}}), kStepwiseLimit);
  for (int position = 50; const int accepted : {1, 4, 2, 1, 1, 3, 4, 1}) {
    EXPECT_LT(Error({{1, text, position, position + kRewind}}), kStepwiseLimit) << "at " << position;
    text = Edited(text, position += accepted);
  }
}

TEST_P(Kda, LargePassesTakeSequencesOfAnyLengthFromAnywhere) {
  const Text a = MakeText(1, 420), b = MakeText(2, 120), c = MakeText(3, 60);
  EXPECT_LT(Error({{0, a, 0, 21}, {2, b, 0, 48}, {3, c, 0, 9}}), kStepwiseLimit);
  const Text edited = Edited(a, 19);
  EXPECT_LT(Error({{3, c, 9, 11}, {-1, c, 0, 17}, {0, edited, 19, 340}, {2, b, 48, 68}, {1, c, 0, 19}, {4, b, 0, 100}}),
            LargePassLimit());
  EXPECT_LT(Error({{0, Edited(edited, 336), 336, 345}, {2, b, 68, 70}, {1, c, 19, 23}, {4, b, 100, 101}}),
            LargePassLimit());
}

TEST_P(Kda, ASnapshotGoesOnFromTheEndOfItsPage) {
  const Text text = MakeText(1, 400);
  EXPECT_LT(Error({{0, text, 0, 66, {{64, 1}}}}), kStepwiseLimit);
  EXPECT_LT(Error({{0, text, 66, 127}}), kStepwiseLimit);
  // On a GPU these lie before the chunks, among them, and after them.
  EXPECT_LT(Error({{0, text, 127, 386, {{128, 2}, {256, 3}, {384, 4}}}}), LargePassLimit());
  std::vector<Piece> runs;
  for (int slot = 1; const int length : {64, 128, 256, 384})
    runs.push_back({slot++, Edited(text, length), length, length + 3});
  EXPECT_LT(Error(runs), LargePassLimit());
}

TEST_P(Kda, ADecayTooFastForChunksIsTakenStepwise) {
  least_log_decay_ = -20;
  EXPECT_LT(Error({{0, MakeText(1, 260), 0, 260}}), kStepwiseLimit);
}

WINNOW_TEST_ON_EACH_DEVICE(Kda);

}  // namespace
}  // namespace winnow::test
