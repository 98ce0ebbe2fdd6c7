#include "engine/executor/cache_gatherer.h"

#include <gmock/gmock.h>

#include "support/devices.h"

namespace winnow::test {
namespace {

using testing::ElementsAre;

class CacheGathering : public testing::Test {
 protected:
  static constexpr int kPage = 2 * kPageTokens;
  static constexpr Capacity kCapacity{
      .slots = 3, .rows = 1024, .context = 1 << 20, .exact_rows = kMaxExactRows, .shard = {0, 8, 2}};

  static Entry Chunk(int slot, int position, int rows) {
    return {.slot = slot, .rows = rows, .position = position, .tokens = std::vector<int32_t>(rows + 1)};
  }

  std::optional<GatheredCache> Plan(std::vector<Entry> entries) {
    return gatherer_.Plan({.entries = std::move(entries)}, *device_);
  }

  std::unique_ptr<Device> device_ = OpenTestDevice(DeviceKind::kCpu);
  CacheGatherer gatherer_{kCapacity, Checkpoint("bench/glm-5.2-fp8", LoadFormat::kDummy).config()};
  Arena arena_ = Arena::Build(*device_, [this](Arena& arena) { gatherer_.Layout(arena); });
};

TEST_F(CacheGathering, ListsThePagesThatTheChunksReach) {
  gatherer_.Apply({.slot = 2, .pages = {1, 1, 1, 1}});  // Of an earlier sequence.
  gatherer_.Apply({.slot = 2, .pages = {7, 5}});
  gatherer_.Apply({.slot = 2, .first = 2, .pages = {9, 4}});
  gatherer_.Apply({.slot = 0, .pages = {3}});
  const GatheredCache gathered = Plan({Chunk(2, 100, 2 * kPage), Chunk(0, 0, 5)}).value_or(GatheredCache());
  ASSERT_THAT(std::vector(gathered.pages, gathered.pages + gathered.count), ElementsAre(7, 5, 9, 3));
  const auto line = [&](int slot, int count) {
    std::vector<int> pages(count);
    for (int i = 0; i < count; ++i) pages[i] = gathered.page_table.Page(slot, i);
    return pages;
  };
  EXPECT_THAT(line(2, 6), ElementsAre(0, 4, 1, 5, 2, 6));
  EXPECT_THAT(line(0, 2), ElementsAre(3, 7));
}

TEST_F(CacheGathering, IsOnlyForLargeStepsWhoseKeysAreFewerBytesThanTheirQueries) {
  gatherer_.Apply({.slot = 0, .pages = std::vector<int32_t>(kCapacity.ContextPages())});
  EXPECT_TRUE(Plan({Chunk(0, 10'000, kMaxExactRows + 1)}));
  EXPECT_FALSE(Plan({Chunk(0, 10'000, kMaxExactRows)}));
  EXPECT_FALSE(Plan({Chunk(0, 100'000, kMaxExactRows + 1)}));
  EXPECT_FALSE(Plan({{.slot = 1, .rows = 1, .samples = 1}, Chunk(0, 0, 1000)}));
}

}  // namespace
}  // namespace winnow::test
