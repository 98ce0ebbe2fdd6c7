#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "device/device_spec.h"
#include "engine/capacity.h"
#include "engine/options.h"

namespace winnow {

// What one rank will take on its device, in bytes.
struct RankPlan {
  std::string device;
  LayerRange layers;
  Shard shard;

  size_t weights = 0;
  size_t draft_weights = 0;  // The part of `weights` that only drafts need.
  size_t cache = 0;
  size_t states = 0;  // Of recurrent layers: the running sequences', and snapshots.
  size_t expert_cache = 0;
  size_t workspace = 0;  // Activations, the device's workspace, the worker's tables and the stage's input.
  size_t graphs = 0;     // An estimate.
  size_t driver = 0;     // The GPU's context, the kernels' code, communication, and rounding.

  size_t page = 0;       // Of its cache. It is 0 if all its layers are recurrent.
  size_t snapshot = 0;   // Of its states.
  int cache_shards = 1;  // See Attention::CacheShards.
  size_t budget = 0;     // The most that it may take.

  int offloaded_layers = 0;
  size_t host_experts = 0;  // These four are in host memory, and no part of the total.
  size_t host_workspace = 0;
  size_t host_cache = 0;  // 0 if an earlier rank has the same pages.
  size_t host_snapshots = 0;

  std::string kernel_tier;
  std::map<std::string, size_t> matrix_kernels;  // The bytes of weights that each multiplies.

  size_t Total() const { return weights + cache + states + expert_cache + workspace + graphs + driver; }

  size_t Spare() const { return budget > Total() ? budget - Total() : 0; }

  size_t HostTotal() const { return host_experts + host_workspace + HostCache(); }
  size_t HostCache() const { return host_cache + host_snapshots; }

  // The plan's capacity, with this rank's own parts.
  Capacity Complete(Capacity capacity) const {
    capacity.layers = layers;
    capacity.shard = shard;
    capacity.offloaded_layers = offloaded_layers;
    capacity.expert_cache_bytes = expert_cache;
    return capacity;
  }
};

// A change with which a plan was made, and fitted.
struct Remedy {
  std::string change;
  int64_t cache_tokens = 0;
};

struct MemoryPlan {
  Capacity capacity;  // See RankPlan::Complete. If the model does not fit, the pages are those that are needed.
  std::vector<RankPlan> ranks;
  std::vector<std::string> warnings;

  std::optional<std::string> shortfall;  // Why it does not fit.
  std::vector<Remedy> remedies;

  LayerRange StageLayers(int stage) const { return ranks.at(static_cast<size_t>(stage) * capacity.shard.ranks).layers; }
  bool Fits() const { return !shortfall; }
  int64_t CacheTokens() const { return int64_t{capacity.pages} * capacity.PageTokens(); }
  int64_t HostCacheTokens() const { return int64_t{capacity.host_pages} * capacity.PageTokens(); }
  size_t HostCacheBytes() const;
  size_t TokenBytes() const;      // In all ranks' caches together.
  size_t SnapshotBytes() const;   // Likewise.
  const char* CacheType() const;  // As --kv-cache-dtype names it.

  // For people to read. The report is a table with the sizes and kernels, and the verdict says what would fit.
  std::vector<std::string> Report() const;
  std::string Verdict() const;
};

// Settles the options' sizes, splits the layers among `devices`, and gives the cache what is left. A device may be
// named more than once, and its ranks then divide its memory. It reads no weight and allocates nothing. Throws Error if
// an option is out of range, but not if the model does not fit.
MemoryPlan PlanMemory(const EngineOptions& options, const Checkpoint& checkpoint,
                      std::span<const DeviceSpec* const> devices);

// The checkpoint that the options name, with their --load-format and --hf-overrides.
Checkpoint OpenCheckpoint(const EngineOptions& options);

}  // namespace winnow
