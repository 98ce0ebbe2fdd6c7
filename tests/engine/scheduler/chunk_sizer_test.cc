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

// About as on an H200, where the keys of neighbouring rows differ more and more over the first 16,000 positions.
double Seconds(int rows, int position) {
  const int middle = position + rows / 2;
  return 0.035 + rows * (30e-6 + std::min(middle, 16'000) * 2.5e-9 + middle * 0.2e-9);
}

TEST(ChunkSizer, SharedChunksKeepAStreamsGapsShortAtEveryPosition) {
  for (const double decode : {0.005, 0.05}) {
    ChunkSizer sizer(1, 8192, 8192, kStallTimeout);
    sizer.Observe(ChunkTiming(0, 8192, 0, Seconds(8192, 0)));
    const auto run = [&](int position) {
      sizer.Observe({.rows = 1, .milliseconds = 1000 * decode});
      const int rows = sizer.SharedRows(position);
      sizer.Observe(ChunkTiming(0, rows, position, Seconds(rows, position)));
      sizer.Observe(ChunkTiming(0, 16, position, 0.005));  // Short prompts teach it nothing.
      EXPECT_LT(decode + Seconds(rows, position), 0.25) << "at " << position;
      return rows;
    };
    run(100'000);  // After a cache hit, where it has never been.
    int chunks = 0;
    for (int position = 0; position < 200'000 && !HasFailure(); ++chunks) position += run(position);
    EXPECT_LT(chunks, 200'000 / 1024);
    EXPECT_EQ(sizer.Rows(100'000), 8192) << "A prompt that runs alone is not cut.";
  }
}

TEST(ChunkSizer, SharedChunksRecoverFromAHiccup) {
  ChunkSizer sizer(1, 8192, 8192, std::chrono::hours(1));
  sizer.Observe(ChunkTiming(0, 8192, 0, Seconds(8192, 0)));
  sizer.Observe(ChunkTiming(0, 1000, 0, 4));
  EXPECT_EQ(sizer.SharedRows(0), ChunkSizer::kLeastSharedRows);
  sizer.Observe(ChunkTiming(0, ChunkSizer::kLeastSharedRows, 0, Seconds(ChunkSizer::kLeastSharedRows, 0)));
  EXPECT_GE(sizer.SharedRows(0), 2 * ChunkSizer::kLeastSharedRows);
}

TEST(ChunkSizer, SharedChunksStayEfficientOnSlowGpusAndInLongPipelines) {
  for (const auto& [stages, seconds] : {std::pair{1, 4.0}, {8, 0.187}}) {
    ChunkSizer sizer(stages, 8192, 8192, kStallTimeout);
    const auto prefill = [&](auto rows_at) {
      double total = 0;
      for (int position = 0; position < 98'304;) {
        const int rows = std::min(rows_at(position), 98'304 - position);
        const double took = seconds * (1500 + rows * (1 + position / 1e6)) / (1500 + 8192);
        for (int stage = 0; stage < stages; ++stage) sizer.Observe(ChunkTiming(stage, rows, position, took));
        position += rows;
        total += took;
      }
      return total;
    };
    const double alone = prefill([&](int position) { return sizer.Rows(position); });
    EXPECT_LT(prefill([&](int position) { return sizer.SharedRows(position); }), 1.2 * alone);
    EXPECT_EQ(sizer.SharedRows(0), ChunkSizer::kEfficientRows);
  }
}

}  // namespace
}  // namespace winnow::test
