#include "server/web/status.h"

#include <nlohmann/json.hpp>

namespace winnow {
namespace {

double Time(Clock::time_point time) { return Seconds(time.time_since_epoch()); }

Json DescribeRanks(const EngineInfo& info) {
  Json ranks = Json::array();
  for (const RankPlan& rank : info.ranks) {
    ranks.push_back({{"device", rank.device},
                     {"stage", ranks.size() / rank.shard.ranks},
                     {"first_layer", rank.layers.begin},
                     {"layer_count", rank.layers.end - rank.layers.begin},
                     {"weight_bytes", rank.weights},
                     {"cache_bytes", rank.cache + rank.states + rank.expert_cache},
                     {"total_bytes", rank.Total()},
                     {"budget_bytes", rank.budget}});
  }
  return ranks;
}

Json DescribeSteps(const EngineStats& stats) {
  Json steps = Json::array();
  for (const StepTrace& step : stats.latest_steps) {
    steps.push_back({{"start", Time(step.start)},
                     {"end", Time(step.end)},
                     {"prefill_rows", step.prefill_rows},
                     {"tokens", step.tokens}});
  }
  return steps;
}

}  // namespace

HttpResponse DescribeStatus(ServedModel& model) {
  const EngineStats stats = model.engine().Stats();
  return {.body = DumpJson({{"model", model.names().front()},
                            {"time", Time(Clock::now())},
                            {"running", stats.running},
                            {"waiting", stats.waiting},
                            {"generation_tokens", stats.generation_tokens},
                            {"prefilled_tokens", stats.prefilled_tokens},
                            {"cache_usage", stats.cache_usage},
                            {"prefix_queries", stats.prefix_queries},
                            {"prefix_hits", stats.prefix_hits + stats.host_hits},
                            {"expert_hit_rate", model.info().offloads ? Json(stats.experts.HitRate()) : Json()},
                            {"drafts", stats.drafts},
                            {"accepted_per_position", stats.accepted_per_position},
                            {"busy_seconds", stats.busy_seconds},
                            {"ranks", DescribeRanks(model.info())},
                            {"steps", DescribeSteps(stats)}})};
}

}  // namespace winnow
