#include "engine/plan/layouts.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>

#include "base/error.h"
#include "base/table.h"

namespace winnow {
namespace {

std::optional<std::string> WhyIndivisible(const Checkpoint& checkpoint, const Shard& shard) try {
  const Stage stage(checkpoint, {.shard = shard});
  return std::nullopt;
} catch (const Error& error) {
  return error.what();
}

std::string LayoutFlags(int ranks, int stages, int context_ranks) {
  std::vector<std::string> flags;
  if (ranks > 1 || stages == 1) flags.push_back(fmt::format("-tp {}", ranks));
  if (stages > 1) flags.push_back(fmt::format("-pp {}", stages));
  if (context_ranks > 1) flags.push_back(fmt::format("-dcp {}", context_ranks));
  return fmt::format("{}", fmt::join(flags, " "));
}

// A group lies on one host, and has one generation of GPUs.
bool FormsGroups(const std::vector<RankDevice>& devices, size_t ranks) {
  for (size_t i = 0; i < devices.size(); ++i) {
    const RankDevice& first = devices[i - i % ranks];
    if (devices[i].host != first.host || devices[i].device->Generation() != first.device->Generation()) return false;
  }
  return devices.size() % ranks == 0;
}

}  // namespace

std::string Layout::Flags() const {
  return LayoutFlags(plan.capacity.shard.ranks, plan.capacity.stages, plan.capacity.shard.context_ranks);
}

std::vector<Layout> CompareLayouts(const Checkpoint& checkpoint, const Setup& setup) {
  ValidateOptions(setup.options);
  const Stage runnable(checkpoint, {});
  const auto gpus = static_cast<int>(setup.rank_devices.size());
  std::vector<Layout> layouts;
  for (int ranks = 1; ranks <= gpus; ++ranks) {
    if (!FormsGroups(setup.rank_devices, ranks) || gpus / ranks > checkpoint.config().LayerCount()) continue;
    Planner planner(checkpoint);
    for (int context_ranks = 1; context_ranks <= ranks; ++context_ranks) {
      if (ranks % context_ranks != 0 || WhyIndivisible(checkpoint, {.ranks = ranks, .context_ranks = context_ranks}))
        continue;
      Setup tried = setup;
      tried.options.tensor_parallel_size = ranks;
      tried.options.pipeline_parallel_size = gpus / ranks;
      tried.options.decode_context_parallel_size = context_ranks;
      tried.options.layer_partition.reset();
      const MemoryPlan plan = planner.Plan(tried);
      if (plan.Fits()) layouts.push_back({plan, EstimateSpeed(checkpoint, plan)});
    }
  }
  std::ranges::stable_sort(layouts, std::greater(),
                           [](const Layout& each) { return each.speed ? each.speed->one_request : 0; });
  return layouts;
}

std::vector<std::string> ReportLayouts(const std::vector<Layout>& layouts) {
  std::vector<TableRow> rows = {{"Cache tokens", "Context", "One request", "Many requests", "Layout"}};
  for (const Layout& layout : layouts) {
    const std::optional<SpeedEstimate>& speed = layout.speed;
    rows.push_back({std::to_string(layout.plan.CacheTokens()), std::to_string(layout.plan.capacity.context),
                    speed ? fmt::format("~{:.0f}", speed->one_request) : "-",
                    speed ? fmt::format("~{:.0f} for {}", speed->many_requests, speed->requests) : "-",
                    layout.Flags()});
  }
  std::vector<std::string> lines;
  AppendTable(rows, lines);
  lines.push_back(layouts.front().speed
                      ? fmt::format("Speeds are estimates, in tokens/s without drafts at {} tokens of context at most.",
                                    SpeedEstimate::kContext)
                      : "Speeds are estimated only for the cards that --gpus knows by name.");
  return lines;
}

void RequireDivisible(const Checkpoint& checkpoint, const EngineOptions& options) {
  const int asked = options.tensor_parallel_size;
  const std::optional<std::string> why = WhyIndivisible(checkpoint, {.ranks = asked});
  for (int ranks = asked - 1; why && ranks > 0; --ranks) {
    if (asked % ranks != 0 || WhyIndivisible(checkpoint, {.ranks = ranks})) continue;
    throw Error("{}. The same GPUs can run as {}", *why, LayoutFlags(ranks, options.RankCount() / ranks, 1));
  }
}

}  // namespace winnow
