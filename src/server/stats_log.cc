#include "server/stats_log.h"

#include <fmt/format.h>

#include <string>
#include <utility>
#include <vector>

#include "base/log.h"

namespace winnow {
namespace {

// What the counters have gained in some time.
struct Change {
  const EngineStats& before;
  const EngineStats& now;
  double seconds;

  double Of(int64_t EngineStats::* counter) const { return static_cast<double>(now.*counter - before.*counter); }
  double Rate(int64_t EngineStats::* counter) const { return Of(counter) / seconds; }
};

double Ratio(double part, double whole) { return whole > 0 ? part / whole : 0; }

void LogThroughput(const Change& change, const EngineInfo& info) {
  const EngineStats& now = change.now;
  std::string line = fmt::format(
      "Engine 000: Avg prompt throughput: {:.1f} tokens/s, Avg generation throughput: {:.1f} tokens/s, Running: {} "
      "reqs, Waiting: {} reqs",
      change.Rate(&EngineStats::prefilled_tokens), change.Rate(&EngineStats::generation_tokens), now.running,
      now.waiting);
  if (const double count = change.Of(&EngineStats::preemptions); count > 0)
    line += fmt::format(", Preemptions: {}", count);
  line += fmt::format(", GPU KV cache usage: {:.1f}%, Prefix cache hit rate: {:.1f}%", 100 * now.cache_usage,
                      100 * Ratio(static_cast<double>(now.prefix_hits), static_cast<double>(now.prefix_queries)));
  if (info.host_pages > 0) {
    const auto missed = static_cast<double>(now.prefix_queries - now.prefix_hits);
    line += fmt::format(", External prefix cache hit rate: {:.1f}%",
                        100 * Ratio(static_cast<double>(now.host_hits), missed));
  }
  if (info.offloads) {
    line += fmt::format(", Expert cache hit rate: {:.1f}%", 100 * (now.experts - change.before.experts).HitRate());
  }
  LogInfo("{}", line);
}

void LogAcceptance(const Change& change) {
  const double rounds = change.Of(&EngineStats::drafts);
  const double accepted = change.Of(&EngineStats::accepted_tokens);
  const double drafted = change.Of(&EngineStats::draft_tokens);
  if (rounds == 0) return;
  std::vector<double> by_position(change.now.accepted_per_position.size());
  for (size_t i = 0; i < by_position.size(); ++i) {
    by_position[i] =
        static_cast<double>(change.now.accepted_per_position[i] - change.before.accepted_per_position[i]) / rounds;
  }
  LogInfo(
      "SpecDecoding metrics: Mean acceptance length: {:.2f}, Accepted throughput: {:.2f} tokens/s, Drafted throughput: "
      "{:.2f} tokens/s, Accepted: {} tokens, Drafted: {} tokens, Per-position acceptance rate: {:.3f}, Avg Draft "
      "acceptance rate: {:.1f}%",
      1 + accepted / rounds, accepted / change.seconds, drafted / change.seconds, accepted, drafted,
      fmt::join(by_position, ", "), 100 * Ratio(accepted, drafted));
}

}  // namespace

void StatsLog::Tick() {
  const Clock::time_point time = Clock::now();
  if (time - since_ < interval_) return;
  const EngineStats now = engine_.Stats();
  const Change change{before_, now, Seconds(time - std::exchange(since_, time))};
  const bool is_idle = now.running + now.waiting == 0 && now.step_rows == before_.step_rows &&
                       now.generation_tokens == before_.generation_tokens;
  if (!std::exchange(was_idle_, is_idle) || !is_idle) {
    LogThroughput(change, engine_.info());
    LogAcceptance(change);
  }
  before_ = now;
}

}  // namespace winnow
