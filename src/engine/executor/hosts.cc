#include "engine/executor/hosts.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "base/units.h"
#include "comm/cluster.h"
#include "comm/wire.h"
#include "engine/plan/planner.h"

namespace winnow {
namespace {

// What hosts must agree on, by name.
using HostSettings = std::map<std::string, std::string>;

// What a host has to offer.
struct HostCapacity {
  std::vector<DeviceMemory> ranks;
  bool shared = false;
  int lanes = 0;
  size_t host_memory = 0;
};

// Returns every host's value on host 0, and nothing on the others.
template <typename T>
std::vector<T> Gather(Cluster& cluster, const T& own) {
  if (cluster.host() > 0) {
    cluster.Send(0, Topic::kSetup, Encode(own));
    return {};
  }
  std::vector<T> values{own};
  for (int host = 1; host < cluster.hosts(); ++host) values.push_back(Decode<T>(cluster.Receive(host, Topic::kSetup)));
  return values;
}

// Returns host 0's value.
template <typename T>
T Broadcast(Cluster& cluster, const T& own) {
  if (cluster.host() > 0) return Decode<T>(cluster.Receive(0, Topic::kSetup));
  for (int host = 1; host < cluster.hosts(); ++host) cluster.Send(host, Topic::kSetup, Encode(own));
  return own;
}

// FNV-1a.
class Digest {
 public:
  Digest& Add(std::string_view bytes) {
    for (const char byte : bytes) value_ = (value_ ^ static_cast<uint8_t>(byte)) * 0x100000001B3;
    return *this;
  }
  std::string Text() const { return fmt::format("{:016x}", value_); }

 private:
  uint64_t value_ = 0xCBF29CE484222325;
};

// Every tensor's header, and the start of a few hundred: reading all would take as long as loading them.
std::string DigestWeights(const Checkpoint& checkpoint, const std::filesystem::path& folder, std::string_view prefix) {
  if (checkpoint.IsDummy()) return "--load-format dummy";
  constexpr size_t kSamples = 512;
  constexpr size_t kSampleBytes = 1024;
  const TensorFiles files(folder, prefix);
  const size_t stride = CeilDiv(files.tensors().size(), kSamples);
  Digest digest;
  for (size_t index = 0; const auto& [name, tensor] : files.tensors()) {
    digest.Add(name).Add(tensor.dtype).Add(Encode(tensor.shape));
    if (index++ % stride != 0) continue;
    digest.Add({reinterpret_cast<const char*>(tensor.data), std::min(tensor.Bytes(), kSampleBytes)});
  }
  return digest.Text();
}

template <typename T>
std::string Show(const T& value) {
  return fmt::format("{}", value);
}

std::string Show(CacheFormat format) { return MemoryPlan{.capacity = {.cache_format = format}}.CacheType(); }

std::string Show(std::chrono::duration<double> time) { return Show(time.count()); }

template <typename T>
std::string Show(const std::optional<T>& value) {
  return value ? Show(*value) : "unset";
}

// Host 0 plans for the others' devices as for its own, so GPUs must take the same kernels.
HostSettings ListTerms(const EngineOptions& options, const Checkpoint& checkpoint, const Device& device) {
  return {
      {"the checkpoint's config.json", Digest().Add(ReadTextFile(options.model / "config.json")).Text()},
      {"the checkpoint's weights", DigestWeights(checkpoint, options.model, /*prefix=*/"")},
      {"--speculative-config.model",
       options.draft_model ? DigestWeights(checkpoint, *options.draft_model, DraftPrefix(checkpoint.config()))
                           : "unset"},
      {"--hf-overrides", options.hf_overrides},
      {"--device", device.IsGpu() ? fmt::format("cuda ({})", device.KernelTier()) : "cpu"},
      {"--pipeline-parallel-size", Show(options.pipeline_parallel_size)},
      {"--tensor-parallel-size", Show(options.tensor_parallel_size)},
      {"--disable-custom-all-reduce", Show(options.disable_custom_all_reduce)},
      {"--stall-timeout", Show(options.stall_timeout)},
      {"--max-model-len", Show(options.max_model_len)},
      {"--max-num-seqs", Show(options.max_num_seqs)},
      {"--max-num-batched-tokens", Show(options.max_num_batched_tokens)},
      {"--gpu-memory-utilization", Show(options.gpu_memory_utilization)},
      {"--kv-cache-memory-bytes", Show(options.kv_cache_memory_bytes)},
      {"--num-gpu-blocks-override", Show(options.num_gpu_blocks_override)},
      {"--num-state-snapshots", Show(options.num_state_snapshots)},
      {"--decode-context-parallel-size", Show(options.decode_context_parallel_size)},
      {"--block-size", Show(options.block_size)},
      {"--kv-offloading-size", Bytes(options.kv_offloading_bytes)},
      {"--cpu-offload-gb", options.offload.automatic ? "auto" : Bytes(options.offload.bytes)},
      {"--expert-cache-gb", options.offload.cache_bytes ? Bytes(*options.offload.cache_bytes) : "unset"},
      {"--kv-cache-dtype", Show(options.kv_cache_dtype)},
      {"--activation-dtype", options.bf16_activations ? "bfloat16" : "auto"},
      {"--enable-prefix-caching", Show(options.enable_prefix_caching)},
      {"--enforce-eager", Show(options.enforce_eager)},
      {"cudagraph_mode", std::string(NameOf(options.Graphs(device.IsGpu())))},
      {"--max-logprobs", Show(options.max_logprobs)},
      {"--seed", Show(options.seed)},
      {"--speculative-config.num_speculative_tokens", Show(options.num_speculative_tokens)},
      {"--speculative-config.method", std::string(NameOf(options.speculation.method))},
      {"--speculative-config.prompt_lookup_min", Show(options.speculation.lookup.min)},
      {"--speculative-config.prompt_lookup_max", Show(options.speculation.lookup.max)},
      {"--speculative-config.adaptive", Show(options.speculation.adaptive)},
      {"--speculative-config.waves", Show(options.speculation.waves)},
      {"--speculative-config.synthetic_acceptance_rates", Show(options.speculation.synthetic_rates)},
      {"VLLM_PP_LAYER_PARTITION", Show(options.layer_partition)},
  };
}

}  // namespace

void CompareHosts(const EngineOptions& options, const Checkpoint& checkpoint, const Ranks& ranks) {
  std::vector<HostSettings> hosts = Gather(*options.cluster, ListTerms(options, checkpoint, *ranks.devices.front()));
  std::string differences;
  for (size_t host = 1; host < hosts.size(); ++host) {
    for (const auto& [name, value] : hosts.front()) {
      const std::string& theirs = hosts[host][name];
      if (theirs != value) differences += fmt::format("\n  {}: {} on host 0, {} on host {}", name, value, theirs, host);
    }
  }
  if (!differences.empty()) throw Error("The hosts differ in{}", differences);
  Broadcast(*options.cluster, true);
}

void LinkHosts(const EngineOptions& options, Ranks& ranks) {
  Cluster& cluster = *options.cluster;
  const auto open = ranks.devices.front()->IsGpu() ? OpenNcclLink : OpenClusterLink;
  const int host = cluster.host();
  if (host > 0) ranks.from_host = open(cluster, host - 1, *ranks.devices.front());
  if (host + 1 < cluster.hosts())
    ranks.to_host = open(cluster, host + 1, *ranks.devices.end()[-options.tensor_parallel_size]);
}

MemoryPlan PlanHosts(const EngineOptions& options, const Checkpoint& checkpoint, Ranks& ranks) {
  HostCapacity own{.shared = ShareDevices(ranks.hardware), .lanes = ranks.lanes};
  for (const RankDevice& rank_device : SeatRanks(ranks.hardware)) {
    own.ranks.push_back(rank_device.memory);
    own.host_memory = rank_device.host_memory;
  }
  const std::vector<HostCapacity> capacities = Gather(*options.cluster, own);
  if (capacities.empty()) return Broadcast(*options.cluster, MemoryPlan());

  std::vector<RankDevice> rank_devices;
  ranks.lanes = 0;
  for (int host = 0; const HostCapacity& offer : capacities) {
    ranks.lanes += offer.lanes;
    for (size_t i = 0; i < offer.ranks.size(); ++i) {
      rank_devices.push_back({ranks.hardware.at(i), offer.ranks[i], offer.shared, host, offer.host_memory});
    }
    ++host;
  }
  return Broadcast(*options.cluster, PlanMemory(options, checkpoint, rank_devices));
}

void AwaitHosts(const EngineOptions& options) { Gather(*options.cluster, true); }

}  // namespace winnow
