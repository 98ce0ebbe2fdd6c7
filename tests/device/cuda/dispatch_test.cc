#include "device/cuda/dispatch.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <tuple>

#include "base/error.h"
#include "device/cuda/config.h"
#include "device/cuda/workspace.h"

namespace winnow::cuda {
namespace {

constexpr Gpu kHopper = {90, 132, size_t{227} * 1024};
constexpr Gpu kNewest = {121, 132, size_t{227} * 1024};

TEST(Routing, AnOlderCapabilityBringsItsLimits) {
  EXPECT_TRUE(RouteAs(kHopper, std::nullopt).HasDependentLaunch());
  EXPECT_FALSE(RouteAs(kHopper, 89).HasDependentLaunch());
  EXPECT_EQ(RouteAs(kHopper, 80).shared_bytes, 163U * 1024);
  EXPECT_EQ(RouteAs(kHopper, 86).shared_bytes, 99U * 1024);
  EXPECT_EQ(RouteAs({86, 84, kPortableSharedBytes}, 80).shared_bytes, kPortableSharedBytes);
  EXPECT_THROW(RouteAs(kHopper, 75), Error);
  EXPECT_THROW(RouteAs(kHopper, 100), Error);
}

TEST(Routing, OnlyHopperItselfHasWarpgroups) {
  EXPECT_TRUE(RouteAs(kHopper, 90).warpgroups);
  EXPECT_FALSE(RouteAs(kHopper, 89).warpgroups);
  EXPECT_FALSE(kNewest.warpgroups);
  EXPECT_FALSE(RouteAs(kNewest, 90).warpgroups);
  Gpu from_ptx = kHopper;
  from_ptx.warpgroups = false;
  EXPECT_FALSE(RouteAs(from_ptx, 90).warpgroups);
}

TEST(Routing, GroupedAttentionFitsTheSmallestGpuAndItsWorkspace) {
  for (const CacheFormat format : {CacheFormat::kBf16, CacheFormat::kFp8}) {
    for (const int group : {1, 3, 4, 7, 16, 64, 71}) {
      for (const int rows : {1, 4, 64, 128, 129, 8192}) {
        const KvCache cache{.format = format, .heads = 2, .head_dim = kMaxGroupedHeadDim};
        const GroupedKernel kernel = ChooseGroupedAttention(RouteAs(kNewest, 86), rows, 2 * group, cache);
        EXPECT_LE(kernel.shared_bytes, kPortableDynamicBytes);
        EXPECT_LE(kernel.band_rows * group, kernel.group_parts * kBlockQueries);
        EXPECT_EQ(kernel.split, rows <= MaxGroupedSplitRows(2 * group));
      }
    }
  }
  // One sequence of MiMo-7B's, with three drafts, gets a block for every split.
  EXPECT_EQ(ChooseGroupedAttention(kHopper, 4, 32, {.heads = 8, .head_dim = 128}).blocks, kPageSplits);
}

TEST(Routing, AttentionFitsEveryGpuAndItsWorkspace) {
  for (const int capability : {80, 86, 87, 89, 90, 100, 103, 120, 121}) {
    const Gpu gpu = RouteAs(kNewest, capability);
    for (const int heads : {1, 4, 8, 12, 64, 128}) {
      for (const int rows : {1, 6, 16, 17, 64, 65, 8192}) {
        for (const int top_k : {100, 128, 2048}) {
          const AttentionKernel kernel = ChooseAttention(gpu, rows, heads, top_k);
          EXPECT_LE(kernel.shared_bytes + kStaticSharedBytes, gpu.shared_bytes);
          if (!kernel.split) continue;
          EXPECT_LE(rows, MaxSplitRows(heads));
        }
      }
    }
  }
}

TEST(Routing, OnlyLargePassesOnHopperTakeBandsAndTiles) {
  EXPECT_EQ(ChooseBandRows(kHopper, kMaxExactRows, 64, 2048), 0);
  EXPECT_EQ(ChooseBandRows(kHopper, kMaxExactRows + 1, 64, 2048), 1);
  EXPECT_EQ(ChooseBandRows(kHopper, 8192, 64, 2052), 0);
  EXPECT_EQ(ChooseBandRows(kHopper, 8192, 64, 33), 0);
  EXPECT_FALSE(ScoresInTiles(kHopper, kMaxExactRows, 32));
  EXPECT_FALSE(ScoresInTiles(kHopper, 8192, 4));
  EXPECT_TRUE(ScoresInTiles(kHopper, kMaxExactRows + 1, 32));
  for (const Gpu& other : {RouteAs(kHopper, 80), kNewest}) {
    EXPECT_EQ(ChooseBandRows(other, 8192, 64, 2048), 0);
    EXPECT_FALSE(ScoresInTiles(other, 8192, 32));
  }
}

TEST(Routing, BandsAreAsWideInEveryLargePass) {
  EXPECT_EQ(ChooseBandRows(kHopper, 8192, 128, 2048), 1);
  EXPECT_EQ(ChooseBandRows(kHopper, 8192, 12, 2048), 4);
  EXPECT_EQ(ChooseBandRows(kHopper, 8192, 8, 2048), 8);
  EXPECT_EQ(ChooseBandRows(kHopper, 8192, 1, 2048), kMaxBandRows);
  EXPECT_EQ(ChooseBandRows(kHopper, kMaxExactRows + 1, 8, 2048), 8);
}

TEST(Routing, OneRowsAttentionIsSpreadOverTheGpu) {
  const AttentionKernel kernel = ChooseAttention(kHopper, 1, 64, 2048);
  EXPECT_TRUE(kernel.split);
  EXPECT_LT(kernel.head_tiles, ChooseAttention(kHopper, 4096, 64, 2048).head_tiles);
}

TEST(Routing, RowsOfFewHeadsShareAMultiprocessorOnceAllAreTaken) {
  EXPECT_EQ(ChooseAttention(kHopper, 132, 8, 2048).stages, kMaxKeyStages);
  EXPECT_LT(ChooseAttention(kHopper, 133, 8, 2048).shared_bytes, kHopper.shared_bytes / 2);
  EXPECT_EQ(ChooseAttention(RouteAs(kHopper, 80), 256, 8, 2048).stages, kMaxKeyStages) << "two would not fit";
}

TEST(Routing, ResidentAttentionServesEveryExactPassOrNone) {
  for (int rows = 1; rows <= kMaxExactRows; ++rows) {
    for (const int heads : {32, 41, 64, 128}) EXPECT_TRUE(ChooseResidentAttention(kHopper, rows, heads, 2048));
    EXPECT_FALSE(ChooseResidentAttention(kHopper, rows, 16, 2048));
    EXPECT_FALSE(ChooseResidentAttention(kHopper, rows, 64, 2049));
    EXPECT_FALSE(ChooseResidentAttention(RouteAs(kHopper, 89), rows, 64, 2048));
    EXPECT_FALSE(ChooseResidentAttention(kNewest, rows, 64, 2048));
  }
  EXPECT_FALSE(ChooseResidentAttention(kHopper, kMaxExactRows + 1, 64, 2048));
}

TEST(Routing, ResidentBlocksTakeMoreAsRowsFillTheGpu) {
  const auto work = [](int rows, int heads) {
    const ResidentKernel kernel = ChooseResidentAttention(kHopper, rows, heads, 2048).value_or(ResidentKernel{});
    return std::pair(kernel.block_heads, kernel.whole_runs);
  };
  EXPECT_EQ(work(1, 64), std::pair(16, false));
  EXPECT_EQ(work(4, 64), std::pair(32, false));
  EXPECT_EQ(work(6, 64), std::pair(64, false));
  EXPECT_EQ(work(32, 64), std::pair(64, true));
  EXPECT_EQ(work(kMaxExactRows, 32), std::pair(32, true));
}

TEST(Routing, AMultiprocessorHoldsJustItsShareOfAnEarlyKernel) {
  const auto resident = [](int blocks) {
    constexpr size_t kReserved = 1024;  // By the driver, for each block.
    return (kHopper.shared_bytes + kReserved) / (SpreadSharedBytes(kHopper, blocks, 37'000) + kReserved);
  };
  EXPECT_EQ(resident(164), 2U);
  EXPECT_EQ(resident(384), 3U);
  EXPECT_EQ(resident(512), 4U);
  EXPECT_EQ(SpreadSharedBytes(kHopper, 2304, 37'000), 37'000U);
  EXPECT_EQ(SpreadSharedBytes(RouteAs(kHopper, 80), 164, 37'000), 37'000U);
}

TEST(Routing, WarpgroupsTakeOnlyPassesThatMayRoundDifferently) {
  EXPECT_FALSE(SuitsWarpgroups(kHopper, kMaxExactRows));
  EXPECT_TRUE(SuitsWarpgroups(kHopper, kMaxExactRows + 1));
  Gpu from_ptx = kHopper;
  from_ptx.warpgroups = false;
  for (const Gpu& gpu : {from_ptx, RouteAs(kHopper, 80), kNewest}) EXPECT_FALSE(SuitsWarpgroups(gpu, 8192));
}

TEST(Routing, JobsFillTheLastRoundAndFitSharedMemory) {
  EXPECT_EQ(ChooseJobRows(kHopper, 8192, 132), kWholeJobRows);
  EXPECT_EQ(ChooseJobRows(kHopper, 8192, 2), 128) << "the router";
  EXPECT_EQ(ChooseJobRows(kHopper, 8192, 21), 224) << "q_a and kv_a, for which 256 would take 5.1 rounds";
  EXPECT_EQ(ChooseJobRows(kHopper, 512, 48), kWholeJobRows) << "o_proj, which smaller jobs would decode more often";
  EXPECT_EQ(ChooseRunJobs(kHopper, 4, 24'000, 48), 6);
  EXPECT_EQ(ChooseRunJobs(kHopper, 4, 24'000, 7), 1);
  EXPECT_EQ(ChooseRunJobs(kHopper, 96, 24'000, 48), 1);
  EXPECT_EQ(ChooseRunJobs(kHopper, 4, 1000, 48), 1);
  for (int rows = kJobRowStep; rows <= kMaxJobRows; rows += kJobRowStep) {
    for (const WeightFormat format : {WeightFormat::kInt4, WeightFormat::kFp8, WeightFormat::kBf16}) {
      const JobRing ring = ChooseJobRing(kHopper, rows, UnitBytes(format));
      EXPECT_LE(ring.shared_bytes, kHopper.shared_bytes);
      EXPECT_GE(ring.stages, 3);
      EXPECT_EQ(ring.stage_bytes % 1024, 0) << "swizzling needs that";
    }
  }
}

TEST(Routing, FewBlocksSumTheirSplitsApartIfThereIsRoom) {
  constexpr ProductSize kOutput = {384, 256, 1024, 8, 1, Decoder::kInt8};
  constexpr ProductSize kRouter = {16, 16, 2048, 8, 6, Decoder::kBf16};
  constexpr ProductSize kHead = {9680, 96, 2048, 8, 1, Decoder::kBf16};
  const auto choose = [](const Gpu& gpu, int rows, ProductSize size, size_t room = std::numeric_limits<size_t>::max()) {
    const ProductKernel kernel = ChooseProduct(gpu, rows, {&size, 1}, room);
    return std::tuple(kernel.kind, kernel.rows, kernel.apart);
  };
  using enum ProductKind;
  EXPECT_EQ(choose(kHopper, 8, kOutput), std::tuple(kNarrow, 8, false));
  EXPECT_EQ(choose(kHopper, 64, kRouter), std::tuple(kNarrow, 8, false));
  EXPECT_EQ(choose(kHopper, 9, kOutput), std::tuple(kShortJobs, 16, true));
  EXPECT_EQ(choose(kHopper, 65, kOutput), std::tuple(kShortJobs, 48, true));
  EXPECT_EQ(choose(kHopper, 65, kOutput, PartialSumFloats(kOutput, 65) - 1), std::tuple(kShortJobs, 48, false));
  EXPECT_EQ(choose(kHopper, 64, kHead), std::tuple(kShortJobs, 64, false));
  EXPECT_EQ(std::get<0>(choose(kHopper, kMaxExactRows + 1, kOutput)), kLongJobs);
  EXPECT_EQ(choose(RouteAs(kHopper, 80), 32, kOutput), std::tuple(kWide, 32, true));
  EXPECT_EQ(choose(RouteAs(kHopper, 80), 8192, kOutput), std::tuple(kWide, 64, false));
}

TEST(Routing, ShortJobsOfAnyTwoFormatsFitSharedMemory) {
  constexpr ProductSize kSizes[] = {{.unit_bytes = 512, .splits = 8, .decoder = Decoder::kInt4},
                                    {.unit_bytes = 512, .decoder = Decoder::kTabled},
                                    {.unit_bytes = 1024, .decoder = Decoder::kFp8},
                                    {.unit_bytes = 2048, .splits = 8, .decoder = Decoder::kBf16}};
  for (int rows = kJobRowStep; rows <= kShortJobRows; rows += kJobRowStep) {
    for (int i = 0; i < 16; ++i) {
      const ProductSize pair[] = {kSizes[i / 4], kSizes[i % 4]};
      const JobRing ring = ChooseShortJobRing(kHopper, {ProductKind::kShortJobs, rows}, pair);
      EXPECT_LE(ring.shared_bytes, kHopper.shared_bytes);
      EXPECT_GE(ring.stages, 2);
      EXPECT_EQ(ring.stage_bytes % 1024, 0) << "swizzling needs that";
    }
  }
}

TEST(Routing, ExpertsGroupsGrowWithTheirRowsAndFitTheWorkspace) {
  const auto size = [](const Gpu& gpu, int rows, int per_token = 8, int experts = 256) {
    return ChooseExpertProduct(gpu, rows, rows * per_token, {.count = experts}, /*lean_codes=*/true).rows;
  };
  const Gpu ampere = RouteAs(kHopper, 80);
  EXPECT_EQ(size(kHopper, 16), kMmaRows);
  const MatrixShape int4 = {{WeightFormat::kInt4}, 6144, 2048, 256};
  EXPECT_TRUE(ChooseExpertProduct(kHopper, kMmaRows, 64, int4, /*lean_codes=*/true).IsNarrow()) << "chains need that";
  EXPECT_EQ(ChooseExpertProduct(kHopper, 16, 128, int4, /*lean_codes=*/true).kind, ProductKind::kShortJobs);
  EXPECT_EQ(size(kHopper, 64), kShortJobRows / 2);
  EXPECT_EQ(size(kHopper, 2048), kShortJobRows);
  EXPECT_EQ(size(kHopper, 8192), kMaxJobRows);
  EXPECT_EQ(size(kHopper, kMaxExactRows, 8, 8), kShortJobRows) << "long jobs would round the weights";
  EXPECT_EQ(size(ampere, 64), kMmaRows);
  EXPECT_EQ(size(ampere, 512), kWideRows / 2);
  EXPECT_EQ(ChooseExpertProduct(ampere, 512, 4096, {.count = 256}, /*lean_codes=*/false).rows, kWideRows);
  EXPECT_EQ(size(ampere, 8192), kWideRows);
  for (const int experts : {2, 37, 256, kMaxExperts}) {
    for (int rows = 1; rows <= 8192; ++rows) {
      const int group = std::max(size(kHopper, rows, 2, experts), size(ampere, rows, 2, experts));
      ASSERT_LE(MaxExpertGroups(2 * rows, experts, group) * group,
                MaxExpertGroups(2 * rows, experts, kMmaRows) * kWideRows)
          << rows << " rows, " << experts << " experts";
    }
  }
}

TEST(Routing, RefusesASelectionThatNoKernelHolds) {
  EXPECT_THROW(ChooseAttention(RouteAs(kHopper, 86), 4096, 64, 16384), Error);
}

TEST(Routing, SplitsAndSlicesDivideTheirWork) {
  for (int cols = kUnitCols; cols <= 20000; cols += kUnitCols) {
    EXPECT_EQ(cols / kUnitCols % ChooseRouterSlices(cols), 0) << cols;
    EXPECT_LE(ChooseRouterSlices(cols), kMaxRouterSlices) << cols;
    for (const int rows : {8, 576, 6144, 154880}) {
      const int splits = ChooseSplits({.rows = rows, .cols = cols}, 1);
      EXPECT_EQ(kNarrowWarps % splits, 0) << rows << " x " << cols;
      EXPECT_LE(splits, cols / kUnitCols) << rows << " x " << cols;
    }
  }
}

}  // namespace
}  // namespace winnow::cuda
