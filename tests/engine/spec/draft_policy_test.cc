// How one rank's draft depth follows its load.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <random>
#include <set>
#include <thread>

#include "engine/executor/step_masks.h"
#include "engine/harness.h"
#include "engine/scheduler/scheduler.h"
#include "engine/spec/draft_policy.h"
#include "engine/watched_device.h"
#include "support/devices.h"

namespace winnow::test {
namespace {

constexpr int kDrafts = 3;

// The depth of most steps, with the published acceptance. A step reads its weights once, until its arithmetic takes
// longer.
int UsualDepth(DraftPolicy& policy, int sequences) {
  constexpr std::array<double, kDrafts> kSurvival{0.84, 0.66, 0.49};
  const auto step_ms = [](int rows) { return std::max(10.0, 0.1 * rows); };
  std::mt19937 random;
  std::array<int, 1 + kDrafts> steps{};
  policy.Observe({Timing::kDraftPass, 1, step_ms(1) / 20});  // After a prefill.
  for (int step = 0, verified = kDrafts; step < 200; ++step) {
    const int depth = policy.Choose(sequences).depth;
    ++steps.at(depth);
    const int rows = sequences * (1 + verified);
    const double pass_ms = step_ms(sequences) / 20;
    if (verified == kDrafts && depth == kDrafts) {
      policy.Observe({0, rows, step_ms(rows) + depth * pass_ms, depth});
    } else {
      policy.Observe({0, rows, step_ms(rows)});
      if (depth > 0) policy.Observe({Timing::kDraftPass, sequences, pass_ms});
    }
    for (int i = 0; i < sequences; ++i) {
      const double luck = static_cast<double>(random()) * 0x1p-32;
      const auto accepted = static_cast<int>(std::ranges::count_if(kSurvival, [&](double x) { return luck < x; }));
      policy.Observe(Update{.drafts = Tokens(verified), .accepted_drafts = std::min(accepted, verified)});
    }
    verified = depth;
  }
  EXPECT_GE(std::ranges::max(steps), 170) << sequences << " sequences";
  return static_cast<int>(std::ranges::max_element(steps) - steps.begin());
}

TEST(DepthPolicy, ALoneSequencePaysForTheExpertsThatItsDraftsMiss) {
  const auto depth = [](bool costly_rows, double row_ms) {
    DraftPolicy policy({}, kDrafts, /*stages=*/1, /*lanes=*/1, costly_rows);
    policy.Observe({Timing::kDraftPass, 1, 2});
    for (int rows = 1; rows <= 1 + kDrafts; ++rows) policy.Observe({0, rows, 50 + row_ms * (rows - 1)});
    for (int i = 0; i < 100; ++i)
      policy.Observe(Update{.drafts = Tokens(kDrafts), .accepted_drafts = i % 4 == 0 ? kDrafts : 1});
    return policy.Choose(1).depth;
  };
  EXPECT_EQ(depth(false, 50), kDrafts);
  EXPECT_EQ(depth(true, 50), 0);
  EXPECT_EQ(depth(true, 20), 1);
  EXPECT_EQ(depth(true, 1), kDrafts);
}

TEST(DepthPolicy, FallsAsLoadRisesAndComesBack) {
  DraftPolicy policy({}, kDrafts, /*stages=*/1, /*lanes=*/1);
  for (const auto& [sequences, best] : {std::pair{1, 3}, {8, 3}, {50, 1}, {400, 0}, {8, 3}}) {
    EXPECT_EQ(UsualDepth(policy, sequences), best) << sequences << " sequences";
  }
  DraftPolicy pinned({.adaptive = false}, kDrafts, /*stages=*/1, /*lanes=*/1);
  EXPECT_EQ(UsualDepth(pinned, 400), kDrafts);
}

// Milliseconds a token, at costs like those of a tensor-parallel rank of GLM-5.2. Each draft stands with this chance.
double LoneTokenTime(DraftPolicy& policy, double chance, int tokens) {
  constexpr double kPassMs = 0.3;
  std::mt19937 random;
  policy.Observe({Timing::kDraftPass, 1, kPassMs});  // After a prefill.
  double total = 0;
  int made = 0;
  for (int verified = kDrafts; made < tokens;) {
    const int depth = policy.Choose(1).depth;
    const double step_ms = 4 + 0.9 * verified;
    policy.Observe({0, 1 + verified, step_ms});
    if (depth > 0) policy.Observe({Timing::kDraftPass, 1, kPassMs});
    int accepted = 0;
    while (accepted < verified && static_cast<double>(random()) * 0x1p-32 < chance) ++accepted;
    policy.Observe(Update{.drafts = Tokens(verified), .accepted_drafts = accepted});
    total += step_ms + depth * kPassMs;
    made += 1 + accepted;
    verified = depth;
  }
  return total / made;
}

TEST(DepthPolicy, ALoneSequenceLosesLittleAtAnyAcceptance) {
  for (const double chance : {0.0, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85}) {
    DraftPolicy policy({}, kDrafts, /*stages=*/1, /*lanes=*/1);
    DraftPolicy pinned({.adaptive = false}, kDrafts, /*stages=*/1, /*lanes=*/1);
    const double best = std::min(4.0, LoneTokenTime(pinned, chance, 500));
    EXPECT_LT(LoneTokenTime(policy, chance, 500), 1.05 * best) << chance;
  }
}

TEST(DepthPolicy, ALoneSequenceDraftsAgainOnceDraftsStand) {
  DraftPolicy policy({}, kDrafts, /*stages=*/1, /*lanes=*/1);
  LoneTokenTime(policy, 0, 2000);
  LoneTokenTime(policy, 0.85, 500);
  EXPECT_EQ(policy.Choose(1).depth, kDrafts);
}

TEST(DepthPolicy, ALoneSequenceDoesNotPayForThoseBeforeIt) {
  DraftPolicy policy({}, kDrafts, /*stages=*/1, /*lanes=*/1);
  LoneTokenTime(policy, 0, 10);
  for (int i = 0; i < 1000; ++i) policy.Observe(Update{.drafts = Tokens(kDrafts)});
  EXPECT_EQ(policy.Choose(1).depth, 0);
  policy.Observe(Update{.finish_reason = FinishReason::kStop});
  EXPECT_EQ(policy.Choose(1).depth, kDrafts);
}

// Allows everything. Its masks after the first wait until it is opened.
class Gated : public MaskSource {
 public:
  void Allow(std::span<const int32_t> output, std::span<const int32_t> /*drafts*/, std::span<uint32_t> mask) override {
    if (!output.empty()) open.wait(false);
    std::ranges::fill(mask, ~0U);
  }

  std::atomic<bool> open = false;
};

TEST(DepthPolicy, AWithdrawnChainKeepsItsLengthWhenTheDepthFalls) {
  Scheduler scheduler({.slots = 2, .rows = 16, .context = 64, .pages = 2, .chain = 1 + kDrafts, .drafts = kDrafts});
  const EngineInfo info{.vocabulary = 2, .max_model_len = 64, .num_speculative_tokens = kDrafts};
  const auto gate = std::make_shared<Gated>();
  scheduler.Add(0, Sequence({.prompt = {1}, .mask_source = gate}, info, 0));
  scheduler.Add(1, Sequence({.prompt = {1}}, info, 0));
  const Outcome drafted{.tokens = {1}, .drafts = Tokens(kDrafts, 0)};
  scheduler.Finish(scheduler.Plan().value(), {drafted, drafted});

  scheduler.Observe({.rows = 2, .milliseconds = 1});
  scheduler.Observe({.stage = Timing::kDraftPass, .rows = 2, .milliseconds = 100});
  const Step step = scheduler.Plan().value();
  EXPECT_EQ(step.draft_plan.depth, 0);
  EXPECT_EQ(CollectMasks(step, scheduler).index.at(0), Masks::kLate);
  scheduler.Finish(step, {{}, {.tokens = {1}}});

  scheduler.Cancel(1);
  gate->open = true;
  gate->open.notify_all();
  std::optional<Step> next;
  while (!(next = scheduler.Plan())) std::this_thread::yield();
  EXPECT_EQ(next->entries.at(0).rows, 1 + kDrafts);
}

// Its clock tells random times.
class ErraticDevice : public WatchedDevice {
 public:
  using WatchedDevice::WatchedDevice;

  std::unique_ptr<Event> CreateEvent() override {
    return std::make_unique<Erratic>(WatchedDevice::CreateEvent(), random_);
  }

 private:
  class Erratic : public Event {
   public:
    Erratic(std::unique_ptr<Event> real, std::mt19937& random) : real_(std::move(real)), random_(random) {}
    void Record() override { real_->Record(); }
    void Wait() override { real_->Wait(); }
    double MillisecondsSince(const Event& /*earlier*/) const override { return 1 + random_() % 100; }

   private:
    std::unique_ptr<Event> real_;
    std::mt19937& random_;
  };

  std::mt19937 random_;
};

// Forbids the even tokens. Some masks take so long that their chain is withdrawn from its step.
class Tardy : public MaskSource {
 public:
  void Allow(std::span<const int32_t> output, std::span<const int32_t> drafts, std::span<uint32_t> mask) override {
    if (drafts.empty() && output.size() % 3 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(6));
    std::ranges::fill(mask, 0xAAAAAAAA);
  }
};

class Depth : public OnEachDevice {};
WINNOW_TEST_ON_EACH_DEVICE(Depth);

TEST_P(Depth, ChangesOnOneRankAndChangesNoBit) {
  constexpr int kRequests = 9;
  std::vector<Request> requests;
  requests.reserve(kRequests);
  for (int i = 0; i < kRequests; ++i) {
    requests.push_back({.prompt = i % 2 == 0 ? StoryPrompt(i) : NoisyPrompt(i, 15 * i),
                        .sampling = {.temperature = 1, .frequency_penalty = i % 3 == 0 ? 1.0F : 0.0F},
                        .seed = i,
                        .max_tokens = 20 + 4 * i,
                        .ignore_eos = true,
                        .logprobs = 1,
                        .mask_source = i == 2 ? std::make_shared<Tardy>() : nullptr});
  }
  Engine plain(TinyOptions(GetParam()));
  EngineOptions options = TinyOptions(GetParam(), kDrafts);
  options.speculation.adaptive = true;
  Engine engine(options, std::make_unique<ErraticDevice>(GetParam()));
  const std::vector<Completion> completions = Generate(engine, requests);
  ExpectSameResults(completions, Generate(plain, requests));

  std::set<size_t> depths;
  for (const Completion& completion : completions) {
    // The first update has no drafts, and the last few may have lost some to the limit.
    for (size_t i = 1; i + kDrafts < completion.updates.size(); ++i) depths.insert(completion.updates[i].drafts.size());
  }
  EXPECT_GE(depths.size(), 2);
  EXPECT_GT(engine.Stats().accepted_tokens, 0);
}

}  // namespace
}  // namespace winnow::test
