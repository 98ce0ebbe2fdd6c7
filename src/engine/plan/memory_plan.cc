#include "engine/plan/memory_plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <utility>

#include "base/table.h"
#include "base/units.h"
#include "engine/plan/layouts.h"
#include "engine/plan/planner.h"
#include "engine/plan/remedies.h"

namespace winnow {
namespace {

std::string BytesOrDash(size_t bytes) { return bytes > 0 ? Bytes(bytes) : "-"; }

std::vector<TableRow> MemoryTable(const std::vector<RankPlan>& ranks) {
  std::vector<TableRow> rows = {
      {"Rank", "Layers", "Weights", "Draft", "Cache", "Workspace", "Graphs", "Driver", "Total", "Budget", "Device"}};
  for (const RankPlan& rank : ranks) {
    rows.push_back({std::to_string(rows.size() - 1), fmt::format("{}-{}", rank.layers.begin, rank.layers.end - 1),
                    Bytes(rank.weights - rank.draft_weights), BytesOrDash(rank.draft_weights),
                    Bytes(rank.cache + rank.states), Bytes(rank.workspace), BytesOrDash(rank.graphs),
                    BytesOrDash(rank.driver), Bytes(rank.Total()), Bytes(rank.budget), rank.device});
  }
  return rows;
}

std::vector<TableRow> OffloadTable(const std::vector<RankPlan>& ranks) {
  std::vector<TableRow> rows = {{"Rank", "Offloaded layers", "Host memory", "Expert cache", "Share cached"}};
  for (const RankPlan& rank : ranks) {
    rows.push_back({std::to_string(rows.size() - 1), std::to_string(rank.offloaded_layers),
                    BytesOrDash(rank.host_experts + rank.host_workspace), BytesOrDash(rank.expert_cache),
                    rank.host_experts > 0 ? fmt::format("{}%", 100 * rank.expert_cache / rank.host_experts) : "-"});
  }
  return rows;
}

std::vector<TableRow> KernelTable(const std::vector<RankPlan>& ranks) {
  std::vector<TableRow> rows = {{"Rank", "Matrix kernels, and the weights that each multiplies"}};
  for (const RankPlan& rank : ranks) {
    std::vector<std::string> kernels;
    kernels.reserve(rank.matrix_kernels.size());
    for (const auto& [name, bytes] : rank.matrix_kernels) kernels.push_back(fmt::format("{}: {}", name, Bytes(bytes)));
    rows.push_back({std::to_string(rows.size() - 1), fmt::format("{}", fmt::join(kernels, "; "))});
  }
  return rows;
}

}  // namespace

size_t MemoryPlan::HostCacheBytes() const {
  size_t bytes = 0;
  for (const RankPlan& rank : ranks) bytes += rank.HostCache();
  return bytes;
}

size_t MemoryPlan::TokenBytes() const {
  size_t page = 0;
  for (const RankPlan& rank : ranks) page += rank.page;
  return page / capacity.PageTokens();
}

size_t MemoryPlan::SnapshotBytes() const {
  size_t bytes = 0;
  for (const RankPlan& rank : ranks) bytes += rank.snapshot;
  return bytes;
}

const char* MemoryPlan::CacheType() const {
  return capacity.cache_format == CacheFormat::kFp8 ? "fp8_e4m3" : "bfloat16";
}

std::vector<std::string> MemoryPlan::Report() const {
  std::vector<std::string> lines;
  AppendTable(MemoryTable(ranks), lines);
  if (capacity.offloads) AppendTable(OffloadTable(ranks), lines);
  AppendTable(KernelTable(ranks), lines);
  std::set<std::string> tiers;
  for (const RankPlan& rank : ranks) tiers.insert(rank.kernel_tier);
  lines.push_back(fmt::format("Kernels  {}", fmt::join(tiers, "; ")));
  lines.push_back(fmt::format("Cache    {} tokens of {} bytes, as {}: {:.1f} times the context of {}", CacheTokens(),
                              TokenBytes(), CacheType(), static_cast<double>(CacheTokens()) / capacity.context,
                              capacity.context));
  if (const size_t snapshot = SnapshotBytes(); snapshot > 0) {
    lines.push_back(fmt::format(
        "States   {} for sequences and {} for snapshots{}, of {} each", capacity.slots, capacity.snapshots,
        capacity.swaps ? fmt::format(", with {} more in host memory", capacity.host_snapshots) : "", Bytes(snapshot)));
  }
  if (capacity.swaps) {
    lines.push_back(
        fmt::format("Host     {} tokens, in {} of host memory", HostCacheTokens(), Bytes(HostCacheBytes())));
  }
  lines.push_back(fmt::format("Step     up to {} tokens of {} sequences; drafts: {}", capacity.rows, capacity.slots,
                              capacity.drafts));
  return lines;
}

std::string MemoryPlan::Verdict() const {
  if (Fits()) return "The model fits.";
  std::string verdict = fmt::format("The model does not fit: {}.", *shortfall);
  if (!remedies.empty()) verdict += remedies.size() == 1 ? " It would with:" : " It would with any one of:";
  for (const Remedy& remedy : remedies) {
    verdict += fmt::format("\n  {} (a cache of {} tokens)", remedy.change, remedy.cache_tokens);
  }
  return verdict;
}

MemoryPlan PlanMemory(const EngineOptions& options, const Checkpoint& checkpoint,
                      std::span<const DeviceSpec* const> devices) {
  return PlanMemory(options, checkpoint, SeatRanks(devices));
}

MemoryPlan PlanMemory(const EngineOptions& options, const Checkpoint& checkpoint,
                      std::vector<RankDevice> rank_devices) {
  ValidateOptions(options);
  RequireDivisible(checkpoint, options);
  Planner planner(checkpoint);
  const Setup setup{.options = options, .rank_devices = std::move(rank_devices)};
  MemoryPlan plan = planner.Plan(setup);
  if (!plan.Fits()) plan.remedies = FindRemedies(planner, setup, plan);
  return plan;
}

Checkpoint OpenCheckpoint(const EngineOptions& options) {
  return Checkpoint(options.model, options.dummy_weights ? LoadFormat::kDummy : LoadFormat::kSafetensors,
                    options.hf_overrides, options.draft_model);
}

}  // namespace winnow
