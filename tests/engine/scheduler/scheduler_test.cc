#include "engine/scheduler/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <random>
#include <set>

#include "engine/scheduler/simulated_device.h"

namespace winnow::test {
namespace {

// Random arrivals and cancellations on a starved cache, with several steps in flight. Costs are random too, so
// that the tactic keeps changing.
class Simulation {
 public:
  explicit Simulation(unsigned seed, int stages = 1, bool recurrent = false)
      : random_(seed), stages_(stages), recurrent_(recurrent) {
    scheduler_.pool().RecordEvents();
  }

  EngineStats Run() {
    for (int turn = 0; clients_.size() < kRequests || !scheduler_.IsIdle(); ++turn) {
      if (turn == 100'000 || testing::Test::HasFailure()) {
        ADD_FAILURE() << "Gave up after " << turn << " turns.";
        break;
      }
      if (clients_.size() < kRequests && Draw(0, 3) == 0) Submit();
      if (!clients_.empty() && Draw(0, capacity_.host_pages > 0 ? 300 : 60) == 0)
        Cancel(Draw(0, static_cast<int>(clients_.size()) - 1));
      const std::optional<Step> step = scheduler_.Plan();
      if (step) CheckOrder(*step);
      EXPECT_TRUE(step || !in_flight_.empty() || scheduler_.IsIdle());
      if (step) Launch(*step);
      scheduler_.CheckIntegrity(in_flight_);
      if (capacity_.stages > 1) {
        if (!in_flight_.empty() && (!step || Draw(0, 3) == 0)) TakeReport();
      } else {
        while (in_flight_.size() > (step ? depth_ : 0)) TakeReport();
      }
      for (Delivery& delivery : scheduler_.TakeDeliveries()) Receive(clients_.at(delivery.id), delivery.update);
      FollowEvents();
    }
    EXPECT_TRUE(std::ranges::all_of(clients_, &Client::ended));
    return scheduler_.Stats();
  }

 private:
  static constexpr size_t kRequests = 14;

  struct Client {
    Request request;
    Tokens output;
    size_t scored = 0;
    bool cancelled = false;
    bool ended = false;
  };

  int Draw(int least, int most) { return least + static_cast<int>(random_() % (most - least + 1)); }

  Capacity DrawCapacity() {
    Capacity capacity{.slots = Draw(1, 6), .context = Draw(70, 200), .drafts = Draw(0, 5), .stages = stages_};
    if (recurrent_ && Draw(0, 3) == 0) capacity.drafts = 40;  // Chains in flight then span several pages.
    capacity.chain = 1 + capacity.drafts;
    capacity.rows = capacity.Samples() + (Draw(0, 1) == 0 ? Draw(0, 5) : Draw(0, 150));
    if (!recurrent_ && Draw(0, 5) == 0) capacity.shard = {.ranks = 2, .context_ranks = 2};
    capacity.prefix_caching = recurrent_ || Draw(0, 2) > 0;
    if (capacity.prefix_caching && Draw(0, 1) == 0) {
      capacity.host_pages = Draw(0, 1) == 0 ? Draw(2, 16) : Draw(16, 48);
      capacity.context *= 2;  // So that prompts have several full pages.
    }
    if (recurrent_) {
      capacity.snapshots = Draw(2, 8);
      capacity.host_snapshots = capacity.host_pages > 0 ? Draw(2, 8) : 0;
      capacity.context += Draw(0, 1) * 200;
    }
    capacity.pages = capacity.ContextPages() + Draw(0, 3);
    capacity.exact_rows = Draw(1, 64);
    return capacity;
  }

  SchedulingOptions DrawScheduling() {
    return {.policy = Draw(0, 1) == 0 ? SchedulingPolicy::kPriority : SchedulingPolicy::kFcfs,
            .long_prefill_token_threshold = Draw(0, 3) == 0 ? Draw(1, 40) : 0};
  }

  // A router that follows the events knows what each tier holds.
  void FollowEvents() {
    for (const CacheEvent& event : scheduler_.pool().TakeEvents()) {
      std::set<Prefix>& tier = announced_[event.on_host ? 1 : 0];
      EXPECT_TRUE(event.stored ? tier.insert(event.prefix).second : tier.erase(event.prefix) == 1);
      if (event.stored) texts_[event.prefix] = {event.before, event.text};
    }
    for (const auto& [prefix, text] : texts_) {
      const PagePool::Block* block = scheduler_.pool().Find(text.first, text.second);
      const bool exists = block != nullptr && block->prefix == prefix;
      EXPECT_EQ(announced_[0].contains(prefix), exists && block->page >= 0);
      EXPECT_EQ(announced_[1].contains(prefix), exists && block->host_page >= 0);
    }
  }

  void Submit() {
    Request request{.prompt = Tokens(Draw(1, Draw(0, 2) == 0 || capacity_.host_pages > 0 ? capacity_.context : 64)),
                    .ignore_eos = Draw(0, 1) == 0};
    for (int32_t& token : request.prompt) token = Draw(0, kSimulatedVocabulary - 1);
    const int newest = static_cast<int>(clients_.size()) - 1;
    const int oldest =
        std::max(newest - 1 - std::min(capacity_.host_pages, 16) / 2, 0);  // The cache is too small to keep more.
    if (!clients_.empty() && Draw(0, 2) > 0)
      Continue(clients_[Draw(oldest, std::max(oldest, newest - std::min(capacity_.host_pages, 16) / 4))], request);
    request.max_tokens = Draw(0, 6) == 0 ? 0 : Draw(0, capacity_.context - static_cast<int>(request.prompt.size()));
    if (Draw(0, 3) == 0) request.prompt_logprobs = 0;
    request.priority = Draw(-1, 1);
    const EngineInfo info{.vocabulary = kSimulatedVocabulary,
                          .eos_token_ids = {kSimulatedEos},
                          .max_model_len = capacity_.context,
                          .num_speculative_tokens = capacity_.drafts};
    scheduler_.Add(clients_.size(), Sequence(request, info, clients_.size()));
    clients_.push_back({.request = request});
  }

  // Starts the prompt with an earlier prompt and its answer, as far as that has come.
  void Continue(const Client& earlier, Request& request) {
    Tokens text = earlier.request.prompt;
    text.insert(text.end(), earlier.output.begin(), earlier.output.end());
    if (Draw(0, 2) == 0) text.resize(std::min<size_t>(text.size(), Draw(1, 2) * kPageTokens + Draw(-1, 1)));
    request.prompt.resize(Draw(0, static_cast<int>(request.prompt.size())));
    request.prompt.insert(request.prompt.begin(), text.begin(), text.end());
    request.prompt.resize(std::min<size_t>(request.prompt.size(), capacity_.context));
  }

  void Cancel(RequestId id) {
    clients_[id].cancelled = true;
    scheduler_.Cancel(id);
  }

  // A request may start before an earlier one, but only once that has its slot and its pages.
  void CheckOrder(const Step& step) {
    std::set<RequestId> admitted;
    for (int slot = 0; slot < capacity_.slots; ++slot) {
      if (scheduler_.HasJobIn(slot)) admitted.insert(scheduler_.JobIn(slot).id);
    }
    ever_admitted_.merge(admitted);
    if (scheduling_.policy == SchedulingPolicy::kPriority) return;
    for (const Admission& admission : step.changes.admissions) {
      for (RequestId earlier = 0; earlier < scheduler_.JobIn(admission.slot).id; ++earlier) {
        const Client& client = clients_[earlier];
        EXPECT_TRUE(ever_admitted_.contains(earlier) || client.cancelled || client.request.max_tokens == 0)
            << "It was overtaken.";
      }
    }
  }

  void Launch(const Step& step) {
    int rows = 0;
    int decode_rows = 0;
    for (const Entry& entry : step.entries) {
      rows += entry.rows;
      decode_rows += entry.IsChain() ? entry.rows : 0;
      const int threshold = scheduling_.long_prefill_token_threshold;
      EXPECT_TRUE(entry.IsChain() || threshold == 0 || entry.rows <= threshold);
    }
    EXPECT_LE(rows, capacity_.rows);
    const bool is_promised =
        decode_rows > 0 && decode_rows <= std::min(Scheduler::kExactDecodeRows, capacity_.exact_rows);
    EXPECT_TRUE(!is_promised || rows <= capacity_.exact_rows);
    EXPECT_LE(step.position_bound, capacity_.context);
    EXPECT_TRUE(std::ranges::is_partitioned(step.entries, &Entry::IsChain));

    std::set<int> named_slots;
    std::set<int32_t> named_pages;
    for (const Step& earlier : in_flight_) {
      for (const Entry& entry : earlier.entries) named_slots.insert(entry.slot);
    }
    for (const int slot : named_slots) named_pages.insert(device_.Pages(slot).begin(), device_.Pages(slot).end());
    // A shared page may be named. No row is written there, or else its other holders' outputs would change.
    for (const PageGrant& grant : step.changes.grants) {
      const auto entry = std::ranges::find(step.entries, grant.slot, &Entry::slot);
      const bool shared =
          entry != step.entries.end() && !entry->IsChain() && grant.first * capacity_.PageTokens() < entry->position;
      for (const int32_t page : grant.pages) EXPECT_TRUE(shared || !named_pages.contains(page));
    }
    for (const Admission& admission : step.changes.admissions) EXPECT_FALSE(named_slots.contains(admission.slot));
    in_flight_.push_back(step);
    outcomes_.push_back(device_.Run(step));
  }

  void TakeReport() {
    scheduler_.Observe({Draw(-1, stages_ - 1), Draw(1, 6), Draw(1, 100) / 10.0});
    scheduler_.Absorb(in_flight_.front(), outcomes_.front().front());
    outcomes_.front().pop_front();
    if (!outcomes_.front().empty()) return;
    scheduler_.Retire(in_flight_.front());
    in_flight_.pop_front();
    outcomes_.pop_front();
    scheduler_.CheckIntegrity(in_flight_);
  }

  static void Receive(Client& client, const Update& update) {
    ASSERT_FALSE(client.ended);
    ASSERT_LE(update.accepted_drafts, std::min(update.drafts.size(), update.tokens.size()));
    EXPECT_TRUE(
        std::equal(update.drafts.begin(), update.drafts.begin() + update.accepted_drafts, update.tokens.begin()));
    client.output.insert(client.output.end(), update.tokens.begin(), update.tokens.end());
    for (const Logprobs& logprobs : update.prompt_logprobs) {
      EXPECT_EQ(logprobs.chosen.logprob, static_cast<float>(client.scored));
      EXPECT_EQ(logprobs.chosen.token, client.request.prompt.at(++client.scored));
    }
    if (!update.finish_reason) return;

    client.ended = true;
    Tokens expected = ExpectedOutput(client.request);
    if (update.finish_reason == FinishReason::kCancelled) {
      EXPECT_TRUE(client.cancelled);
      expected.resize(client.output.size());
    } else {
      EXPECT_EQ(client.scored, client.request.prompt_logprobs ? client.request.prompt.size() - 1 : 0);
    }
    EXPECT_EQ(client.output, expected);
  }

  std::mt19937 random_;
  int stages_;
  bool recurrent_;
  Capacity capacity_ = DrawCapacity();
  size_t depth_ = Draw(0, 3);
  SchedulingOptions scheduling_ = DrawScheduling();
  Scheduler scheduler_{capacity_, {.adaptive = depth_ % 2 == 0}, stages_, scheduling_};
  SimulatedDevice device_{capacity_, random_};
  std::deque<Step> in_flight_;
  std::deque<std::deque<std::vector<Outcome>>> outcomes_;  // Each step's reports.
  std::vector<Client> clients_;
  std::set<RequestId> ever_admitted_;
  std::array<std::set<Prefix>, 2> announced_;  // On the device, and in host memory.
  std::map<Prefix, std::pair<Prefix, std::string>> texts_;
};

TEST(Scheduler, KeepsOutputsAndPagesApartInAPipeline) {
  int64_t preemptions = 0;
  int64_t hits = 0;
  int64_t loads = 0;
  int64_t accepted = 0;
  for (unsigned seed = 0; seed < 120 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const EngineStats stats = Simulation(seed, 2 + static_cast<int>(seed % 7)).Run();
    EXPECT_EQ(stats.cache_usage, 0);
    preemptions += stats.preemptions;
    hits += stats.prefix_hits / kPageTokens;
    loads += stats.loaded_pages;
    accepted += stats.accepted_tokens;
  }
  EXPECT_GT(preemptions, 30);
  EXPECT_GT(hits, 30);
  EXPECT_GT(loads, 30);
  EXPECT_GT(accepted, 1000);
}

TEST(Scheduler, GivesEveryRequestItsOwnOutputAndTakesBackEveryPage) {
  int64_t preemptions = 0;
  int64_t hits = 0;
  int64_t loads = 0;
  for (unsigned seed = 0; seed < 120 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const EngineStats stats = Simulation(seed).Run();
    EXPECT_EQ(stats.cache_usage, 0);
    EXPECT_EQ(stats.running + stats.waiting, 0);
    preemptions += stats.preemptions;
    hits += stats.prefix_hits / kPageTokens;
    loads += stats.loaded_pages;
  }
  EXPECT_GT(preemptions, 100);
  EXPECT_GT(hits, 30);
  EXPECT_GT(loads, 30);
}

TEST(Scheduler, StartsARecurrentModelOnlyFromTheRightState) {
  int64_t preemptions = 0;
  int64_t hits = 0;
  int64_t host_hits = 0;
  for (unsigned seed = 0; seed < 150 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const EngineStats stats = Simulation(seed, std::array{1, 1, 2, 5}[seed % 4], /*recurrent=*/true).Run();
    preemptions += stats.preemptions;
    hits += stats.prefix_hits / kPageTokens;
    host_hits += stats.host_hits / kPageTokens;
  }
  EXPECT_GT(preemptions, 100);
  EXPECT_GT(hits, 100);
  EXPECT_GT(host_hits, 30);
}

// Three requests fill the cache, and the oldest is about to outgrow its page.
class Preemption : public testing::Test {
 protected:
  void Add(const Request& request) {
    scheduler_.Add(++last_id_,
                   Sequence(request, {.vocabulary = kSimulatedVocabulary, .max_model_len = capacity_.context}, 0));
  }

  // Returns the slots that the step names.
  Tokens Plan() {
    Tokens slots;
    if (const std::optional<Step> step = scheduler_.Plan()) {
      for (const Entry& entry : in_flight_.emplace_back(*step).entries) slots.push_back(entry.slot);
    }
    scheduler_.CheckIntegrity(in_flight_);
    return slots;
  }

  void FinishOldest() {
    scheduler_.Finish(in_flight_.front(), device_.Run(in_flight_.front()).front());
    in_flight_.pop_front();
  }

  Capacity capacity_{.slots = 3, .rows = 256, .context = 256, .pages = 5};
  std::mt19937 random_;
  SimulatedDevice device_{capacity_, random_};
  Scheduler scheduler_{capacity_};
  std::deque<Step> in_flight_;
  RequestId last_id_ = 0;
};

TEST_F(Preemption, TakesOnlyTheYoungestsPagesOnceNoStepNamesThem) {
  Add({.prompt = Tokens(kPageTokens, 1)});
  Add({.prompt = Tokens(130, 2)});
  Add({.prompt = Tokens(10, 3)});
  EXPECT_EQ(Plan(), (Tokens{0, 1, 2}));
  const Tokens youngests_pages = in_flight_.back().changes.grants.at(2).pages;
  EXPECT_EQ(Plan(), (Tokens{1}));
  FinishOldest();
  EXPECT_EQ(Plan(), (Tokens{0, 1}));
  EXPECT_EQ(in_flight_.back().changes.grants.at(0).pages, youngests_pages);

  const EngineStats stats = scheduler_.Stats();
  EXPECT_EQ(stats.preemptions, 1);
  EXPECT_EQ(stats.running, 2);
  EXPECT_EQ(stats.waiting, 1);
  EXPECT_EQ(stats.cache_usage, 1);
  EXPECT_EQ(stats.generation_tokens, 3);  // The preempted one keeps its token.
}

TEST_F(Preemption, ResumesOnlyOnceAllItsTokensHaveComeBack) {
  Add({.prompt = Tokens(kPageTokens - 1, 1)});
  Add({.prompt = Tokens(130, 2), .max_tokens = 1});
  Add({.prompt = Tokens(10, 3)});
  EXPECT_EQ(Plan(), (Tokens{0, 1, 2}));
  EXPECT_EQ(Plan(), (Tokens{0, 2}));
  EXPECT_EQ(Plan(), Tokens{});
  FinishOldest();  // Now there is room for the youngest, but it still has a step in flight.
  EXPECT_EQ(Plan(), (Tokens{0}));
  FinishOldest();
  ASSERT_EQ(Plan().size(), 2);
  EXPECT_EQ(in_flight_.back().entries[1].rows, 12);
}

TEST(Scheduler, ALongPrefillLeavesAStreamItsTurnsAndIsPassedByAShortPrompt) {
  // With 8 exact rows, each step is split in two.
  for (const auto& [stages, exact_rows] : {std::pair{1, 16}, {4, 16}, {1, 8}, {4, 8}}) {
    const Capacity capacity{
        .slots = 3, .rows = 16, .context = 640, .pages = 20, .stages = stages, .exact_rows = exact_rows};
    std::mt19937 random;
    SimulatedDevice device(capacity, random);
    Scheduler scheduler(capacity);
    for (RequestId id = 0; const int length : {1, 600, 1}) {
      scheduler.Add(id++, Sequence({.prompt = Tokens(length, 1)}, {.max_model_len = capacity.context}, 0));
    }
    std::deque<Step> in_flight;
    std::map<RequestId, int> tokens;
    int steps = 0;
    const auto chunks = [&] { return std::ranges::count(in_flight, false, &Step::split_off); };
    while (!tokens.contains(1)) {
      for (std::optional<Step> step; chunks() < stages && (step = scheduler.Plan());) in_flight.push_back(*step);
      EXPECT_TRUE(chunks() == stages || steps > 30) << "A stage is idle.";
      steps += in_flight.front().split_off ? 0 : 1;
      scheduler.Finish(in_flight.front(), device.Run(in_flight.front()).front());
      in_flight.pop_front();
      for (const Delivery& delivery : scheduler.TakeDeliveries()) ++tokens[delivery.id];
    }
    EXPECT_GE(tokens[0], steps / stages) << "A token for each trip through the stages.";
    EXPECT_GE(tokens[2], tokens[0] - 1);
    EXPECT_LE(steps, CeilDiv(600, capacity.rows - 2));
  }
}

TEST(Scheduler, ARequestThatNeedsTheWholeCacheIsNotStarvedBySmallOnes) {
  constexpr int kSmallTokens = 8;
  constexpr RequestId kLarge = 20;
  const Capacity capacity{.slots = 4, .rows = 256, .context = 256, .pages = 4};
  std::mt19937 random;
  SimulatedDevice device(capacity, random);
  Scheduler scheduler(capacity);
  // One arrives with each step, which is more than can be served.
  RequestId id = 0;
  for (bool answered = false; !answered; ++id) {
    ASSERT_LT(id, (kLarge / capacity.slots + 2) * kSmallTokens) << "Those before it have had time enough.";
    const Request request{.prompt = Tokens(id == kLarge ? 200 : 1, 1), .max_tokens = kSmallTokens};
    scheduler.Add(id, Sequence(request, {.max_model_len = capacity.context}, 0));
    const Step step = scheduler.Plan().value();
    scheduler.Finish(step, device.Run(step).front());
    for (const Delivery& delivery : scheduler.TakeDeliveries()) answered = answered || delivery.id == kLarge;
  }
}

}  // namespace
}  // namespace winnow::test
