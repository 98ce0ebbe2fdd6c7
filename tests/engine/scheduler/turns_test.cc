// Who gets a step's rows and pages, and when.
#include <gmock/gmock.h>

#include <map>

#include "engine/scheduler/scheduler.h"
#include "engine/scheduler/simulated_device.h"

namespace winnow::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class Turns : public testing::Test {
 protected:
  using Shares = std::map<RequestId, int>;  // Rows.

  void Start(const Capacity& capacity, const SchedulingOptions& options = {}) {
    capacity_ = capacity;
    scheduler_ = std::make_unique<Scheduler>(capacity, SpeculationOptions(), 1, options);
    device_ = std::make_unique<SimulatedDevice>(capacity, random_);
  }

  // Prompts with the same `text` start alike.
  void Add(RequestId id, int length, int max_tokens = 1, int priority = 0, int text = 0) {
    Request& request = requests_[id] = {.max_tokens = max_tokens, .ignore_eos = true, .priority = priority};
    for (int i = 0; i < length; ++i) {
      request.prompt.push_back(static_cast<int32_t>(RandomBits(text > 0 ? text : id, i) % kSimulatedVocabulary));
    }
    scheduler_->Add(id, Sequence(request, {.max_model_len = capacity_.context}, 0));
  }

  Shares Advance() {
    step_ = scheduler_->Plan().value_or(Step());
    Shares shares;
    for (const Entry& entry : step_.entries) shares[scheduler_->JobIn(entry.slot).id] = entry.rows;
    if (!shares.empty()) scheduler_->Finish(step_, device_->Run(step_).front());
    for (const auto& [id, update] : scheduler_->TakeDeliveries()) {
      outputs_[id].insert(outputs_[id].end(), update.tokens.begin(), update.tokens.end());
      if (!update.finish_reason) continue;
      EXPECT_EQ(outputs_[id], ExpectedOutput(requests_[id])) << "request " << id;
      ended_.push_back(id);
    }
    return shares;
  }

  void Finish() {
    while (!scheduler_->IsIdle()) ASSERT_FALSE(Advance().empty());
  }

  Capacity capacity_;
  std::mt19937 random_;
  std::unique_ptr<Scheduler> scheduler_;
  std::unique_ptr<SimulatedDevice> device_;
  Step step_;
  std::map<RequestId, Request> requests_;
  std::map<RequestId, Tokens> outputs_;
  std::vector<RequestId> ended_;
};

constexpr Capacity kRoomy{.slots = 8, .rows = 512, .context = 4096, .pages = 256, .prefix_caching = true};
constexpr SchedulingOptions kByPriority{.policy = SchedulingPolicy::kPriority};

TEST_F(Turns, AShortPromptSharesTheNextStepWithTwoLongOnes) {
  Start(kRoomy);
  Add(1, 4000);
  Add(2, 4000);
  EXPECT_EQ(Advance(), (Shares{{1, 512}}));
  Add(3, 16);
  EXPECT_EQ(Advance(), (Shares{{1, 496}, {3, 16}}));
  EXPECT_THAT(ended_, ElementsAre(3));
  EXPECT_EQ(scheduler_->Stats().waiting, 1) << "It has its pages, but has not started.";
}

TEST_F(Turns, OnAGpuItGoesFirstInAStepThatIsExact) {
  Capacity capacity = kRoomy;
  capacity.exact_rows = kMaxExactRows;
  for (const int priority : {0, -1}) {
    outputs_.clear();
    Start(capacity, kByPriority);
    Add(1, 4000);
    Add(2, 16, 1, priority);
    EXPECT_EQ(Advance(), (Shares{{2, 16}}));
    EXPECT_EQ(Advance(), (Shares{{1, 496}}));
  }
}

TEST_F(Turns, ALongPromptKeepsHalfOfEachStep) {
  Start(kRoomy);
  Add(1, 4000);
  RequestId id = 1;
  for (int left = 4000; left > 0;) {
    for (int i = 0; i < 4; ++i) Add(++id, 100);
    const int rows = Advance()[1];
    ASSERT_GE(rows, std::min(256, left));
    left -= rows;
  }
  EXPECT_GT(ended_.size(), 30);
}

TEST_F(Turns, LikePromptsGoInOrderAndShareTheirPages) {
  Start(kRoomy);
  for (RequestId id = 1; id <= 3; ++id) Add(id, 2000 - 100 * static_cast<int>(id), 1, 0, /*text=*/7);
  Finish();
  EXPECT_LE(scheduler_->Stats().prefilled_tokens, 1900 + 2 * 512);
}

TEST_F(Turns, APromptWaitsForThePagesThatAnotherIsFilling) {
  for (const int threshold : {0, 128}) {
    outputs_.clear();
    Start(kRoomy, {.long_prefill_token_threshold = threshold});
    for (RequestId id = 0; const int length : {2500, 1025, 1025}) Add(++id, length, 1, 0, /*text=*/7);
    Finish();
    EXPECT_EQ(scheduler_->Stats().prefix_hits, 2 * 1024);
  }
}

TEST_F(Turns, TheThresholdLeavesTheRestOfAStepToTheNext) {
  Start(kRoomy, {.long_prefill_token_threshold = 200});
  for (RequestId id = 1; id <= 4; ++id) Add(id, 1000);
  EXPECT_EQ(Advance(), (Shares{{1, 200}, {2, 200}, {3, 112}}));
}

TEST_F(Turns, ChunksAreCutOnlyWhileOthersWait) {
  Capacity capacity = kRoomy;
  capacity.rows = 3000;
  Start(capacity);
  scheduler_->Observe({.rows = 3000, .milliseconds = 30, .prefill_position = 0});
  scheduler_->Observe({.rows = 3000, .milliseconds = 600, .prefill_position = 0});
  Add(1, 3000, 10);
  EXPECT_EQ(Advance(), (Shares{{1, 3000}}));
  Add(2, 3000);
  EXPECT_EQ(Advance(), (Shares{{1, 1}, {2, 1024}}));
}

TEST_F(Turns, HeavyDecodingLeavesPrefillItsShare) {
  Start({.slots = 201, .rows = 3000, .context = 4096, .pages = 300});
  for (RequestId id = 1; id <= 200; ++id) Add(id, 1, 10);
  Advance();
  scheduler_->Observe({.rows = 3000, .milliseconds = 30, .prefill_position = 0});
  scheduler_->Observe({.rows = 700, .milliseconds = 400, .prefill_position = 0});  // Mostly decoding.
  Add(201, 3000);
  EXPECT_EQ(Advance()[201], 8 * 200);
}

TEST_F(Turns, PrioritiesCountOnlyUnderTheirPolicy) {
  for (const bool counts : {false, true}) {
    ended_.clear();
    outputs_.clear();
    Capacity capacity = kRoomy;
    capacity.slots = 1;
    Start(capacity, counts ? kByPriority : SchedulingOptions());
    for (RequestId id = 0; const int priority : {5, -3, 0, -3}) Add(++id, 10, 3, priority);
    Finish();
    EXPECT_EQ(ended_, (counts ? std::vector<RequestId>{2, 4, 3, 1} : std::vector<RequestId>{1, 2, 3, 4}));
  }
}

TEST_F(Turns, AnUrgentRequestPreemptsOnlyAsManyAsItMust) {
  for (const auto& [slots, pages] : {std::pair{3, 64}, {8, 12}}) {
    outputs_.clear();
    Start({.slots = slots, .rows = 1024, .context = 256, .pages = pages}, kByPriority);
    for (RequestId id = 0; const int priority : {1, 2, 1}) Add(++id, 200, 20, priority);
    Advance();
    Add(4, 200, 1, /*priority=*/2);
    EXPECT_EQ(Advance(), (Shares{{1, 1}, {2, 1}, {3, 1}}));
    Add(5, 200, 1, /*priority=*/0);
    Advance();
    EXPECT_EQ(Advance(), (Shares{{1, 1}, {3, 1}, {5, 200}}));
    Finish();
    EXPECT_EQ(scheduler_->Stats().preemptions, 1);
  }
}

TEST_F(Turns, NoneIsPreemptedIfThatCannotMakeRoom) {
  Start({.slots = 4, .rows = 1024, .context = 512, .pages = 10}, kByPriority);
  Add(1, 300, 5);
  Add(2, 10, 5, /*priority=*/1);
  Advance();
  Add(3, 400);
  Finish();
  EXPECT_EQ(scheduler_->Stats().preemptions, 0);
}

TEST_F(Turns, UnderDcpManyDecodeRowsLeaveALargeChunkItsOwnStep) {
  Start({.slots = 41, .rows = 512, .context = 1024, .pages = 64, .exact_rows = kMaxExactRows, .shard = {0, 2, 2}});
  for (RequestId id = 1; id <= 40; ++id) Add(id, 1, 10);
  Advance();
  Add(41, 400);
  EXPECT_EQ(Advance().size(), 40);
  EXPECT_EQ(Advance(), (Shares{{41, 400}}));
}

TEST_F(Turns, OnlyAmpleHostMemoryIsWrittenThrough) {
  for (const int host_pages : {159, 160}) {
    outputs_.clear();
    Start({.slots = 1, .rows = 512, .context = 2560, .pages = 40, .prefix_caching = true, .host_pages = host_pages});
    for (RequestId id = 1; id <= 2; ++id) Add(id, 2500, 3, 0, /*text=*/static_cast<int>(id));
    Finish();
    Add(3, 2500, 1, 0, /*text=*/1);
    EXPECT_EQ(Advance(), (Shares{{3, 2500 % kPageTokens}}));
    const auto stores =
        std::ranges::count_if(step_.changes.swaps.awaited, [](const PageSwap& swap) { return swap.store_to >= 0; });
    EXPECT_EQ(stores == 0, host_pages == 160) << stores << " stores";
  }
}

// The cache holds one long prompt, and host memory both.
class HostTurns : public Turns {
 protected:
  static constexpr int kPages = 600;
  static constexpr int kLength = kPages * kPageTokens + 1;

  void SetUp() override {
    Start({.slots = 2,
           .rows = 8192,
           .context = kLength + 1,
           .pages = kPages + 20,
           .prefix_caching = true,
           .host_pages = 2 * kPages});
    for (RequestId id = 1; id <= 2; ++id) Add(id, kLength, 1, 0, /*text=*/static_cast<int>(id));
    while (!scheduler_->IsIdle()) {
      Advance();
      // Only the first chunk after a prompt has ended may have to wait for stores.
      EXPECT_TRUE(step_.changes.swaps.awaited.empty() || step_.entries.back().position == 0);
    }
  }
};

TEST_F(HostTurns, APromptLoadsBesideOthersStepsAndHoldsNoneUp) {
  Add(3, 1, 20);
  Advance();
  Add(4, kLength, 1, 0, /*text=*/1);
  for (int step = 0; step < 3; ++step) {
    EXPECT_EQ(Advance(), (Shares{{3, 1}}));
    EXPECT_THAT(step_.changes.swaps.awaited, IsEmpty());
  }
  EXPECT_EQ(Advance(), (Shares{{3, 1}, {4, 1}}));
  Finish();
  const EngineStats stats = scheduler_->Stats();
  EXPECT_EQ(stats.prefix_hits + stats.host_hits, kLength - 1);
  EXPECT_GT(stats.host_hits, (kPages - 30) * kPageTokens);
}

TEST_F(HostTurns, NorDoesItHoldUpAStepInFlight) {
  Add(3, 1, 1);
  const std::optional<Step> in_flight = scheduler_->Plan();
  Add(4, kLength, 1, 0, /*text=*/1);
  EXPECT_TRUE(in_flight && !scheduler_->Plan());
}

TEST_F(HostTurns, APromptThatIsAloneLoadsAtOnce) {
  for (RequestId id = 3; id < 7; ++id) {
    Add(id, kLength, 1, 0, /*text=*/2 - static_cast<int>(id % 2));
    EXPECT_EQ(Advance(), (Shares{{id, 1}}));
  }
}

class Snapshots : public Turns {
 protected:
  static Capacity Recurrent(int snapshots) {
    Capacity capacity = kRoomy;
    capacity.chain = 1 + (capacity.drafts = 3);
    capacity.snapshots = snapshots;
    return capacity;
  }

  // The first `kept` tokens of an earlier prompt and its answer, and 100 new ones.
  void Continue(RequestId id, RequestId earlier, int kept, int max_tokens = 1) {
    Request& request = requests_[id] = requests_[earlier];
    request.prompt.insert(request.prompt.end(), outputs_[earlier].begin(), outputs_[earlier].end());
    request.prompt.resize(kept);
    request.prompt.resize(kept + 100, static_cast<int32_t>(id));
    request.max_tokens = max_tokens;
    scheduler_->Add(id, Sequence(request, {.max_model_len = capacity_.context}, 0));
  }

  // The tokens that it did not have to compute.
  int Reused(RequestId id, RequestId earlier, int kept, int max_tokens = 1) {
    const int64_t before = scheduler_->Stats().prefilled_tokens;
    Continue(id, earlier, kept, max_tokens);
    Finish();
    return kept + 100 - static_cast<int>(scheduler_->Stats().prefilled_tokens - before);
  }
};

TEST_F(Snapshots, LieAtTheEndsOfTheAnswerAndOfThePrompt) {
  Start(Recurrent(6));
  Add(1, 1026, 700);
  Finish();
  EXPECT_EQ(Reused(2, 1, 1726), 1664);
  EXPECT_EQ(Reused(3, 1, 1023), 960) << "The template has changed the prompt's last tokens.";
}

TEST_F(Snapshots, ASharedStartGetsOneWhenItIsSeenAgain) {
  Start(Recurrent(6));
  Add(1, 2000);
  Finish();
  EXPECT_EQ(Reused(2, 1, 700), 0);
  EXPECT_EQ(Reused(3, 1, 700), 640);
}

TEST_F(Snapshots, LikePromptsWaitForTheFirstOnes) {
  Start(Recurrent(3));
  for (RequestId id = 1; id <= 4; ++id) Add(id, 2000, 1, 0, /*text=*/9);
  Finish();
  EXPECT_EQ(scheduler_->Stats().prefilled_tokens, 2000 + 3 * (2000 - 1984));
}

TEST_F(Snapshots, ALongAnswerEvictsNoOtherConversations) {
  Start(Recurrent(4));
  Add(1, 300);
  Finish();
  Add(2, 100, 2000);
  Finish();
  EXPECT_EQ(Reused(3, 1, 300), 256);
}

TEST_F(Snapshots, TwoForEachConversationAndOneMoreAreEnough) {
  constexpr int kConversations = 4;
  for (const int kept_of_answer : {0, 200}) {
    Start(Recurrent(2 * kConversations + 1));
    outputs_.clear();
    for (RequestId id = 0; id < kConversations; ++id) {
      Add(id, 300, 200);
      Finish();
    }
    for (RequestId id = kConversations; id < RequestId{5} * kConversations; ++id) {
      const int kept = static_cast<int>(requests_[id - kConversations].prompt.size()) + kept_of_answer;
      EXPECT_GT(Reused(id, id - kConversations, kept, 200), kept - 2 * kPageTokens) << id;
    }
  }
}

TEST_F(Snapshots, ASharedStartOutlastsAConversationsTurns) {
  Start(Recurrent(5));
  Add(1, 700);
  Finish();
  EXPECT_EQ(Reused(2, 1, 400), 0);
  for (RequestId id = 3; id < 10; ++id) Reused(id, id - 1, static_cast<int>(requests_[id - 1].prompt.size()));
  EXPECT_EQ(Reused(10, 1, 400), 384);
}

// It computes pages again that are still cached, and then evicts what was used least recently.
TEST_F(Snapshots, APromptThatFoundNoneIsFoundByItsNextTurn) {
  Capacity capacity = Recurrent(8);
  capacity.pages = 64;
  Start(capacity);
  Add(1, 2900);
  Finish();
  EXPECT_EQ(Reused(2, 1, 2500), 0);
  EXPECT_EQ(Reused(3, 2, 2600), 2560);
}

TEST(PagePool, ADuplicateTakesThePlaceOfAPageThatIsLetGo) {
  PagePool pool(2);
  const std::vector<int32_t> pages = pool.Take(2);
  EXPECT_EQ(pool.Publish(pages[0], kEmptyPrefix, "a"), pool.Publish(pages[1], kEmptyPrefix, "a"));
  const int32_t first = pool.Find(kEmptyPrefix, "a")->page;
  pool.Return(std::array{first});
  EXPECT_THAT(pool.Take(1), ElementsAre(first));
  ASSERT_NE(pool.Find(kEmptyPrefix, "a"), nullptr);
  EXPECT_NE(pool.Find(kEmptyPrefix, "a")->page, first);
}

TEST_F(Snapshots, ALongPromptWhoseEndIsEvictedDoesNotStartOver) {
  Capacity capacity = Recurrent(8);
  capacity.context = 40960;
  capacity.pages = 640;
  Start(capacity);
  for (const auto& [id, length] : {std::pair(1, 40000), std::pair(2, 4000)}) {
    Add(id, length);
    Finish();
  }
  EXPECT_EQ(Reused(3, 1, 40000), 32768);
}

TEST_F(Snapshots, AreFoundInHostMemory) {
  for (const int host_snapshots : {0, 8}) {
    Capacity capacity = Recurrent(2);
    capacity.host_pages = 2;
    capacity.host_snapshots = host_snapshots;
    Start(capacity);
    outputs_.clear();
    for (RequestId id = 1; id <= 5; ++id) {
      Add(id, 300);
      Finish();
    }
    EXPECT_EQ(Reused(6, 1, 300), host_snapshots > 0 ? 256 : 0);
  }
}

TEST(SnapshotCache, ASlotGetsOnlyTheStateThatWasLastAskedFor) {
  SnapshotCache cache({.slots = 1, .snapshots = 2, .host_snapshots = 2});
  for (const Prefix prefix : {1, 2, 3}) {
    cache.Publish(cache.Take().value(), prefix);
    cache.BeginStep();
  }
  cache.Restore(3, 0);
  cache.Restore(1, 0);  // From host memory, which a step does first.
  SlotChanges changes;
  cache.TakeCopies(changes);
  EXPECT_THAT(changes.restores, IsEmpty());
  EXPECT_EQ(changes.state_swaps.awaited.back().page, 0);
}

TEST_F(Snapshots, APromptWhosePagesVanishAsItLoadsThemStartsAgain) {
  Capacity capacity = Recurrent(8);
  capacity.context = 640;
  capacity.pages = 10;
  capacity.host_pages = 8;
  Start(capacity);
  for (RequestId id = 1; id <= 2; ++id) {
    Add(id, 530);
    Finish();
  }
  Continue(3, 1, 530);
  Add(4, 1, 1, /*priority=*/0);
  Finish();
  EXPECT_EQ(ended_.size(), 4);
}

TEST_F(Snapshots, APreemptedRequestGoesOnFromItsLastPage) {
  Capacity capacity = Recurrent(4);
  capacity.slots = 1;
  Start(capacity, kByPriority);
  Add(1, 10, 1000, /*priority=*/1);
  while (outputs_[1].size() < 600) Advance();
  Add(2, 10, 1, /*priority=*/0);
  Finish();
  EXPECT_EQ(scheduler_->Stats().preemptions, 1);
  EXPECT_LE(scheduler_->Stats().prefilled_tokens, 20 + kPageTokens);
}

}  // namespace
}  // namespace winnow::test
