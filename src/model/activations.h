#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "device/device_spec.h"
#include "device/mla_ops.h"
#include "device/tensors.h"
#include "model/arena.h"
#include "model/stage.h"

namespace winnow {

// The most that any layer needs of the memory that all of them share.
struct ScratchSizes {
  Workload workload;  // For the device's own workspace, and the indexer's arrays.
  int query_width = 0;
  int attended_width = 0;
  int projected_width = 0;

  void RequireProjected(int width) { projected_width = std::max(projected_width, width); }
  void RequireAttention(int queries, int attended) {
    query_width = std::max(query_width, queries);
    attended_width = std::max(attended_width, attended);
  }
};

// Under decode context parallelism. `heads` counts those of all the ranks that divide a cache.
struct ContextParallelArrays {
  // For up to kMaxExactRows rows at a time.
  Bf16* queries = nullptr;      // [rows, heads, kKeyDim]
  Bf16* sums = nullptr;         // [rows, heads, kLatentDim]
  float* log_totals = nullptr;  // [rows, heads]
  KeyCandidates candidates;

  // [Stage::rows, index_top_k] The selected keys that this rank holds. The whole selection is made only for the next
  // stage.
  int32_t* own_selection = nullptr;

  // One layer's part of a GatheredCache.
  std::byte* latent_pages = nullptr;
  IndexPage* index_pages = nullptr;
};

// Sized for Stage::rows. Every layer uses the same arrays.
struct Activations {
  Hidden hidden;
  Bf16* queries = nullptr;  // [rows, query_width]
  IndexQueries index_queries;
  float* scores = nullptr;  // For one chunk of rows at a time.
  size_t score_count = 0;
  int32_t* selection = nullptr;  // [rows, index_top_k]
  Bf16* attended = nullptr;      // [rows, attended_width]
  Bf16* projected = nullptr;     // [rows, projected_width] For a sublayer's LinearOps.

  // With hyper-connections. `hidden` then has only a sublayer's input and its output.
  Streams streams;

  float* logits = nullptr;  // [logit_rows, vocabulary]
  Bf16* joined = nullptr;   // [rows, 2 * hidden] The input of eh_proj or input_proj.
  Hidden draft_input;       // Its output for all rows of a pass, from which drafting takes its first rows.

  // Under tensor parallelism.
  Bf16* partial = nullptr;                   // [rows, hidden] Or as large as `queries`, if ranks may divide rows.
  PartialSample* partial_samples = nullptr;  // [logit_rows, ranks, Stage::PartialSampleCount]
  int32_t* undecided = nullptr;              // [logit_rows]
  ContextParallelArrays context_parallel;
};

Activations LayOutActivations(const Stage& stage, const ScratchSizes& sizes, Arena& arena);

}  // namespace winnow
