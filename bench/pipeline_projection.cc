// Projects GLM-5.2 Int4-Int8Mix on eight H200s. The planner, the scheduler, its policy and the draft tracker are the
// real ones. The stages only take time, in a simulated clock, as much as `bench step` measured: see
// docs/performance.md.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <random>
#include <string>
#include <utility>

#include "engine/executor/pipeline_stage.h"
#include "engine/plan/memory_plan.h"
#include "engine/scheduler/scheduler.h"
#include "engine/spec/draft_tracker.h"

namespace winnow {
namespace {

constexpr int kStages = 8;
constexpr int kMaxDrafts = 7;
constexpr double kHopMs = 0.1;
constexpr double kHeadMs = 0.445;  // With sampling.
// Each step keeps the draft layer's cache up, at any depth. That reads about 170 MB, here at a layer's bandwidth.
constexpr double kDraftCacheMs = 0.05;

// The chance that all drafts up to this one are accepted.
using Survival = std::array<double, kMaxDrafts>;
constexpr Survival kPublished{0.84, 0.66, 0.49, 0.34, 0.28, 0.17, 0.13};
constexpr Survival kNever{};
constexpr Survival kAlways{1, 1, 1, 1, 1, 1, 1};

// Between and beyond the measurements, time is linear in the experts that the rows choose.
double LayerMs(int rows) {
  constexpr auto kTenLayers = std::to_array<std::pair<int, double>>(
      {{1, 1.165}, {2, 1.632}, {3, 2.070}, {4, 2.510}, {6, 3.413}, {16, 6.662}, {64, 14.107}});
  const auto experts = [](int count) { return 1 - std::pow(1 - 8.0 / 256, count); };
  size_t upper = 1;
  while (upper + 1 < kTenLayers.size() && kTenLayers[upper].first < rows) ++upper;
  const auto [low_rows, low] = kTenLayers[upper - 1];
  const auto [high_rows, high] = kTenLayers[upper];
  return std::lerp(low, high, (experts(rows) - experts(low_rows)) / (experts(high_rows) - experts(low_rows))) / 10;
}

// The draft layer's experts have 8 bits, not 4. One row takes as long as in a layer of FP8, and more rows are charged
// for all their bytes twice.
double DraftLayerMs(int rows) { return 0.565 / 4 + 2 * (LayerMs(rows) - LayerMs(1)); }

MemoryPlan PlanFor(int drafts, const SpeculationOptions& options) {
  static const Checkpoint kCheckpoint("bench/glm-5.2-int4-int8mix", LoadFormat::kDummy);
  const auto gpu = DescribeGpu((size_t{140} << 30) * kStages, 90);
  return PlanMemory({.max_model_len = 8192,
                     .max_num_seqs = 64,
                     .num_speculative_tokens = drafts,
                     .speculation = {.method = options.method, .lookup = options.lookup}},
                    kCheckpoint, std::vector<const DeviceSpec*>(kStages, gpu.get()));
}

// Every token of the text is 1, and a wrong draft is 0. So to a lookup it is one long copied passage.
class PacedPipeline {
 public:
  PacedPipeline(const MemoryPlan& plan, const Survival& survival)
      : plan_(plan), survival_(survival), draft_tracker_(plan.capacity), chains_(plan.capacity.slots) {}

  // Stages take steps in order, so a step's whole way is known when it sets out.
  void Launch(Step step, double now) {
    const StepSize size = StepSize::Of(step);
    Report report = EmptyReport(step);
    draft_tracker_.DropStale(step);
    const double ending = kHeadMs + (plan_.capacity.Drafting().mtp_layer ? kDraftCacheMs : 0);
    for (int stage = 0; stage < kStages; ++stage) {
      const LayerRange layers = plan_.ranks[stage].layers;
      const bool last = stage == kStages - 1;
      const bool skipped = last && std::ranges::all_of(step.entries, [](const Entry& entry) { return entry.slot < 0; });
      const double cost = skipped ? 0 : (layers.end - layers.begin) * LayerMs(size.rows) + (last ? ending : 0);
      now = free_at_[stage] = std::max(now + kHopMs, free_at_[stage]) + cost;
      if (!skipped) report.timings.push_back({stage, size.rows, cost});
    }

    for (size_t i = 0; i < step.entries.size(); ++i) report.outcomes[i].tokens = Sample(step.entries[i]);
    const int passes = draft_tracker_.Accept(step, report.outcomes);
    for (size_t i = 0; i < step.entries.size(); ++i) {
      for (const int32_t draft : report.outcomes[i].drafts) chains_[step.entries[i].slot].drafts.push_back(draft);
    }
    for (int pass = 0; pass < passes; ++pass) {
      if (step.draft_plan.waves) reports.emplace_back(free_at_.back(), std::exchange(report, EmptyReport(step)));
      std::vector<int32_t> drafts;
      drafts.reserve(step.entries.size());
      for (const Entry& entry : step.entries) drafts.push_back(entry.slot < 0 ? 0 : Draft(chains_[entry.slot], pass));
      draft_tracker_.Extend(step, pass, drafts, report.outcomes);
      const double cost = DraftLayerMs(size.runs) + kHeadMs;
      free_at_.back() += cost;
      report.timings.push_back({Timing::kDraftPass, size.runs, cost});
    }
    report.last = true;
    reports.emplace_back(free_at_.back(), std::move(report));
  }

  std::deque<std::pair<double, Report>> reports;  // With their times.

 private:
  struct Chain {
    std::vector<int32_t> drafts;
    int confirmed = 0;  // Drafts since it started.
  };

  static Report EmptyReport(const Step& step) { return {.outcomes = std::vector<Outcome>(step.entries.size())}; }

  std::vector<int32_t> Sample(const Entry& entry) {
    if (entry.slot < 0) return {};
    std::vector<int32_t> tokens(
        entry.IsChain() ? std::ranges::find(entry.chain_tokens, 0) - entry.chain_tokens.begin() : 1, 1);
    Chain& chain = chains_[entry.slot];
    const bool goes_on = std::ranges::mismatch(chain.drafts, tokens).in2 == tokens.end();
    chain.confirmed = goes_on ? chain.confirmed + static_cast<int>(tokens.size()) : 0;
    ConsumeDrafts(chain.drafts, tokens);
    return tokens;
  }

  // Past the last rate, drafts are as good as the last.
  int32_t Draft(Chain& chain, int pass) {
    if (pass == std::ssize(chain.drafts)) {
      const int place = std::min(chain.confirmed + pass, kMaxDrafts - 1);
      const double reached = place == 0 ? 1 : survival_[place - 1];
      chain.drafts.push_back(static_cast<double>(random_()) * 0x1p-32 * reached < survival_[place] ? 1 : 0);
    }
    return chain.drafts.at(pass);
  }

  const MemoryPlan& plan_;
  Survival survival_;
  DraftTracker draft_tracker_;
  std::vector<Chain> chains_;
  std::array<double, kStages> free_at_{};
  std::mt19937 random_;
};

// Of all the requests together, until they have 2,000 tokens, and at least 200 each. Learning is included.
double TokensPerSecond(int requests, int drafts, const Survival& survival, const SpeculationOptions& options = {}) {
  const MemoryPlan plan = PlanFor(drafts, options);
  const EngineInfo info{.vocabulary = 2, .max_model_len = plan.capacity.context, .num_speculative_tokens = drafts};
  Scheduler scheduler(plan.capacity, options, kStages);
  for (int id = 0; id < requests; ++id) scheduler.Add(id, Sequence({.prompt = {1}}, info, 0));

  PacedPipeline pipeline(plan, survival);
  std::deque<Step> in_flight;
  double now = 0;
  int64_t tokens = 0;
  while (tokens < std::max(2000, 200 * requests)) {
    while (const std::optional<Step> step = scheduler.Plan()) pipeline.Launch(in_flight.emplace_back(*step), now);
    auto [time, report] = std::move(pipeline.reports.at(0));
    pipeline.reports.pop_front();
    now = time;
    for (const Timing& timing : report.timings) scheduler.Observe(timing);
    scheduler.Absorb(in_flight.front(), std::move(report.outcomes));
    if (report.last) {
      scheduler.Retire(in_flight.front());
      in_flight.pop_front();
    }
    for (const Delivery& delivery : scheduler.TakeDeliveries()) tokens += std::ssize(delivery.update.tokens);
  }
  return static_cast<double>(tokens) / now * 1e3;
}

void Show(const std::string& name, double rate) { fmt::print("{:<60}{:>7.0f} tokens/s\n", name, rate); }

void ShowOneRequest() {
  Show("1 request, no drafts", TokensPerSecond(1, 0, kNever));
  for (int drafts = 1; drafts <= 5; ++drafts) {
    Show(fmt::format("1 request, {} drafts verified together", drafts),
         TokensPerSecond(1, drafts, kPublished, {.adaptive = false, .waves = false}));
  }
  Show("1 request, up to 7 drafts", TokensPerSecond(1, kMaxDrafts, kPublished));
  Show("1 request, up to 7 drafts, all accepted", TokensPerSecond(1, kMaxDrafts, kAlways));
  Show("1 request, up to 7 drafts, none accepted", TokensPerSecond(1, kMaxDrafts, kNever));
  Show("1 request that copies, up to 7 lookup drafts",
       TokensPerSecond(1, kMaxDrafts, kNever, {.method = DraftMethod::kNgram, .lookup = {5, 5}}));
  Show("1 request that copies, up to 7 lookup or MTP drafts",
       TokensPerSecond(1, kMaxDrafts, kPublished, {.lookup = {5, 5}}));
}

void ShowLoad(int requests) {
  Show(fmt::format("{} requests, no drafts", requests), TokensPerSecond(requests, 0, kNever));
  Show(fmt::format("{} requests, up to 7 drafts", requests), TokensPerSecond(requests, kMaxDrafts, kPublished));
  Show(fmt::format("{} requests, up to 7 drafts, none accepted", requests),
       TokensPerSecond(requests, kMaxDrafts, kNever));
}

}  // namespace
}  // namespace winnow

// Run it from the repository's root.
int main() {
  winnow::ShowOneRequest();
  for (const int requests : {2, 4, 8, 64}) winnow::ShowLoad(requests);
}
