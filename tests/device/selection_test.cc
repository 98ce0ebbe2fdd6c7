// The two exact choices: of keys, and of experts.

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "device/largest.h"
#include "device/test_matrix.h"

namespace winnow::test {
namespace {

Floats Generate(int count, const std::function<float(int)>& score) {
  Floats scores(count);
  for (int s = 0; s < count; ++s) scores[s] = score(s);
  return scores;
}

// `steps` floats above `value`, away from zero.
float Nudged(float value, uint32_t steps) { return std::bit_cast<float>(std::bit_cast<uint32_t>(value) + steps); }

class KeySelection : public DeviceTest {
 protected:
  // An empty line is a dead row.
  static void ExpectExact(const std::vector<Floats>& lines, int top_k) {
    Workload workload = kSmallWorkload;
    workload.index_top_k = top_k;
    workload.context_ranks = 8;
    device().ReserveWorkspace(workload);

    const size_t stride = RoundUp(std::ranges::max(lines, {}, &Floats::size).size(), size_t{kPageTokens});
    // What lies past a row's end would win if it were read.
    Floats scores(lines.size() * stride, std::numeric_limits<float>::max());
    Ints slots;
    Ints positions;
    for (size_t row = 0; row < lines.size(); ++row) {
      std::ranges::copy(lines[row], &scores[row * stride]);
      slots.push_back(lines[row].empty() ? -1 : 0);
      positions.push_back(static_cast<int>(lines[row].empty() ? stride : lines[row].size()) - 1);
    }
    const Array scores_array(device(), scores);
    const RowArrays rows(device(), slots, positions);
    const Array selection(device(), Ints(lines.size() * top_k, -2), "the selection");
    device().Run(SelectKeysOp{rows.view(), scores_array.data(), static_cast<int>(stride), top_k, selection.data()});

    const Ints actual = selection.Read();
    for (size_t row = 0; row < lines.size(); ++row) {
      Ints expected = Largest({lines[row].begin(), lines[row].end()}, top_k);
      expected.resize(top_k, -1);
      const auto [wanted, got] = std::mismatch(expected.begin(), expected.end(), &actual[row * top_k]);
      if (wanted == expected.end()) continue;
      ADD_FAILURE() << fmt::format("top {} of {}, row {}: entry {} is {} for {}", top_k, lines[row].size(), row,
                                   wanted - expected.begin(), *got, *wanted);
    }
    for (const int ranks : {3, 8}) ExpectTheSameInShards(lines, rows.view(), top_k, ranks, actual);
  }

  // One device plays every rank. They write their candidates into one array, as an all-gather would.
  static void ExpectTheSameInShards(const std::vector<Floats>& lines, const Rows& rows, int top_k, int ranks,
                                    const Ints& expected) {
    const int longest = static_cast<int>(std::ranges::max(lines, {}, &Floats::size).size());
    const size_t stride = size_t{kPageTokens} * CeilDiv(longest, kPageTokens * ranks);
    const auto holder = [&](size_t position) { return static_cast<int>(position / kPageTokens % ranks); };
    const auto number = [&](size_t position) {
      return static_cast<int>(position / kPageTokens / ranks * kPageTokens + position % kPageTokens);
    };
    KeyCandidates candidates{.top_k = top_k, .ranks = ranks};
    const Array<int32_t> words(device(), lines.size() * ranks * candidates.RankWords(), "the candidates");
    candidates.words = words.data();
    const Array<int32_t> own(device(), expected.size(), "a rank's selection");
    const Array<int32_t> whole(device(), expected.size(), "the whole selection");
    for (int rank = 0; rank < ranks; ++rank) {
      Floats scores(lines.size() * stride, std::numeric_limits<float>::max());
      for (size_t row = 0; row < lines.size(); ++row) {
        for (size_t s = 0; s < lines[row].size(); ++s) {
          if (holder(s) == rank) scores[row * stride + number(s)] = lines[row][s];
        }
      }
      const Array scores_array(device(), scores);
      device().Run(SelectKeysOp{
          rows, scores_array.data(), static_cast<int>(stride), top_k, own.data(), {rank, ranks}, candidates});
    }

    for (int rank = 0; rank < ranks; ++rank) {
      Ints held;
      for (size_t row = 0; row < lines.size(); ++row) {
        for (const int32_t s : std::span(expected).subspan(row * top_k, top_k)) {
          if (s >= 0 && holder(s) == rank) held.push_back(number(s));
        }
        held.resize((row + 1) * top_k, -1);
      }
      device().Run(MergeCandidatesOp{rows, candidates, {rank, ranks}, own.data(), whole.data()});
      EXPECT_TRUE(own.Read() == held) << "top " << top_k << ", rank " << rank << " of " << ranks;
      own.Write(Ints(expected.size(), -2));
      device().Run(ShardSelectionOp{rows.count, whole.data(), top_k, {rank, ranks}, own.data()});
      EXPECT_TRUE(own.Read() == held) << "from the whole selection";
    }
  }
};
WINNOW_TEST_ON_EACH_DEVICE(KeySelection);

// Only the unfinished pool's keys are not zero, and each has a channel of its own. Zero queries weigh all keys alike.
TEST_P(KeySelection, AnUnfinishedPoolIsAttendedToBesidesTheTopK) {
  constexpr int kTopK = 2048;
  constexpr int kWhole = 2400;
  constexpr int kStride = RoundUp(kWhole + kIndexPool, kPageTokens);
  const int heads = device().IsGpu() ? 64 : 1;
  std::vector<Bf16> keys(size_t{kStride} * kKeyDim);
  for (int i = 0; i < kIndexPool; ++i) keys[(kWhole + i) * kKeyDim + i] = ToBf16(1);
  Ints pages(kStride / kPageTokens);
  std::iota(pages.begin(), pages.end(), 0);
  const Array cache(device(), keys);
  const Array table(device(), pages);

  for (const int count : {kIndexPool, kMaxExactRows + 4}) {
    Workload workload = kSmallWorkload;
    workload.rows = count;
    workload.heads = heads;
    workload.index_top_k = SelectionWidth(kTopK, kIndexPool);
    device().ReserveWorkspace(workload);
    Ints positions(count);
    std::iota(positions.begin(), positions.end(), kWhole + kIndexPool - 1 - count);
    const RowArrays rows(device(), Ints(count, 0), positions);
    const Array scores(device(), Floats(size_t{kStride} * count));
    const Array<int32_t> selection(device(), size_t{1} * count * workload.index_top_k, "the selection");
    const Array queries(device(), std::vector<Bf16>(size_t{kKeyDim} * count * heads));
    const Array<Bf16> sums(device(), size_t{kLatentDim} * count * heads, "the sums");
    device().Run(SelectKeysOp{rows.view(), scores.data(), kStride, kTopK, selection.data(), {}, {}, kIndexPool});
    device().Run(MlaOp{.rows = rows.view(),
                       .heads = heads,
                       .queries = queries.data(),
                       .selection = selection.data(),
                       .top_k = workload.index_top_k,
                       .cache = {reinterpret_cast<std::byte*>(cache.data())},
                       .page_table = {table.data(), static_cast<int>(pages.size())},
                       .scale = 1,
                       .out = sums.data()});
    const std::vector<Bf16> actual = sums.Read();
    for (int tail = 0; tail < kIndexPool; ++tail) {
      const Bf16* const sum = &actual[size_t{kLatentDim} * heads * (count - kIndexPool + tail)];
      for (int i = 0; i < kIndexPool; ++i) {
        EXPECT_NEAR(ToFloat(sum[i]) * (kTopK + tail), i < tail ? 1 : 0, 0.01)
            << count << " rows, key " << i << " of " << tail;
      }
    }
  }
}

TEST_P(KeySelection, IsExactOnNearlyEqualScores) {
  ExpectExact(
      {Generate(32768, [](int s) { return Nudged(1, RandomBits(1, s) % 32768); }),
       Generate(32768, [](int s) { return Nudged(1, RandomBits(2, s) % 3); }),
       Generate(32768, [](int s) { return Nudged(-7, RandomBits(3, s) % 200); }),
       Generate(32768, [](int s) { return Nudged(1, s); }), Generate(32768, [](int s) { return Nudged(-1, s); })},
      2048);
}

TEST_P(KeySelection, GivesTiesToTheLowerPosition) {
  for (const int top_k : {1, 100, 2048}) {
    ExpectExact({Floats(32768, 0.25F), Floats(32768, 0), Floats(2049, -3),
                 Generate(32768, [](int s) { return s > 32700 ? 1.0F : 0.0F; }),
                 Generate(9001, [](int s) { return s % 2 == 0 ? -0.0F : 0.0F; }),
                 Generate(9001, [](int s) { return s % 3 == 0 ? -1e-30F
                                                   : s < 5000 ? -0.0F
                                                              : 0.0F; })},
                top_k);
  }
}

TEST_P(KeySelection, OrdersEveryKindOfNumber) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const auto any_finite = [](int s) {
    return std::bit_cast<float>(RandomBits(4, s) & ~(s % 2 == 0 ? 1U << 23 : 1U << 30));
  };
  ExpectExact({Generate(5000, any_finite), Generate(1100, any_finite),
               Generate(5000, [](int s) { return -std::abs(RandomNormal(5, s)); }),
               Generate(9000, [&](int s) { return s % 50 == 0 ? 1 : -kInfinity; }),
               Generate(9000, [&](int s) { return s % 3 == 0 ? kInfinity : 1; })},
              1000);
}

TEST_P(KeySelection, PadsShortAndDeadRows) {
  const auto line = [](int count) { return Generate(count, [](int s) { return RandomNormal(6, s); }); };
  ExpectExact({line(1), {}, line(99), line(100), line(101), {}, line(128)}, 100);
}

TEST_P(KeySelection, IsExactOnAVeryLongRow) {
  ExpectExact({Generate(300'000, [](int s) { return RandomNormal(7, s) + 1e-3F * RandomNormal(8, s); }),
               Generate(299'999, [](int s) { return std::max(0.0F, RandomNormal(9, s) - 2.6F); }), Floats(70, 1)},
              2048);
}

TEST_P(KeySelection, IsExactWhenTheBestScoresLieTogether) {
  for (const int top_k : {100, 2048}) {
    ExpectExact({Generate(131'075, [](int s) { return static_cast<float>(s); }),
                 Generate(1'048'576, [](int s) { return RandomNormal(10, s / 50); }),
                 Generate(18'433, [](int s) { return s == 18'432 ? 1.0F : 0.0F; })},
                top_k);
  }
}

class ExpertChoice : public DeviceTest {
 protected:
  // With a zero input every score is exactly one half, and the bias decides.
  static Ints Chosen(const Floats& bias, int k, int groups = 1, int groups_per_token = 1) {
    constexpr int kWidth = 64;
    const int experts = static_cast<int>(bias.size());
    Workload workload = kSmallWorkload;
    workload.experts = experts;
    workload.experts_per_token = k;
    device().ReserveWorkspace(workload);

    const auto matrix = [](const MatrixShape& shape) {
      return LoadedMatrix(device(), {shape, 1, TestMatrix::Source::kRandomize});
    };
    const LoadedMatrix gate = matrix({kBf16, experts, kWidth});
    const Array bias_array(device(), bias);
    const Array values(device(), std::vector<Bf16>(kWidth));
    const Array squares(device(), Floats(kWidth / kNormTile));
    const RowArrays rows(device(), {0}, {0});
    const Array<int32_t> chosen(device(), k, "the chosen experts");
    const Array<float> weights(device(), k, "their weights");
    device().Run(RouteOp{.rows = rows.view(),
                         .x = {values.data(), squares.data(), kWidth, 1e-5F},
                         .router = {.gate = gate.view(),
                                    .bias = bias_array.data(),
                                    .experts_per_token = k,
                                    .groups = groups,
                                    .groups_per_token = groups_per_token},
                         .moe = {k, chosen.data(), weights.data()}});
    return chosen.Read();
  }
};
WINNOW_TEST_ON_EACH_DEVICE(ExpertChoice);

TEST_P(ExpertChoice, ResolvesTheLastBitOfALargeBias) {
  // 37 * 83 = -1 modulo 256, so the ranks step through the experts by 83.
  const Floats bias = Generate(256, [](int e) { return Nudged(7, e * 37 % 256); });
  EXPECT_EQ(Chosen(bias, 8), (Ints{83, 166, 249, 76, 159, 242, 69, 152}));
}

TEST_P(ExpertChoice, GivesTiesToTheLowerIndex) {
  Floats bias(100, 7);
  EXPECT_EQ(Chosen(bias, 3), (Ints{0, 1, 2}));
  bias[99] = bias[33] = bias[64] = 7.01F;
  bias[0] = 6.99F;
  EXPECT_EQ(Chosen(bias, 5), (Ints{33, 64, 99, 1, 2}));
  EXPECT_EQ(Chosen({-3, -2, -3}, 3), (Ints{1, 0, 2}));
}

TEST_P(ExpertChoice, ScoresAGroupByItsTwoBest) {
  // The first group has the best expert, and the second the largest sum.
  const Floats bias{9, 0, 0, 0, /**/ 4, 4, 4, 4, /**/ 0, 5, 0, 6, /**/ 5, 0, 5, 0};
  EXPECT_EQ(Chosen(bias, 3, 4, 1), (Ints{11, 9, 8}));
  EXPECT_EQ(Chosen(bias, 4, 4, 2), (Ints{11, 9, 12, 14}));  // Two equal experts both count.
  EXPECT_EQ(Chosen(bias, 2, 4, 3), (Ints{0, 11}));
  EXPECT_EQ(Chosen(bias, 6, 4, 4), Chosen(bias, 6));
}

TEST_P(ExpertChoice, GivesTiesToTheLowerGroup) {
  Floats bias(256, 7);
  bias[255] = 7.5F;
  bias[224] = 7.25F;
  bias[100] = 7.75F;
  bias[40] = bias[41] = 7.375F;
  EXPECT_EQ(Chosen(bias, 3, 8, 1), (Ints{40, 41, 32}));
  EXPECT_EQ(Chosen(bias, 4, 8, 2), (Ints{100, 40, 41, 32}));
  EXPECT_EQ(Chosen(bias, 8, 8, 4), (Ints{100, 255, 40, 41, 224, 0, 1, 2}));
  EXPECT_EQ(Chosen(Floats(64, 7), 6, kMaxExpertGroups, 3), (Ints{0, 1, 2, 3, 4, 5}));
}

TEST_P(ExpertChoice, StaysInItsGroupsWhenAllIsNegative) {
  const Floats bias{-9, -2, /**/ -4, -3, /**/ -8, -8, /**/ -5, -4};
  EXPECT_EQ(Chosen(bias, 2, 4, 1), (Ints{3, 2}));
  EXPECT_EQ(Chosen(bias, 4, 4, 2), (Ints{3, 2, 7, 6}));
}

}  // namespace
}  // namespace winnow::test
