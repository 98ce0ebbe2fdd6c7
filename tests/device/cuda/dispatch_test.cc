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

TEST(Dispatch, AnOlderCapabilityBringsItsLimits) {
  EXPECT_TRUE(DispatchAs(kHopper, std::nullopt).HasDependentLaunch());
  EXPECT_FALSE(DispatchAs(kHopper, 89).HasDependentLaunch());
  EXPECT_EQ(DispatchAs(kHopper, 80).shared_bytes, 163U * 1024);
  EXPECT_EQ(DispatchAs(kHopper, 86).shared_bytes, 99U * 1024);
  EXPECT_EQ(DispatchAs({86, 84, kPortableSharedBytes}, 80).shared_bytes, kPortableSharedBytes);
  EXPECT_THROW(DispatchAs(kHopper, 75), Error);
  EXPECT_THROW(DispatchAs(kHopper, 100), Error);
}

TEST(Dispatch, OnlyHopperItselfHasWarpgroups) {
  EXPECT_TRUE(DispatchAs(kHopper, 90).warpgroups);
  EXPECT_FALSE(DispatchAs(kHopper, 89).warpgroups);
  EXPECT_FALSE(kNewest.warpgroups);
  EXPECT_FALSE(DispatchAs(kNewest, 90).warpgroups);
  Gpu from_ptx = kHopper;
  from_ptx.warpgroups = false;
  EXPECT_FALSE(DispatchAs(from_ptx, 90).warpgroups);
}

TEST(Dispatch, GqaFitsTheSmallestGpuAndItsWorkspace) {
  for (const CacheFormat format : {CacheFormat::kBf16, CacheFormat::kFp8}) {
    for (const int group : {1, 3, 4, 7, 16, 64, 71}) {
      for (const int rows : {1, 4, 64, 128, 129, 8192}) {
        const KvCache cache{.format = format, .heads = 2, .head_dim = kMaxGqaHeadDim};
        const GqaKernel kernel = ChooseGqa(DispatchAs(kNewest, 86), rows, 2 * group, cache);
        EXPECT_LE(kernel.shared_bytes, kPortableDynamicBytes);
        EXPECT_LE(kernel.query_tile_rows * group, kernel.group_parts * kBlockQueries);
        EXPECT_EQ(kernel.split, rows <= MaxGqaSplitRows(2 * group));
      }
    }
  }
  // One sequence of MiMo-7B's, with three drafts, gets a block for every split.
  EXPECT_EQ(ChooseGqa(kHopper, 4, 32, {.heads = 8, .head_dim = 128}).blocks, kPageSplits);
}

TEST(Dispatch, AttentionFitsEveryGpuAndItsWorkspace) {
  for (const int capability : {80, 86, 87, 89, 90, 100, 103, 120, 121}) {
    const Gpu gpu = DispatchAs(kNewest, capability);
    for (const int heads : {1, 4, 8, 12, 64, 128}) {
      for (const int rows : {1, 6, 16, 17, 64, 65, 8192}) {
        for (const int top_k : {100, 128, 2048}) {
          const MlaConfig kernel = ChooseMla(gpu, rows, heads, top_k);
          EXPECT_LE(kernel.shared_bytes + kStaticSharedBytes, gpu.shared_bytes);
          if (!kernel.split) continue;
          EXPECT_LE(rows, MaxSplitRows(heads));
        }
      }
    }
  }
}

TEST(Dispatch, OnlyLargePassesTakeThePrefillKernels) {
  EXPECT_EQ(ChooseQueryTileRows(kHopper, kMaxExactRows, 64, 2048), 0);
  EXPECT_EQ(ChooseQueryTileRows(kHopper, kMaxExactRows + 1, 64, 2048), 1);
  EXPECT_EQ(ChooseQueryTileRows(kHopper, 8192, 64, 2052), 1);
  EXPECT_EQ(ChooseQueryTileRows(kHopper, 8192, 64, 2564), 0);
  EXPECT_EQ(ChooseQueryTileRows(kHopper, 8192, 64, 33), 0);
  EXPECT_FALSE(ScoresInTiles(kHopper, kMaxExactRows, 32));
  EXPECT_FALSE(ScoresInTiles(kHopper, 8192, 4));
  EXPECT_TRUE(ScoresInTiles(kHopper, kMaxExactRows + 1, 32));
  for (const Gpu& other : {DispatchAs(kHopper, 80), kNewest}) {
    EXPECT_EQ(ChooseQueryTileRows(other, kMaxExactRows, 64, 2048), 0);
    EXPECT_EQ(ChooseQueryTileRows(other, 8192, 32, 2048), 2);
    EXPECT_EQ(ChooseQueryTileRows(other, 8192, 16, 2048), 0);
    EXPECT_FALSE(ScoresInTiles(other, 8192, 32));
  }
}

TEST(Dispatch, QueryTilesAreAsWideInEveryLargePass) {
  EXPECT_EQ(ChooseQueryTileRows(kHopper, 8192, 128, 2048), 1);
  EXPECT_EQ(ChooseQueryTileRows(kHopper, 8192, 12, 2048), 4);
  EXPECT_EQ(ChooseQueryTileRows(kHopper, 8192, 8, 2048), 8);
  EXPECT_EQ(ChooseQueryTileRows(kHopper, 8192, 1, 2048), kMaxQueryTileRows);
  EXPECT_EQ(ChooseQueryTileRows(kHopper, kMaxExactRows + 1, 8, 2048), 8);
}

TEST(Dispatch, OneRowsAttentionIsSpreadOverTheGpu) {
  const MlaConfig kernel = ChooseMla(kHopper, 1, 64, 2048);
  EXPECT_TRUE(kernel.split);
  EXPECT_LT(kernel.head_tiles, ChooseMla(kHopper, 4096, 64, 2048).head_tiles);
}

TEST(Dispatch, RowsOfFewHeadsShareAMultiprocessorOnceAllAreTaken) {
  EXPECT_EQ(ChooseMla(kHopper, 132, 8, 2048).stages, kMaxKeyStages);
  EXPECT_LT(ChooseMla(kHopper, 133, 8, 2048).shared_bytes, kHopper.shared_bytes / 2);
  EXPECT_EQ(ChooseMla(DispatchAs(kHopper, 80), 256, 8, 2048).stages, kMaxKeyStages) << "two would not fit";
}

TEST(Dispatch, MlaDecodeServesEveryExactPassOrNone) {
  for (int rows = 1; rows <= kMaxExactRows; ++rows) {
    for (const int heads : {32, 41, 64, 128}) EXPECT_TRUE(ChooseMlaDecode(kHopper, rows, heads, 2048));
    EXPECT_FALSE(ChooseMlaDecode(kHopper, rows, 16, 2048));
    EXPECT_FALSE(ChooseMlaDecode(kHopper, rows, 64, 2049));
    EXPECT_FALSE(ChooseMlaDecode(DispatchAs(kHopper, 89), rows, 64, 2048));
    EXPECT_FALSE(ChooseMlaDecode(kNewest, rows, 64, 2048));
  }
  EXPECT_FALSE(ChooseMlaDecode(kHopper, kMaxExactRows + 1, 64, 2048));
}

TEST(Dispatch, MlaDecodeBlocksTakeMoreAsRowsFillTheGpu) {
  const auto work = [](int rows, int heads) {
    const MlaDecodeConfig kernel = ChooseMlaDecode(kHopper, rows, heads, 2048).value_or(MlaDecodeConfig{});
    return std::pair(kernel.block_heads, kernel.whole_runs);
  };
  EXPECT_EQ(work(1, 64), std::pair(16, false));
  EXPECT_EQ(work(4, 64), std::pair(32, false));
  EXPECT_EQ(work(6, 64), std::pair(64, false));
  EXPECT_EQ(work(32, 64), std::pair(64, true));
  EXPECT_EQ(work(kMaxExactRows, 32), std::pair(32, true));
}

TEST(Dispatch, AMultiprocessorHoldsJustItsShareOfAnEarlyKernel) {
  const auto resident = [](int blocks) {
    constexpr size_t kReserved = 1024;  // By the driver, for each block.
    return (kHopper.shared_bytes + kReserved) / (SpreadSharedBytes(kHopper, blocks, 37'000) + kReserved);
  };
  EXPECT_EQ(resident(164), 2U);
  EXPECT_EQ(resident(384), 3U);
  EXPECT_EQ(resident(512), 4U);
  EXPECT_EQ(SpreadSharedBytes(kHopper, 2304, 37'000), 37'000U);
  EXPECT_EQ(SpreadSharedBytes(DispatchAs(kHopper, 80), 164, 37'000), 37'000U);
}

TEST(Dispatch, WarpgroupsTakeOnlyPassesThatMayRoundDifferently) {
  EXPECT_FALSE(SuitsWarpgroups(kHopper, kMaxExactRows));
  EXPECT_TRUE(SuitsWarpgroups(kHopper, kMaxExactRows + 1));
  Gpu from_ptx = kHopper;
  from_ptx.warpgroups = false;
  for (const Gpu& gpu : {from_ptx, DispatchAs(kHopper, 80), kNewest}) EXPECT_FALSE(SuitsWarpgroups(gpu, 8192));
}

TEST(Dispatch, JobsFillTheLastRoundAndFitSharedMemory) {
  EXPECT_EQ(ChooseLargeMRows(kHopper, 8192, 132), kLargeMWholeRows);
  EXPECT_EQ(ChooseLargeMRows(kHopper, 8192, 2), 128) << "the router";
  EXPECT_EQ(ChooseLargeMRows(kHopper, 8192, 21), 224) << "q_a and kv_a, for which 256 would take 5.1 rounds";
  EXPECT_EQ(ChooseLargeMRows(kHopper, 512, 48), kLargeMWholeRows)
      << "o_proj, which smaller jobs would decode more often";
  EXPECT_EQ(ChooseRunJobs(kHopper, 4, 24'000, 48), 6);
  EXPECT_EQ(ChooseRunJobs(kHopper, 4, 24'000, 7), 1);
  EXPECT_EQ(ChooseRunJobs(kHopper, 96, 24'000, 48), 1);
  EXPECT_EQ(ChooseRunJobs(kHopper, 4, 1000, 48), 1);
  for (int rows = kJobRowStep; rows <= kLargeMRows; rows += kJobRowStep) {
    for (const WeightFormat format : {WeightFormat::kInt4, WeightFormat::kFp8, WeightFormat::kBf16}) {
      const JobRing ring = ChooseLargeMRing(kHopper, rows, UnitBytes(format));
      EXPECT_LE(ring.shared_bytes, kHopper.shared_bytes);
      EXPECT_GE(ring.stages, 3);
      EXPECT_EQ(ring.stage_bytes % 1024, 0) << "swizzling needs that";
    }
  }
}

TEST(Dispatch, FewBlocksUseSplitKIfThereIsRoom) {
  constexpr GemmSize kOutput = {384, 256, 1024, 8, 1, Dequantizer::kInt8};
  constexpr GemmSize kRouter = {16, 16, 2048, 8, 6, Dequantizer::kBf16};
  constexpr GemmSize kHead = {9680, 96, 2048, 8, 1, Dequantizer::kBf16};
  const auto choose = [](const Gpu& gpu, int rows, GemmSize size, size_t room = std::numeric_limits<size_t>::max()) {
    const GemmKernel kernel = ChooseGemm(gpu, rows, {&size, 1}, room);
    return std::tuple(kernel.kind, kernel.rows, kernel.split_k);
  };
  using enum GemmKind;
  EXPECT_EQ(choose(kHopper, 8, kOutput), std::tuple(kSkinny, 8, false));
  EXPECT_EQ(choose(kHopper, 64, kRouter), std::tuple(kSkinny, 8, false));
  EXPECT_EQ(choose(kHopper, 9, kOutput), std::tuple(kSmallM, 16, true));
  EXPECT_EQ(choose(kHopper, 65, kOutput), std::tuple(kSmallM, 48, true));
  EXPECT_EQ(choose(kHopper, 65, kOutput, PartialSumFloats(kOutput, 65) - 1), std::tuple(kSmallM, 48, false));
  EXPECT_EQ(choose(kHopper, 64, kHead), std::tuple(kSmallM, 64, false));
  EXPECT_EQ(std::get<0>(choose(kHopper, kMaxExactRows + 1, kOutput)), kLargeM);
  EXPECT_EQ(choose(DispatchAs(kHopper, 80), 32, kOutput), std::tuple(kSm80, 32, true));
  EXPECT_EQ(std::get<0>(choose(DispatchAs(kHopper, 80), kMaxExactRows, kOutput)), kSm80);
  EXPECT_EQ(std::get<0>(choose(DispatchAs(kHopper, 80), kMaxExactRows + 1, kOutput)), kSm80LargeM);
}

TEST(Dispatch, SmallMGemmsOfAnyTwoFormatsFitSharedMemory) {
  constexpr GemmSize kSizes[] = {{.unit_bytes = 512, .splits = 8, .dequantizer = Dequantizer::kInt4},
                                 {.unit_bytes = 512, .dequantizer = Dequantizer::kTabled},
                                 {.unit_bytes = 1024, .dequantizer = Dequantizer::kFp8},
                                 {.unit_bytes = 2048, .splits = 8, .dequantizer = Dequantizer::kBf16}};
  for (int rows = kJobRowStep; rows <= kSmallMRows; rows += kJobRowStep) {
    for (int i = 0; i < 16; ++i) {
      const GemmSize pair[] = {kSizes[i / 4], kSizes[i % 4]};
      const JobRing ring = ChooseSmallMRing(kHopper, {GemmKind::kSmallM, rows}, pair);
      EXPECT_LE(ring.shared_bytes, kHopper.shared_bytes);
      EXPECT_GE(ring.stages, 2);
      EXPECT_EQ(ring.stage_bytes % 1024, 0) << "swizzling needs that";
    }
  }
}

TEST(Dispatch, ExpertsGroupsGrowWithTheirRowsAndFitTheWorkspace) {
  const auto size = [](const Gpu& gpu, int rows, int per_token = 8, int experts = 256) {
    return ChooseExpertGemm(gpu, rows, rows * per_token, {.count = experts},
                            /*lean_codes=*/true)
        .rows;
  };
  const Gpu ampere = DispatchAs(kHopper, 80);
  EXPECT_EQ(size(kHopper, 16), kMmaRows);
  const MatrixShape int4 = {{WeightFormat::kInt4}, 6144, 2048, 256};
  EXPECT_TRUE(ChooseExpertGemm(kHopper, kMmaRows, 64, int4, /*lean_codes=*/true).IsSkinny()) << "chains need that";
  EXPECT_EQ(ChooseExpertGemm(kHopper, 16, 128, int4, /*lean_codes=*/true).kind, GemmKind::kSmallM);
  EXPECT_EQ(size(kHopper, 64), kSmallMRows / 2);
  EXPECT_EQ(size(kHopper, 2048), kSmallMRows);
  EXPECT_EQ(size(kHopper, 8192), kLargeMRows);
  EXPECT_EQ(size(kHopper, kMaxExactRows, 8, 8), kSmallMRows) << "long jobs would round the weights";
  EXPECT_EQ(size(ampere, 64), kMmaRows);
  EXPECT_EQ(size(ampere, 512), kSm80Rows / 2);
  EXPECT_EQ(ChooseExpertGemm(ampere, 512, 4096, {.count = 256}, /*lean_codes=*/false).rows, kSm80Rows);
  EXPECT_EQ(size(ampere, kMaxExactRows, 8, 8), kSm80Rows);
  EXPECT_EQ(size(ampere, 8192), kSm80LargeMRows);
  for (const int experts : {2, 37, 256, kMaxExperts}) {
    for (int rows = 1; rows <= 8192; ++rows) {
      const int in_fp8 = ChooseFp8ExpertGemm(rows, 2 * rows, experts).value_or(GemmKernel{}).rows;
      const int group = std::max({size(kHopper, rows, 2, experts), size(ampere, rows, 2, experts), in_fp8});
      ASSERT_LE(MaxExpertGroups(2 * rows, experts, group) * group,
                MaxExpertGroups(2 * rows, experts, kMmaRows) * kSm80Rows)
          << rows << " rows, " << experts << " experts";
    }
  }
}

TEST(Dispatch, OnlyManyNarrowExpertsTakeTilesInTurn) {
  constexpr GemmSize kNarrow = {.tiles = 384, .units = 4, .unit_bytes = 1024, .dequantizer = Dequantizer::kFp8};
  EXPECT_GT(ChooseTilesInTurn(kHopper, kNarrow, 48), 1);
  EXPECT_EQ(ChooseTilesInTurn(kHopper, kNarrow, 8), 1);
  EXPECT_EQ(ChooseTilesInTurn(kHopper, {384, 8, 1024, 1, 1, Dequantizer::kFp8}, 48), 1);
  EXPECT_EQ(ChooseTilesInTurn(kHopper, {384, 4, 2048, 1, 1, Dequantizer::kBf16}, 48), 1) << "its ring is shorter";
  EXPECT_FALSE(ChooseFp8ExpertGemm(kMaxExactRows, 8 * kMaxExactRows, 8)) << "that would change an exact pass";
}

TEST(Dispatch, RefusesASelectionThatNoKernelHolds) {
  EXPECT_THROW(ChooseMla(DispatchAs(kHopper, 86), 4096, 64, 16384), Error);
}

TEST(Dispatch, SplitsAndSlicesDivideTheirWork) {
  for (int cols = kUnitCols; cols <= 20000; cols += kUnitCols) {
    EXPECT_EQ(cols / kUnitCols % ChooseRouterSlices(cols), 0) << cols;
    EXPECT_LE(ChooseRouterSlices(cols), kMaxRouterSlices) << cols;
    for (const int rows : {8, 576, 6144, 154880}) {
      const int splits = ChooseSplits({.rows = rows, .cols = cols}, 1);
      EXPECT_EQ(kSkinnyWarps % splits, 0) << rows << " x " << cols;
      EXPECT_LE(splits, cols / kUnitCols) << rows << " x " << cols;
    }
  }
}

TEST(Dispatch, AnEarlyEpilogueNeverCostsAResidentBlock) {
  const Gpu a100 = {80, 108, size_t{163} * 1024};
  const Gpu h200 = {90, 132, size_t{227} * 1024};
  const auto passes = [](const Gpu& gpu, int blocks, int rows) {
    return ChooseEarlyPasses(gpu, blocks, SkinnyWarpBytes(rows) * kSkinnyWarps);
  };
  EXPECT_EQ(passes(h200, 1000, 1), 2);
  EXPECT_EQ(passes(h200, 1000, 4), 1);
  EXPECT_EQ(passes(h200, 300, 4), 2) << "three blocks on each multiprocessor are all that there are";
  EXPECT_EQ(passes(a100, 1000, 1), 0);
}

}  // namespace
}  // namespace winnow::cuda
