#include "engine/scheduler/chunk_sizer.h"

#include <gtest/gtest.h>

namespace winnow::test {
namespace {

constexpr std::chrono::seconds kStallTimeout{20};  // So a chunk may take 5 s.

Timing ChunkTiming(int stage, int rows, int position, double seconds) {
  return {.stage = stage, .rows = rows, .milliseconds = 1000 * seconds, .prefill_position = position};
}

TEST(ChunkSizer, NeverCutsWhileStepsAreQuickEnough) {
  ChunkSizer sizer(1, 6000, 6000, kStallTimeout);
  sizer.Observe(ChunkTiming(0, 6000, 0, 4.9));
  sizer.Observe(ChunkTiming(0, 1, 900'000, 0.1));  // Nearly all of it is fixed cost.
  for (const int position : {0, 900'000}) EXPECT_EQ(sizer.Rows(position), 6000);
}

TEST(ChunkSizer, GrowsOnlyAsFarAsTheSlowestStageAllows) {
  ChunkSizer sizer(2, 8192, 64, kStallTimeout);
  sizer.Observe(ChunkTiming(0, 64, 0, 0.01));
  EXPECT_EQ(sizer.Rows(0), 64);
  sizer.Observe(ChunkTiming(1, 64, 0, 0.2));
  EXPECT_EQ(sizer.Rows(0), 1024);
  EXPECT_EQ(sizer.Rows(50'000), 1024);
}

TEST(ChunkSizer, ASlowChunkCutsOnlyThoseFromItsPositionOn) {
  ChunkSizer sizer(1, 8192, 8192, kStallTimeout);
  sizer.Observe(ChunkTiming(0, 8192, 300'000, 12));
  sizer.Observe(ChunkTiming(0, 8192, 0, 0.4));
  EXPECT_EQ(sizer.Rows(100'000), 8192);
  EXPECT_EQ(sizer.Rows(310'000), 2048);
  EXPECT_EQ(sizer.Rows(900'000), 2048);
  sizer.Observe(ChunkTiming(0, 2048, 310'000, 1));  // It was only a hiccup.
  EXPECT_EQ(sizer.Rows(310'000), 8192);
  sizer.Observe(ChunkTiming(0, 100, 0, 19));
  EXPECT_EQ(sizer.Rows(0), ChunkSizer::kLeastRows);
}

// One H200's times for a model of a tensor-parallel rank's shapes, without the division by rows.
double Seconds(int rows, int position) { return 0.015 + rows * (39e-6 + position * 0.48e-9); }

TEST(ChunkSizer, SharedChunksTakeTheirTimeAtEveryPosition) {
  ChunkSizer sizer(1, 8192, 8192, kStallTimeout);
  sizer.Observe(ChunkTiming(0, 8192, 0, Seconds(8192, 0)));
  const auto run = [&](int position) {
    const int rows = sizer.SharedRows(position);
    sizer.Observe(ChunkTiming(0, rows, position, Seconds(rows, position)));
    sizer.Observe(ChunkTiming(0, 16, position, 0.01));  // Short prompts teach it nothing.
    EXPECT_LT(Seconds(rows, position), 0.23) << "at " << position;
    EXPECT_GT(Seconds(rows, position), 0.15) << "at " << position;
    return rows;
  };
  run(100'000);  // After a cache hit, where it has never been.
  for (int position = 0; position < 500'000 && !HasFailure();) position += run(position);
  EXPECT_EQ(sizer.Rows(100'000), 8192) << "A prompt that runs alone is not cut.";
}

TEST(ChunkSizer, SharedChunksRecoverFromAHiccup) {
  ChunkSizer sizer(1, 8192, 8192, std::chrono::hours(1));
  sizer.Observe(ChunkTiming(0, 8192, 0, Seconds(8192, 0)));
  sizer.Observe(ChunkTiming(0, 1000, 0, 4));
  EXPECT_EQ(sizer.SharedRows(0), ChunkSizer::kLeastRows);
  for (int i = 0; i < 4; ++i) sizer.Observe(ChunkTiming(0, sizer.SharedRows(0), 0, Seconds(sizer.SharedRows(0), 0)));
  EXPECT_GT(sizer.SharedRows(0), 4000);
}

TEST(ChunkSizer, SharedChunksStayEfficientOnSlowGpusAndInLongPipelines) {
  for (const auto& [stages, seconds] : {std::pair{1, 4.0}, {8, 0.187}}) {
    ChunkSizer sizer(stages, 8192, 8192, kStallTimeout);
    for (int stage = 0; stage < stages; ++stage) sizer.Observe(ChunkTiming(stage, 8192, 0, seconds));
    EXPECT_NEAR(sizer.SharedRows(0), 1.25 * ChunkSizer::kEfficientRows, ChunkSizer::kLeastRows);
  }
}

}  // namespace
}  // namespace winnow::test
