// Projects a team's coding agents on GLM-5.2-FP8 and eight H200s. The planner and the scheduler are the real ones.
// Steps only take time, in a simulated clock, as much as agent_step_times.py measured: see docs/performance.md.
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "base/file.h"
#include "base/random.h"
#include "engine/executor/pipeline_stage.h"
#include "engine/plan/memory_plan.h"
#include "engine/scheduler/scheduler.h"

namespace winnow {
namespace {

constexpr int kGpus = 8;
constexpr int kConversations = 30;
constexpr int kSystemTokens = 12'000;  // All conversations share these.
constexpr int kLongest = 100'000;

// What is assumed of the machine. Rates are in bytes a millisecond, for each GPU.
constexpr double kCollectiveMs = 0.0065;
constexpr double kNvlinkRate = 360e6;
constexpr double kBusRate = 25e6;  // While all eight use the host's memory.
constexpr double kHopMs = 0.1;
constexpr double kHeadMs = 0.445;

// A layer's milliseconds, which are linear between and beyond the measurements.
class LayerTimes {
 public:
  explicit LayerTimes(const nlohmann::json& table)
      : rows_(table.at("rows")), positions_(table.at("positions")), milliseconds_(table.at("ms")) {}

  double At(int rows, double position) const {
    const size_t upper = std::lower_bound(rows_.begin() + 1, rows_.end() - 1, rows) - rows_.begin();
    const double share = (rows - rows_[upper - 1]) / (rows_[upper] - rows_[upper - 1]);
    const auto of = [&](const std::vector<double>& line) { return std::lerp(line[upper - 1], line[upper], share); };
    return std::lerp(of(milliseconds_[0]), of(milliseconds_[1]),
                     (position - positions_[0]) / (positions_[1] - positions_[0]));
  }

 private:
  std::vector<double> rows_;
  std::vector<double> positions_;
  std::vector<std::vector<double>> milliseconds_;
};

// Stages take steps in order, so a step's whole way is known when it sets out.
class Machine {
 public:
  Machine(const MemoryPlan& plan, const nlohmann::json& times)
      : plan_(plan), decode_(times.at("decode")), prefill_(times.at("prefill")), free_at_(plan.capacity.stages) {}

  // Returns when it ends. Every token that is sampled is 1.
  std::pair<double, Report> Run(const Step& step, double decode_position, double now) {
    const int rows = StepSize::Of(step).rows;
    const double layer = LayerMs(step, decode_position) + LinkMs(step);
    Report report;
    for (int stage = 0; stage < plan_.capacity.stages; ++stage) {
      const LayerRange layers = plan_.StageLayers(stage);
      const double head = stage + 1 == plan_.capacity.stages ? kHeadMs / plan_.capacity.shard.ranks : 0;
      const double cost = (layers.end - layers.begin) * layer + head;
      now = std::max(now + (stage > 0 ? kHopMs : 0), free_at_[stage]) + SwapMs(step.changes.swaps.awaited);
      free_at_[stage] = now + std::max(cost, SwapMs(step.changes.swaps.background));
      now += cost;
      report.timings.push_back(
          {.stage = stage, .rows = rows, .milliseconds = cost, .prefill_position = step.PrefillPosition()});
    }
    for (const Entry& entry : step.entries)
      report.outcomes.push_back({.tokens = std::vector<int32_t>(entry.samples, 1)});
    return {now, report};
  }

 private:
  // A step of few rows, of whatever kind, takes at least as long as one that decodes so many.
  double LayerMs(const Step& step, double decode_position) const {
    const int rows = StepSize::Of(step).rows;
    if (step.IsDecodeOnly()) return decode_.At(rows, decode_position);
    return std::max(prefill_.At(rows, step.PrefillPosition()), decode_.At(std::min(rows, kConversations), 0));
  }

  // See docs/parallelism.md for the bytes. LL packets double them.
  double LinkMs(const Step& step) const {
    const Shard& shard = plan_.capacity.shard;
    if (shard.ranks == 1) return 0;
    const int rows = StepSize::Of(step).rows;
    const bool is_large = rows > kMaxExactRows;
    double bytes = rows * (is_large ? 43'008.0 + 15'232 : 2 * 43'008.0);
    double collectives = is_large ? 4 : 2;
    if (shard.context_ranks > 1) {
      double keys = 0;
      for (const Entry& entry : step.entries) keys += entry.position + entry.rows;
      bytes += is_large ? keys * 603 : 2 * rows * (122'080 + 114'688 / 4.0);
      collectives += is_large ? 1.25 : 2.25;
    }
    return collectives * kCollectiveMs + bytes / kNvlinkRate;
  }

  // The ranks take turns to store, beside their loads.
  double SwapMs(const std::vector<PageSwap>& swaps) const {
    const auto loads =
        static_cast<double>(std::ranges::count_if(swaps, [](const PageSwap& swap) { return swap.load_from >= 0; }));
    return std::max(loads, static_cast<double>(swaps.size()) / kGpus) * static_cast<double>(plan_.ranks[0].page) /
           kBusRate;
  }

  const MemoryPlan& plan_;
  LayerTimes decode_;
  LayerTimes prefill_;
  std::vector<double> free_at_;
};

// In each turn a tool's output of 200 to 5,000 tokens is answered with 100 to 500, and the next follows 1 to 20 s
// later.
struct Conversation {
  int Draw(int least, int most) { return least + static_cast<int>(RandomBits(key, draws++) % (most - least + 1)); }

  Request NextTurn() {
    for (int left = Draw(200, 5000); left > 0; --left) text.push_back(Draw(2, 100'000));
    return {.prompt = text, .max_tokens = Draw(100, 500)};
  }

  uint64_t key = 0;
  uint32_t draws = 0;
  std::vector<int32_t> text = std::vector<int32_t>(kSystemTokens, 2);
  double asked_at = 0;
  double answered_at = -1;  // When the last token came, or -1 before the first.
};

class Replay {
 public:
  Replay(const MemoryPlan& plan, const nlohmann::json& times)
      : plan_(plan), machine_(plan, times), scheduler_(plan.capacity, {}, plan.capacity.stages) {
    for (uint64_t i = 0; i < kConversations; ++i)
      due_.emplace(conversations_.emplace_back(Conversation{.key = i}).Draw(0, 60'000), i);
  }

  void Run() {
    while (!due_.empty() || !scheduler_.IsIdle()) {
      Launch();
      const bool arrives = !due_.empty() && (reports_.empty() || due_.begin()->first < reports_.front().first);
      arrives ? Submit() : Finish();
    }
  }

  void Show(const std::string& name) {
    std::ranges::sort(first_tokens_);
    const auto seconds = [&](size_t percent) { return first_tokens_[first_tokens_.size() * percent / 100] / 1e3; };
    const EngineStats stats = scheduler_.Stats();
    fmt::print(
        "{:<34}{:>10}{:>9.1f}%{:>9.2f}{:>9.2f}{:>11.1f}{:>9.1f}\n", name, plan_.CacheTokens(),
        100 * static_cast<double>(stats.prefix_hits + stats.host_hits) / static_cast<double>(stats.prefix_queries),
        seconds(50), seconds(99), 1e3 * static_cast<double>(stats.generation_tokens) / decode_ms_, now_ / 60e3);
  }

 private:
  void Submit() {
    const auto turn = due_.extract(due_.begin());
    Conversation& conversation = conversations_[turn.mapped()];
    now_ = conversation.asked_at = std::max(now_, turn.key());
    conversation.answered_at = -1;
    scheduler_.Add(++turns_ * kConversations + turn.mapped(), Sequence(conversation.NextTurn(), {}, 0));
  }

  // A single stage runs one step at a time.
  void Launch() {
    while (plan_.capacity.stages > 1 || in_flight_.empty()) {
      const std::optional<Step> step = scheduler_.Plan();
      if (!step) return;
      double positions = 0;
      for (const Entry& entry : step->entries) positions += scheduler_.JobIn(entry.slot).sequence.Length();
      reports_.push_back(machine_.Run(*step, positions / static_cast<double>(step->entries.size()), now_));
      in_flight_.push_back(*step);
    }
  }

  void Finish() {
    auto [time, report] = std::move(reports_.at(0));
    now_ = time;
    for (const Timing& timing : report.timings) scheduler_.Observe(timing);
    scheduler_.Finish(in_flight_.front(), std::move(report.outcomes));
    reports_.pop_front();
    in_flight_.pop_front();
    for (const auto& [id, update] : scheduler_.TakeDeliveries()) {
      Conversation& conversation = conversations_[id % kConversations];
      const double last = std::exchange(conversation.answered_at, now_);
      last < 0 ? first_tokens_.push_back(now_ - conversation.asked_at) : static_cast<void>(decode_ms_ += now_ - last);
      conversation.text.insert(conversation.text.end(), update.tokens.begin(), update.tokens.end());
      if (update.finish_reason && conversation.text.size() < kLongest) {
        due_.emplace(now_ + conversation.Draw(1000, 20'000), id % kConversations);
      }
    }
  }

  const MemoryPlan& plan_;
  Machine machine_;
  Scheduler scheduler_;
  std::vector<Conversation> conversations_;
  std::multimap<double, uint64_t> due_;  // The conversations that are between turns, by when their next comes.
  std::deque<Step> in_flight_;
  std::deque<std::pair<double, Report>> reports_;  // Theirs, with the times.
  double now_ = 0;
  uint64_t turns_ = 0;
  std::vector<double> first_tokens_;
  double decode_ms_ = 0;
};

void Project(const std::string& name, const std::string& layout, EngineOptions options) {
  static const Checkpoint kCheckpoint("bench/glm-5.2-fp8", LoadFormat::kDummy);
  static const auto kTimes = nlohmann::json::parse(ReadTextFile("bench/agent_step_times.json"));
  std::vector<std::unique_ptr<DeviceSpec>> gpus(kGpus);
  std::vector<const DeviceSpec*> devices(kGpus);
  for (int i = 0; i < kGpus; ++i) devices[i] = (gpus[i] = DescribeGpu(size_t{139} << 30, 90)).get();
  options.kv_cache_dtype = CacheFormat::kFp8;
  const MemoryPlan plan = PlanMemory(options, kCheckpoint, devices);
  Replay replay(plan, kTimes.at(layout));
  replay.Run();
  replay.Show(name);
}

}  // namespace
}  // namespace winnow

// Run it from the repository's root.
int main() try {
  fmt::print("{:<34}{:>10}{:>10}{:>9}{:>9}{:>11}{:>9}\n", "", "On GPUs", "Hit rate", "TTFT, s", "P99, s", "Tokens/s",
             "Minutes");
  winnow::Project("-tp 8", "tp", {.tensor_parallel_size = 8});
  winnow::Project("-tp 8 -dcp 8", "dcp", {.tensor_parallel_size = 8, .decode_context_parallel_size = 8});
  winnow::Project("-tp 8 --kv-offloading-size 256", "tp",
                  {.tensor_parallel_size = 8, .kv_offloading_bytes = size_t{256} << 30});
  winnow::Project("-pp 8", "pp", {.pipeline_parallel_size = 8});
} catch (const std::exception& error) {
  fmt::print(stderr, "error: {}\n", error.what());
  return 1;
}
