// Every operation of a layer: against a reference, between devices, and between batches.

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>

#include "device/comparison.h"

namespace winnow::test {
namespace {

constexpr const char* kOpNames[] = {"Gather",        "Join",           "Project",       "ProjectFresh", "Prepare",
                                    "PrepareShared", "PrepareQueries", "PrepareCaches", "Score",        "Select",
                                    "Attend",        "Dense",          "Sparse",        "Logits"};

constexpr LayerOp kGemmOps[] = {LayerOp::kProject, LayerOp::kPrepare, LayerOp::kAttend,
                                LayerOp::kDense,   LayerOp::kSparse,  LayerOp::kLogits};

constexpr LayerCase kPlain{.name = "plain FP8"};

constexpr LayerCase kOneHead{.name = "one head, BF16, half-split, no shared expert",
                             .format = kBf16,
                             .hidden = 64,
                             .heads = 1,
                             .q_rank = 192,
                             .nope_dim = 128,
                             .value_dim = 128,
                             .index_heads = 5,
                             .top_k = 7,
                             .context = 129,
                             .dense_width = 64,
                             .experts = 5,
                             .experts_per_token = 3,
                             .expert_width = 192,
                             .shared_width = 0,
                             .normalize = false,
                             .vocabulary = 37,
                             .interleaved = false,
                             .index_interleaved = false};

constexpr LayerCase kMixed{.name = "12 heads, FP8 with a wider BF16 shared expert",
                           .hidden = 448,
                           .heads = 12,
                           .q_rank = 320,
                           .nope_dim = 128,
                           .value_dim = 192,
                           .index_heads = 64,
                           .top_k = 128,
                           .context = 1100,
                           .dense_width = 704,
                           .experts = 37,
                           .experts_per_token = 8,
                           .expert_width = 192,
                           .shared_width = 320,
                           .shared_format = kBf16,
                           .vocabulary = 2051,
                           .index_interleaved = false};

constexpr LayerCase kFortyHeads{.name = "40 heads, dummy BF16 with a narrower FP8 shared expert",
                                .format = kBf16,
                                .randomize = true,
                                .hidden = 320,
                                .heads = 40,
                                .nope_dim = 64,
                                .index_heads = 17,
                                .top_k = 70,
                                .experts = 16,
                                .experts_per_token = 1,
                                .expert_width = 128,
                                .shared_format = kFp8};

constexpr LayerCase kLimits{.name = "128 heads and 512 experts, dummy FP8",
                            .randomize = true,
                            .hidden = 128,
                            .heads = 128,
                            .nope_dim = 128,
                            .top_k = 33,
                            .experts = kMaxExperts,
                            .experts_per_token = kMaxExpertsPerToken};

// Every decoder and cache format, in each kernel that multiplies, and beside another in the same launch. The hidden
// size is split among warps within a group of 128.
constexpr LayerCase kQuantized[] = {
    {.name = "int4 and int8", .format = kInt4, .cache = CacheFormat::kFp8, .hidden = 576, .shared_format = kInt8},
    {.name = "int8 and asymmetric int4", .format = kInt8ByRow, .shared_format = kInt4By32, .head_format = kAwq},
    {.name = "NVFP4 and F16", .format = kNvfp4, .cache = CacheFormat::kFp8, .top_k = 200, .shared_format = kF16},
    {.name = "int4 in order of activation", .format = kActOrder, .heads = 2, .index_heads = 3, .shared_format = kNvfp4},
    {.name = "MXFP4", .format = kMxfp4, .heads = 2, .index_heads = 3, .shared_format = kMxfp4},
};

// Hopper has its own attention for so many heads. These selections end inside a split, in runs of unequal length.
constexpr LayerCase kManyHeads[] = {
    {.name = "32 heads, 700 keys", .heads = 32, .top_k = 700, .context = 1100},
    {.name = "41 heads, 530 keys", .cache = CacheFormat::kFp8, .heads = 41, .top_k = 530, .context = 1100},
};

// 257 rows give each of these experts about 32, for Hopper's short jobs. With an even number of units, those scale two
// at a time.
constexpr LayerCase kSmallMCases[] = {
    {.name = "16 experts in int4", .format = kInt4, .hidden = 576, .experts = 16, .shared_format = kInt8},
    {.name = "16 in int4, 4 units long", .format = kInt4, .hidden = 256, .experts = 16, .expert_width = 256},
    {.name = "16 in asymmetric int4", .format = kInt4By32, .experts = 16, .shared_format = kAwq},
    {.name = "16 in NVFP4", .format = kNvfp4, .experts = 16, .shared_format = kBf16},
};

// Neither the groups nor their size suit a warp, and every score + bias is negative.
constexpr LayerCase kOddGroups{.name = "2 of 7 groups of 5 experts, negative biases",
                               .experts = 35,
                               .experts_per_token = 6,
                               .groups = 7,
                               .groups_per_token = 2,
                               .router_bias = -3};

constexpr LayerCase kMostGroups{.name = "3 of 32 groups of 16 experts, dummy FP8",
                                .randomize = true,
                                .hidden = 128,
                                .experts = kMaxExperts,
                                .experts_per_token = kMaxExpertsPerToken,
                                .groups = kMaxExpertGroups,
                                .groups_per_token = 3};

// Only FP8 has all the experts, which are slow to make, and in BF16 take 19 GB on each device.
constexpr LayerCase Glm(const Encoding& format) {
  return {.name = format == kFp8 ? "GLM-5.2 FP8" : "GLM-5.2 BF16",
          .format = format,
          .randomize = true,
          .hidden = 6144,
          .heads = 64,
          .q_rank = 2048,
          .nope_dim = 192,
          .value_dim = 256,
          .index_heads = 32,
          .top_k = 2048,
          .context = 8300,
          .dense_width = 12288,
          .experts = format == kFp8 ? 256 : 32,
          .experts_per_token = 8,
          .expert_width = 2048,
          .shared_width = 2048,
          .vocabulary = 154880};
}

// The weights of the Int4-Int8Mix recipe and of NVFP4, each with one of the FP8 caches.
constexpr LayerCase QuantizedGlm(const char* name, const Encoding& format, const Encoding& shared, CacheFormat cache) {
  LayerCase layer = Glm(format);
  layer.name = name;
  layer.shared_format = layer.head_format = shared;
  layer.cache = cache;
  layer.vocabulary = 20'000;
  return layer;
}

constexpr LayerCase kGlmInt4 = QuantizedGlm("GLM-5.2 int4", kInt4, kInt8, CacheFormat::kFp8);
constexpr LayerCase kGlmNvfp4 = QuantizedGlm("GLM-5.2 NVFP4", kNvfp4, kBf16, CacheFormat::kFp8);

// Its experts are so narrow that a warp takes several tiles in turn.
constexpr LayerCase GlmRank(const char* name, const Encoding& format) {
  LayerCase layer = QuantizedGlm(name, format, kFp8, CacheFormat::kFp8);
  layer.heads = 8;
  layer.experts = 256;
  layer.expert_width = layer.shared_width = 256;
  layer.dense_width = 1536;
  return layer;
}

constexpr LayerCase kGlmRank = GlmRank("a rank of GLM-5.2", kFp8);
constexpr LayerCase kInt4Rank = GlmRank("a rank of GLM-5.2 int4", kInt4);

constexpr LayerCase kDeepSeek{.name = "DeepSeek-V3.2",
                              .randomize = true,
                              .hidden = 7168,
                              .heads = 128,
                              .q_rank = 1536,
                              .nope_dim = 128,
                              .value_dim = 128,
                              .index_heads = 64,
                              .top_k = 2048,
                              .context = 8300,
                              .dense_width = 18432,
                              .experts = 256,
                              .experts_per_token = 8,
                              .groups = 8,
                              .groups_per_token = 4,
                              .expert_width = 2048,
                              .shared_width = 2048,
                              .head_format = kBf16,
                              .vocabulary = 129280,
                              .index_interleaved = false};

Ints Ids(int count, int first = 0) {
  Ints ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

class LayerTest : public testing::TestWithParam<std::tuple<DeviceKind, int>> {
 protected:
  void SetUp() override {
    if (kind() == DeviceKind::kCuda) SkipWithoutGpu();
  }

  static DeviceKind kind() { return std::get<0>(GetParam()); }
  static LayerOp op() { return static_cast<LayerOp>(std::get<1>(GetParam())); }

  // Groups matter to one operation only, and formats to those that multiply.
  static std::vector<LayerCase> WithVariants(std::vector<LayerCase> layers) {
    if (std::ranges::count(kGemmOps, op()) > 0)
      layers.insert(layers.end(), std::begin(kQuantized), std::end(kQuantized));
    if (op() == LayerOp::kAttend && kind() == DeviceKind::kCuda) {
      layers.insert(layers.end(), std::begin(kManyHeads), std::end(kManyHeads));
    }
    if (op() == LayerOp::kSparse) layers.insert(layers.end(), {kOddGroups, kMostGroups});
    return layers;
  }

  // A broken kernel fails nearly everywhere, and the first few reports say it all.
  static bool FailedEnough() {
    return testing::UnitTest::GetInstance()->current_test_info()->result()->total_part_count() >= 4;
  }

  static void Report(const std::string& differences) {
    if (!differences.empty()) ADD_FAILURE() << differences;
  }

  template <typename Compare>
  static void ExpectAgreement(Device& device, Device& oracle, const LayerCase& layer, const Ints& sizes,
                              const Compare& compare) {
    if (FailedEnough()) return;
    const Outputs all = LayerRunner(oracle, layer, sizes.back()).Run(op(), Ids(sizes.back()));
    LayerRunner runner(device, layer, sizes.back());
    for (const int rows : sizes) {
      if (FailedEnough()) return;
      SCOPED_TRACE(fmt::format("{}, {} rows", layer.name, rows));
      Report(compare(runner.Run(op(), Ids(rows)), Outputs(all.begin(), all.begin() + rows)));
    }
  }

  // The rows of smaller batches, taken from other places in a large one, must keep their bits.
  static void ExpectIndependentRows(const LayerCase& layer, int most) {
    LayerRunner runner(SharedDevice(kind()), layer, most);
    const Outputs all = runner.Run(op(), Ids(most));
    for (const int rows : {1, 3, 9, 20, 33, 70}) {
      if (FailedEnough() || rows >= most) return;
      const int first = std::max(0, 10 - rows / 2);  // Row 10 is in each.
      SCOPED_TRACE(fmt::format("{}, {} rows against {}", layer.name, rows, most));
      Report(DifferencesInBits(runner.Run(op(), Ids(rows, first)), {all.begin() + first, all.begin() + first + rows}));
    }
  }
};

using Layer = LayerTest;
using LayerOnCpu = LayerTest;
using LayerOnGpu = LayerTest;
using LayerRealShapes = LayerTest;

class LargePass : public LayerTest {
 protected:
  // Each product on the way to an output may round its weights to BF16, and one that makes a Hidden also its sums.
  static Outputs Run(LayerRunner& runner, int rows) {
    using enum LayerOp;
    const std::map<LayerOp, int> roundings = {{kProject, 2}, {kProjectFresh, 1}, {kPrepare, 4}, {kPrepareCaches, 1},
                                              {kAttend, 1},  {kDense, 3},        {kSparse, 2},  {kLogits, 1}};
    Outputs outputs = runner.Run(op(), Ids(rows));
    for (RowOutputs& row : outputs) {
      for (auto& [name, output] : row) output.roundings_before += roundings.at(op());
    }
    return outputs;
  }
};

using LargePassRealShapes = LargePass;

TEST_P(Layer, MatchesTheReference) {
  for (const LayerCase& layer : WithVariants({kPlain, kOneHead, kMixed, kFortyHeads, kLimits})) {
    if (FailedEnough()) return;
    SCOPED_TRACE(layer.name);
    const Ints ids = Ids(13);
    const Outputs actual = LayerRunner(SharedDevice(kind()), layer, 13).Run(op(), ids);
    const Outputs expected = Reference(layer, op(), ids);
    Report(DifferencesBeyondRounding(actual, expected));
    // Rounding at other points than the contract's would change a third of the values. Only a GPU's attention may.
    if (kind() == DeviceKind::kCpu || op() != LayerOp::kAttend) {
      EXPECT_GT(LeastEqualShare(actual, expected), 0.8);
    }
  }
}

TEST_P(Layer, RowsAreIndependent) {
  for (const LayerCase& layer : WithVariants({kPlain, kOneHead, kMixed})) ExpectIndependentRows(layer, kMaxExactRows);
}

using UnfusedMoe = DeviceTest;
WINNOW_TEST_ON_EACH_DEVICE(UnfusedMoe);

TEST_P(UnfusedMoe, GivesTheBitsOfTheFusedOne) {
  for (const LayerCase& layer : {kPlain, kOneHead, kMixed}) {
    LayerRunner runner(device(), layer, 70);
    for (const int rows : {1, 7, 70}) {
      EXPECT_EQ(DifferencesInBits(runner.RunUnfusedMoe(Ids(rows)), runner.Run(LayerOp::kSparse, Ids(rows))), "")
          << layer.name << ", " << rows << " rows";
    }
  }
}

TEST_P(LayerOnCpu, ThreadsChangeNoBit) {
  const auto one = OpenDevice({.kind = DeviceKind::kCpu, .threads = 1});
  const auto five = OpenDevice({.kind = DeviceKind::kCpu, .threads = 5});
  for (const LayerCase& layer : {kMixed, kFortyHeads}) ExpectAgreement(*five, *one, layer, {1, 17}, DifferencesInBits);
}

TEST_P(LayerOnGpu, MatchesTheCpu) {
  for (const LayerCase& layer : WithVariants({kPlain, kOneHead, kMixed, kFortyHeads, kLimits})) {
    ExpectAgreement(SharedDevice(kind()), SharedDevice(DeviceKind::kCpu), layer, {1, 7, 9, 17, 33, 65, 130},
                    DifferencesBeyondRounding);
  }
}

TEST_P(LayerRealShapes, MatchesTheCpu) {
  for (const LayerCase& layer : {kGlmRank, kInt4Rank, Glm(kFp8), Glm(kBf16), kGlmInt4, kGlmNvfp4, kDeepSeek}) {
    ExpectAgreement(SharedDevice(kind()), SharedDevice(DeviceKind::kCpu), layer, {1, 6, 70}, DifferencesBeyondRounding);
  }
}

TEST_P(LayerRealShapes, RowsAreIndependent) {
  for (const LayerCase& layer : {kGlmRank, kInt4Rank, Glm(kFp8), kGlmInt4, kGlmNvfp4, kDeepSeek})
    ExpectIndependentRows(layer, kMaxExactRows);
}

// The most rows give a block several jobs, and an expert several groups.
TEST_P(LargePass, MatchesTheReference) {
  std::vector<LayerCase> layers = WithVariants({kPlain, kOneHead, kMixed, kFortyHeads, kLimits});
  if (op() == LayerOp::kSparse) layers.insert(layers.end(), std::begin(kSmallMCases), std::end(kSmallMCases));
  for (const LayerCase& layer : layers) {
    if (FailedEnough()) return;
    if (layer.heads > kMixed.heads && op() != LayerOp::kSparse) continue;  // The reference would take long.
    const int most = op() == LayerOp::kSparse ? 600 : 300;
    const Outputs all = Reference(layer, op(), Ids(most));
    LayerRunner runner(SharedDevice(kind()), layer, most);
    for (const int rows : {kMaxExactRows + 1, most}) {
      SCOPED_TRACE(fmt::format("{}, {} rows", layer.name, rows));
      const Outputs actual = Run(runner, rows);
      Report(DifferencesBeyondRounding(actual, {all.begin(), all.begin() + rows}));
      Report(DifferencesInBits(Run(runner, rows), actual));
    }
  }
}

// A rank's experts are so narrow that their rows stay in shared memory. With 32 of them, groups are of every large
// size.
TEST_P(LargePassRealShapes, MatchesSmallPasses) {
  constexpr int kPasses = 5;
  LayerCase busy_rank = kGlmRank;
  busy_rank.name = "the same with 32 experts";
  busy_rank.experts = 32;
  for (const LayerCase& layer : {kGlmInt4, kDeepSeek, kGlmRank, busy_rank}) {
    SCOPED_TRACE(layer.name);
    LayerRunner runner(SharedDevice(kind()), layer, kPasses * kMaxExactRows);
    Outputs expected;
    for (int pass = 0; pass < kPasses; ++pass) {
      std::ranges::move(runner.Run(op(), Ids(kMaxExactRows, pass * kMaxExactRows)), std::back_inserter(expected));
    }
    Report(DifferencesBeyondRounding(Run(runner, kPasses * kMaxExactRows), expected));
  }
}

template <typename... Ops>
auto OnGpu(Ops... ops) {
  return testing::Combine(testing::Values(DeviceKind::kCuda), testing::Values(static_cast<int>(ops)...));
}

template <typename... Kinds>
auto EveryOp(Kinds... kinds) {
  return testing::Combine(testing::Values(kinds...), testing::Range(0, static_cast<int>(std::size(kOpNames))));
}

std::string Name(const testing::TestParamInfo<LayerTest::ParamType>& info) {
  return DeviceName({std::get<0>(info.param), info.index}) + kOpNames[std::get<1>(info.param)];
}

INSTANTIATE_TEST_SUITE_P(, Layer, EveryOp(DeviceKind::kCpu, DeviceKind::kCuda), Name);
INSTANTIATE_TEST_SUITE_P(, LayerOnCpu, EveryOp(DeviceKind::kCpu), Name);
INSTANTIATE_TEST_SUITE_P(, LayerOnGpu, EveryOp(DeviceKind::kCuda), Name);
INSTANTIATE_TEST_SUITE_P(, LayerRealShapes, EveryOp(DeviceKind::kCuda), Name);
INSTANTIATE_TEST_SUITE_P(, LargePass,
                         OnGpu(LayerOp::kProject, LayerOp::kProjectFresh, LayerOp::kPrepare, LayerOp::kPrepareCaches,
                               LayerOp::kAttend, LayerOp::kDense, LayerOp::kSparse, LayerOp::kLogits),
                         Name);
INSTANTIATE_TEST_SUITE_P(, LargePassRealShapes, OnGpu(LayerOp::kProject, LayerOp::kSparse), Name);

}  // namespace
}  // namespace winnow::test
