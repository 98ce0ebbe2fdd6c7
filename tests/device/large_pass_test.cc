// The indexer and attention in passes of more than kMaxExactRows, for which a GPU may have kernels of their own.

#include "device/comparison.h"

namespace winnow::test {
namespace {

struct AttentionCase {
  LayerOp op;
  int rows;  // From 925 on, Hopper's query tiles are at their widest.
  LayerCase layer;
};

constexpr AttentionCase Attend(const char* name, int rows, int heads, CacheFormat cache, int top_k = 300,
                               int context = 900) {
  return {LayerOp::kAttend, rows, {.name = name, .cache = cache, .heads = heads, .top_k = top_k, .context = context}};
}

constexpr AttentionCase kPasses[] = {
    Attend("AttendWith1Head", 1001, 1, CacheFormat::kBf16, 60),
    Attend("AttendWith8Heads", 1003, 8, CacheFormat::kBf16),
    Attend("AttendWith8HeadsInFp8", 1003, 8, CacheFormat::kFp8),
    Attend("AttendWith8HeadsTo2048Keys", 930, 8, CacheFormat::kFp8, 2048, 20'000),
    Attend("AttendWith12HeadsInFp8", 700, 12, CacheFormat::kFp8),
    Attend("AttendWith32Heads", 257, 32, CacheFormat::kFp8, 128),
    Attend("AttendWith64HeadsToALongContext", 300, 64, CacheFormat::kBf16, 200, 40'000),
    Attend("AttendWith96Heads", 257, 96, CacheFormat::kBf16, 100),
    Attend("AttendWith128HeadsInFp8", 257, 128, CacheFormat::kFp8),
    Attend("AttendToAnOddNumberOfKeys", 257, 8, CacheFormat::kBf16, 33),
    {LayerOp::kScore, 300, {.name = "ScoreWith5Heads", .index_heads = 5}},
    {LayerOp::kScore, 300, {.name = "ScoreWith24Heads", .index_heads = 24}},
    {LayerOp::kScore, 261, {.name = "ScoreWith32Heads", .index_heads = 32, .top_k = 2048, .context = 5000}},
    {LayerOp::kScore, 259, {.name = "ScoreWith40Heads", .index_heads = 40}},
    {LayerOp::kScore, 300, {.name = "ScoreWith64Heads", .index_heads = 64, .context = 1100}},
    {LayerOp::kSelect, 300, {.name = "Select", .top_k = 2048, .context = 8300}},
    {LayerOp::kSelect, 300, {.name = "SelectInALongContext", .top_k = 2048, .context = 40'000}},
};

// Sequences take turns, with runs of 1, 2, 3... rows.
Ints Runs(int rows) {
  Ints ids;
  for (int run = 1; std::ssize(ids) < rows; ++run) {
    for (int i = 0; i < run; ++i)
      ids.push_back(static_cast<int>(ids.size()) * LayerCase::kSlots + run % LayerCase::kSlots);
  }
  ids.resize(rows);
  return ids;
}

template <typename T>
std::vector<T> Subset(const std::vector<T>& all) {
  std::vector<T> some;
  for (size_t i = 0; i < all.size(); i += 23) some.push_back(all[i]);
  return some;
}

class LargeAttentionRealShapes : public testing::TestWithParam<AttentionCase> {
 protected:
  void SetUp() override { SkipWithoutGpu(); }
};

TEST_P(LargeAttentionRealShapes, MatchesTheReferenceAndTheCpu) {
  const auto& [op, rows, layer] = GetParam();
  const Ints ids = Runs(rows);
  LayerRunner runner(SharedDevice(DeviceKind::kCuda), layer, rows);
  const Outputs actual = runner.Run(op, ids);
  EXPECT_EQ(DifferencesBeyondRounding(Subset(actual), Reference(layer, op, Subset(ids))), "");
  EXPECT_EQ(DifferencesBeyondRounding(actual, LayerRunner(SharedDevice(DeviceKind::kCpu), layer, rows).Run(op, ids)),
            "");
  EXPECT_EQ(DifferencesInBits(runner.Run(op, ids), actual), "") << "in a second run";

  constexpr int kChunk = kMaxExactRows + 8;
  if (rows <= kChunk) return;
  EXPECT_EQ(DifferencesInBits(runner.Run(op, Runs(kChunk)), {actual.begin(), actual.begin() + kChunk}), "")
      << "in a shorter pass";
}

INSTANTIATE_TEST_SUITE_P(Cuda, LargeAttentionRealShapes, testing::ValuesIn(kPasses),
                         [](const testing::TestParamInfo<AttentionCase>& info) { return info.param.layer.name; });

}  // namespace
}  // namespace winnow::test
