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

}  // namespace
}  // namespace winnow::test
