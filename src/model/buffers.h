#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "device/gqa_ops.h"
#include "device/tensors.h"
#include "model/arena.h"
#include "model/stage.h"

// The memory that a stage writes. Lists have an entry for each of its layers, then one for the MTP layer.
namespace winnow {

// Sized for Stage::rows. Every layer uses the same arrays, apart from `chosen`.
struct Activations {
  Hidden hidden;
  Bf16* queries = nullptr;  // [rows, heads, kKeyDim or head_dim]
  IndexQueries index_queries;
  float* scores = nullptr;  // For one chunk of rows at a time.
  size_t score_count = 0;
  int32_t* selection = nullptr;  // [rows, index_top_k]
  Bf16* attended = nullptr;      // [rows, heads * value_dim]
  std::vector<int32_t*> chosen;  // [rows, experts_per_token] Null for a dense layer.

  float* logits = nullptr;  // [logit_rows, vocabulary]
  Bf16* joined = nullptr;   // [rows, 2 * hidden] The input of eh_proj or input_proj.
  Hidden draft_input;       // Its output for all rows of a pass, from which drafting takes its first rows.

  // Under tensor parallelism.
  Bf16* partial = nullptr;        // [rows, hidden]
  Proposal* proposals = nullptr;  // [logit_rows, ranks, Stage::ProposalParts]
  int32_t* undecided = nullptr;   // [logit_rows]
};

struct LayerCache {
  KvCache grouped;  // A layer has this or `latent`.
  LatentCache latent;
  IndexPage* index = nullptr;  // Null for a layer without an indexer.
};

Activations LayOutActivations(const Stage& stage, Arena& arena);
std::vector<LayerCache> LayOutCaches(const Stage& stage, int pages, Arena& arena);

}  // namespace winnow
