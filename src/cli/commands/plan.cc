#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "checkpoint/safetensors.h"
#include "cli/commands/commands.h"
#include "cli/flags/gpus.h"
#include "cli/flags/model_flags.h"
#include "cli/flags/values.h"
#include "engine/executor/ranks.h"
#include "engine/plan/layouts.h"
#include "engine/plan/memory_plan.h"
#include "engine/plan/planner.h"

namespace winnow {
namespace {

constexpr int kDescribedCapability = 90;

bool HasWeights(const std::filesystem::path& folder, std::string_view prefix) {
  if (!exists(folder / kWeightIndex)) return exists(folder / kSingleWeightFile);
  const auto is_there = [&](const std::string& shard) { return exists(folder / shard); };
  return std::ranges::all_of(ListShards(folder / kWeightIndex, prefix), is_there);
}

bool HasWeights(const EngineOptions& options) {
  const std::string draft_prefix = DraftPrefix(ReadModelConfig(options.model, options.hf_overrides));
  return HasWeights(options.model, /*prefix=*/"") &&
         (!options.draft_model || HasWeights(*options.draft_model, draft_prefix));
}

Json ToJson(const RankPlan& rank) {
  return {{"device", rank.device},
          {"first_layer", rank.layers.begin},
          {"layer_count", rank.layers.end - rank.layers.begin},
          {"tensor_rank", rank.shard.rank},
          {"weight_bytes", rank.weights},
          {"draft_weight_bytes", rank.draft_weights},
          {"cache_bytes", rank.cache + rank.states},
          {"state_bytes", rank.states},
          {"expert_cache_bytes", rank.expert_cache},
          {"workspace_bytes", rank.workspace},
          {"graph_bytes", rank.graphs},
          {"driver_bytes", rank.driver},
          {"total_bytes", rank.Total()},
          {"budget_bytes", rank.budget},
          {"offloaded_layers", rank.offloaded_layers},
          {"offloaded_bytes", rank.host_experts},
          {"host_bytes", rank.HostTotal()},
          {"kernel_tier", rank.kernel_tier},
          {"matrix_kernels", rank.matrix_kernels}};
}

Json ToJson(const MemoryPlan& plan) {
  Json ranks = Json::array();
  for (const RankPlan& rank : plan.ranks) ranks.push_back(ToJson(rank));
  Json remedies = Json::array();
  for (const Remedy& remedy : plan.remedies) {
    remedies.push_back({{"change", remedy.change}, {"cache_tokens", remedy.cache_tokens}});
  }
  return {{"fits", plan.Fits()},
          {"ranks", ranks},
          {"max_model_len", plan.capacity.context},
          {"max_num_seqs", plan.capacity.slots},
          {"max_num_batched_tokens", plan.capacity.rows},
          {"num_speculative_tokens", plan.capacity.drafts},
          {"cudagraph_mode", NameOf(plan.capacity.graphs)},
          {"kv_cache_dtype", plan.CacheType()},
          {"cache_tokens", plan.CacheTokens()},
          {"cache_bytes_per_token", plan.TokenBytes()},
          {"host_cache_tokens", plan.HostCacheTokens()},
          {"state_snapshots", plan.capacity.snapshots},
          {"host_state_snapshots", plan.capacity.host_snapshots},
          {"shortfall", plan.shortfall ? Json(*plan.shortfall) : Json()},
          {"remedies", remedies},
          {"warnings", plan.warnings}};
}

Json ToJson(const Layout& layout) {
  const Capacity& capacity = layout.plan.capacity;
  const std::optional<SpeedEstimate>& speed = layout.speed;
  return {{"flags", layout.Flags()},
          {"tensor_parallel_size", capacity.shard.ranks},
          {"pipeline_parallel_size", capacity.stages},
          {"decode_context_parallel_size", capacity.shard.context_ranks},
          {"max_model_len", capacity.context},
          {"cache_tokens", layout.plan.CacheTokens()},
          {"estimate", speed ? Json{{"one_request_tokens_per_s", speed->one_request},
                                    {"requests", speed->requests},
                                    {"many_requests_tokens_per_s", speed->many_requests}}
                             : Json()}};
}

class Plan : public Command {
 public:
  void Declare(const Flags& flags) override {
    flags.Value("--gpus", "NxCARD", "Plan for idle GPUs: 8xH200, or 8x64GiB of --cuda-capability or 9.0 (this machine)",
                [this](const std::string& value) { described_ = ParseGpus(value); });
    flags.Switch("--compare", "List the layouts that fit all those GPUs, with their caches and estimated speeds",
                 compares_);
    flags.Value("--host-memory", "SIZE", "That is free for offloading, such as 500GiB (this machine's)",
                [this](const std::string& value) { host_memory_ = ParseMemory(value); });
    flags.Switch("--json", "Print one line of JSON", json_);
    DeclareModelFlags(flags, source_, options_);
    DeclareServerFlags(flags, server_, options_);
  }

  void Run() override {
    EngineOptions& options = options_.engine;
    source_.LocateConfigs(options);
    const bool has_weights = !options.dummy_weights && HasWeights(options);
    const Checkpoint checkpoint(options.model, has_weights ? LoadFormat::kSafetensors : LoadFormat::kDummy,
                                options.hf_overrides, options.draft_model);
    if (!has_weights) LogInfo("Planning from config.json alone. Where the weights' files differ from it, they decide");

    compares_ ? Compare(checkpoint) : PlanOne(checkpoint);
  }

 private:
  int Gpus() const {
    return described_.empty() ? CountGpus() * server_.cluster.hosts : static_cast<int>(described_.size());
  }

  void PlanOne(const Checkpoint& checkpoint) {
    const EngineOptions& options = options_.engine;
    MemoryPlan plan = PlanMemory(options, checkpoint, Seats());
    if (options.RankCount() == 1 && described_.size() > 1) {
      plan.warnings.push_back(fmt::format("Without -tp or -pp, one of the {} GPUs is used", described_.size()));
    }

    if (json_) {
      fmt::print("{}\n", DumpJson(ToJson(plan)));
    } else {
      fmt::print("{}\n", fmt::join(plan.Report(), "\n"));
      for (const std::string& warning : plan.warnings) fmt::print("Note     {}\n", warning);
      fmt::print("{}\n", plan.Verdict());
      if (Gpus() > 1) fmt::print("--compare lists all the layouts that fit these {} GPUs.\n", Gpus());
    }
    if (!plan.Fits()) throw ReportedFailure();
  }

  // If none fits, the plan of a pipeline says what would.
  void Compare(const Checkpoint& checkpoint) {
    EngineOptions& options = options_.engine;
    const int gpus = options.device_ids.empty() ? Gpus() : static_cast<int>(options.device_ids.size());
    if (gpus == 0 || options.device.kind == DeviceKind::kCpu)
      throw Error("--compare needs GPUs. Describe some, as in --gpus 8xH200");
    if (options.RankCount() > 1) LogInfo("--compare tries its own -tp, -pp and -dcp");
    options.tensor_parallel_size = options.decode_context_parallel_size = 1;
    options.pipeline_parallel_size = gpus;
    const std::vector<Layout> layouts = CompareLayouts(checkpoint, {options, Seats()});
    const MemoryPlan plan = layouts.empty() ? PlanMemory(options, checkpoint, Seats()) : layouts.front().plan;
    if (json_) {
      Json report = ToJson(plan);
      report["layouts"] = Json::array();
      for (const Layout& layout : layouts) report["layouts"].push_back(ToJson(layout));
      fmt::print("{}\n", DumpJson(report));
    } else if (layouts.empty()) {
      fmt::print("No layout fits these GPUs. As a pipeline of {}:\n{}\n", gpus, plan.Verdict());
    } else {
      fmt::print("{}\n", fmt::join(ReportLayouts(layouts), "\n"));
    }
    if (layouts.empty()) throw ReportedFailure();
  }

  // With --nnodes, all hosts are taken to be alike.
  std::vector<RankDevice> Seats() {
    std::vector<RankDevice> seats = SeatRanks(Devices());
    for (int rank = 0; RankDevice & seat : seats) {
      seat.host = rank++ * server_.cluster.hosts / static_cast<int>(seats.size());
      seat.host_memory = host_memory_.value_or(seat.host_memory);
      seat.host_gpus = Gpus() / server_.cluster.hosts;
    }
    return seats;
  }

  // Each rank's device.
  std::vector<const DeviceSpec*> Devices() {
    std::vector<const DeviceSpec*> ranks;
    for (const int id : RankGpus(options_.engine)) {
      const bool on_cpu = !ranks.empty() && !ranks.front()->IsGpu();
      ranks.push_back(on_cpu ? ranks.front() : &Find(id));
    }
    RequireUniformGroups(ranks, options_.engine.tensor_parallel_size);
    return ranks;
  }

  const DeviceSpec& Find(int id) {
    std::unique_ptr<DeviceSpec>& device = devices_[id];
    if (!device) device = described_.empty() ? Open(id) : Describe(id);
    return *device;
  }

  std::unique_ptr<DeviceSpec> Open(int id) const {
    DeviceOptions options = options_.engine.device;
    options.gpu = id;
    options.cuda_capability = options_.engine.CapabilityOf(id);
    if (devices_.size() == 1) return OpenDevice(options);
    options.kind = DeviceKind::kCuda;  // As the first rank is.
    try {
      return OpenDevice(options);
    } catch (const Error& error) {
      throw Error("{}. To plan for another machine, describe it with --gpus", error.what());
    }
  }

  std::unique_ptr<DeviceSpec> Describe(int id) const {
    const DeviceOptions& options = options_.engine.device;
    if (options.kind == DeviceKind::kCpu) throw Error("--gpus cannot go with --device cpu");
    if (const size_t listed = options_.engine.cuda_capabilities.size(); listed > 0 && listed != described_.size()) {
      throw Error("--gpus describes {} GPUs, but --cuda-capability lists {}", described_.size(), listed);
    }
    if (id >= std::ssize(described_)) {
      throw Error("the ranks need GPU {}, but --gpus describes {}, numbered from 0", id, described_.size());
    }
    const auto& [bytes, card] = described_[id];
    const int capability = card != nullptr ? card->capability : kDescribedCapability;
    return DescribeGpu(bytes, options_.engine.CapabilityOf(id).value_or(capability),
                       std::string(card != nullptr ? card->name : ""));
  }

  ModelSource source_;
  ServingOptions options_;
  ServerOptions server_;
  std::vector<DescribedCard> described_;
  std::optional<size_t> host_memory_;
  bool compares_ = false;
  bool json_ = false;
  std::map<int, std::unique_ptr<DeviceSpec>> devices_;  // By id.
};

}  // namespace

CommandEntry PlanCommand() {
  return {.name = "plan",
          .summary = "Show each rank's layers, memory and kernels, and whether they fit",
          .command = std::make_shared<Plan>(),
          .examples = {"winnow plan zai-org/GLM-5.2-FP8 --gpus 8xH200 --compare",
                       "winnow plan MODEL -pp 4 --gpus 4xRTX3090 --cpu-offload-gb auto --host-memory 400GiB"}};
}

}  // namespace winnow
