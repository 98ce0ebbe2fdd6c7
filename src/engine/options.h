#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/stall_timer.h"
#include "comm/cluster.h"
#include "comm/publisher.h"
#include "device/device.h"
#include "engine/spec/draft_method.h"

namespace winnow {

// Which steps run from graphs. See GraphSizes.
enum class GraphMode : uint8_t {
  kNone,
  kPiecewise,         // Decode steps and short prefills, all in pieces.
  kFullDecodeOnly,    // Decode steps, as one graph wherever they can.
  kFullAndPiecewise,  // Those, and short prefills in pieces.
};
inline constexpr std::array<std::string_view, 4> kGraphModeNames = {"NONE", "PIECEWISE", "FULL_DECODE_ONLY",
                                                                    "FULL_AND_PIECEWISE"};
constexpr std::string_view NameOf(GraphMode mode) { return kGraphModeNames[static_cast<size_t>(mode)]; }

struct SpeculationOptions {
  DraftMethod method = DraftMethod::kMtp;
  NgramRange lookup;
  bool adaptive = true;  // num_speculative_tokens is only the ceiling.
  bool waves = true;     // Drafts may follow their token through idle stages, a row at a time.
  bool warns = true;     // When drafts are hardly ever accepted.

  // If set, drafts are accepted by chance, for timing. [num_speculative_tokens] That all up to this one are.
  std::vector<double> synthetic_rates;
};

// Of each GPU's routed experts. Whole layers are offloaded, from a stage's first on.
struct OffloadOptions {
  size_t bytes = 0;                   // The most to keep in host memory.
  bool automatic = false;             // In place of that, as few as make the model fit.
  std::optional<size_t> cache_bytes;  // On the GPU. By default, most of what is spare.
  std::vector<int> layers;            // If set, how many each rank offloads, in place of the first two.

  bool IsOn() const { return automatic || bytes > 0; }
};

enum class SchedulingPolicy : uint8_t { kFcfs, kPriority };

struct SchedulingOptions {
  SchedulingPolicy policy = SchedulingPolicy::kFcfs;
  int long_prefill_token_threshold = 0;  // The most of one prompt's tokens in a step. 0 sets no limit.
};

// The engine's flags, under vLLM's names. PlanMemory fills in those that are unset.
struct EngineOptions {
  // The defaults that depend on the device.
  struct Batch {
    int max_num_seqs;
    int max_num_batched_tokens;
  };
  static constexpr Batch kLargeGpuBatch{1024, 8192};
  static constexpr Batch kGpuBatch{256, 2048};
  // With offloaded experts, a large chunk costs the bus no more than a small one.
  static constexpr Batch kLargeOffloadBatch{64, 16384};
  static constexpr Batch kOffloadBatch{64, 8192};
  static constexpr Batch kCpuBatch{32, 512};
  // The defaults for a recurrent model, each of whose states is as large as a long cache.
  static constexpr int kRecurrentSeqs = 32;
  static constexpr int kRecurrentOffloadSeqs = 8;
  static constexpr int kSnapshots = 8;  // A GPU with memory to spare gets more.
  static constexpr int kLeastSnapshots = 2;
  static constexpr size_t kLargeGpuBytes = size_t{70} << 30;
  static constexpr size_t kCpuCacheBytes = size_t{4} << 30;
  static constexpr std::chrono::seconds kGpuStallTimeout{20};
  static constexpr std::chrono::seconds kCpuStallTimeout{600};

  std::filesystem::path model;
  std::optional<std::filesystem::path> draft_model;  // Where the MTP layer is, if not in `model`.
  std::string hf_overrides;                          // JSON, or empty.
  std::optional<int32_t> tokenizer_eos_token;        // It ends a reply, as those of the model's configs do.
  bool dummy_weights = false;
  DeviceOptions device;
  int pipeline_parallel_size = 1;
  int tensor_parallel_size = 1;          // Ranks in each stage. They are numbered stage by stage.
  int decode_context_parallel_size = 1;  // Of those, so many divide each sequence's cache.
  bool disable_custom_all_reduce = false;
  Cluster* cluster = nullptr;          // Null on a lone host. Its hosts divide the stages equally.
  std::vector<int> device_ids;         // The GPU of each rank of this host. By default they count up from device.gpu.
  std::vector<int> cuda_capabilities;  // For each GPU by its number, in place of device.cuda_capability.
  // The engine fails if no stage finishes a step for so long, or a rank waits so long for another.
  std::optional<std::chrono::duration<double>> stall_timeout;
  StallTimer::Clock stall_clock = std::chrono::steady_clock::now;  // By which steps are timed. Tests have their own.

  std::optional<int> max_model_len;  // Prompt plus output. By default the model's, or as much of it as the cache holds.
  std::optional<int> max_num_seqs;
  std::optional<int> max_num_batched_tokens;  // Rows in a step, drafts included.
  SchedulingOptions scheduling;

  // The cache's size. Each of these overrides those before it.
  double gpu_memory_utilization = 0.92;
  std::optional<size_t> kv_cache_memory_bytes;
  std::optional<int> num_gpu_blocks_override;
  int block_size = kPageTokens;  // A rank's tokens in one of those blocks. Of a page it always has kPageTokens.

  std::optional<int> num_state_snapshots;

  size_t kv_offloading_bytes = 0;  // Of host memory for evicted pages, over all ranks.
  std::optional<PublisherOptions> kv_events;

  OffloadOptions offload;

  std::optional<CacheFormat> kv_cache_dtype;  // By default, what the checkpoint asks for.
  bool bf16_activations = false;              // Otherwise large GEMMs take those that the checkpoint declares.

  bool enable_prefix_caching = true;
  bool enforce_eager = false;  // Overrides cudagraph_mode.
  std::optional<GraphMode> cudagraph_mode;
  int num_speculative_tokens = 0;
  SpeculationOptions speculation;
  int max_logprobs = 20;
  std::optional<uint64_t> seed;  // Makes the seeds of requests that have none repeat from run to run.

  std::optional<std::string> layer_partition;  // VLLM_PP_LAYER_PARTITION. By default the stages are balanced.
  bool log_plan = false;                       // In full, where otherwise one line sums it up.

  int RankCount() const { return pipeline_parallel_size * tensor_parallel_size; }
  // This host's stages.
  int HostStages() const { return pipeline_parallel_size / (cluster != nullptr ? cluster->hosts() : 1); }
  int FirstStage() const { return cluster != nullptr ? cluster->host() * HostStages() : 0; }
  int HostRanks() const { return HostStages() * tensor_parallel_size; }
  int FirstRank() const { return FirstStage() * tensor_parallel_size; }
  std::optional<int> CapabilityOf(int gpu) const {
    if (cuda_capabilities.empty()) return device.cuda_capability;
    if (gpu < std::ssize(cuda_capabilities)) return cuda_capabilities[gpu];
    throw Error("the ranks need GPU {}, but --cuda-capability lists {}, numbered from 0", gpu,
                cuda_capabilities.size());
  }
  std::chrono::duration<double> StallTimeout(bool on_gpu) const {
    return stall_timeout.value_or(on_gpu && !offload.IsOn() ? kGpuStallTimeout : kCpuStallTimeout);
  }
  // The CPU has no launches to save, and would pay for a prefill's padding.
  GraphMode Graphs(bool on_gpu) const {
    if (enforce_eager) return GraphMode::kNone;
    return cudagraph_mode.value_or(on_gpu ? GraphMode::kFullAndPiecewise : GraphMode::kFullDecodeOnly);
  }
  bool SetsCacheSize() const { return kv_cache_memory_bytes || num_gpu_blocks_override; }
};

}  // namespace winnow
