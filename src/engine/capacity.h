#pragma once

#include <algorithm>
#include <optional>

#include "device/tensors.h"
#include "engine/options.h"
#include "model/stage.h"

namespace winnow {

// The sizes that the scheduler keeps to and the worker allocates for.
struct Capacity {
  static constexpr int kMaxSize = 1 << 24;  // Of each. Sums then fit in 32 bits.

  int slots = 0;    // Sequences that run at once.
  int rows = 0;     // In a step. When serving, at least slots * chain.
  int context = 0;  // Tokens in a sequence.
  int pages = 0;    // When serving, at least ContextPages(), so that the oldest sequence can always go on.
  int chain = 1;    // Rows of a decoding sequence: its newest token, then its drafts.
  int drafts = 0;   // Made in each step. When serving, chain - 1.
  DraftMethod draft_method = DraftMethod::kMtp;
  NgramRange lookup;
  int top_logprobs = 0;
  int scored_rows = 0;        // Prompt rows whose logits are held at once, if that is more than the samples need.
  int stages = 1;             // Of the pipeline.
  int exact_rows = kMaxSize;  // In a larger step, the device may round differently.
  GraphMode graphs = GraphMode::kNone;
  bool prefix_caching = false;
  std::optional<LayerRange> layers;
  Shard shard;
  std::optional<CacheFormat> cache_format;
  bool bf16_activations = false;
  bool offloads = false;  // Some rank does, if not this one.
  int offloaded_layers = 0;
  size_t expert_cache_bytes = 0;
  bool swaps = false;  // Evicted pages go to host memory...
  int host_pages = 0;  // ...which has room for so many.
  int snapshots = 0;   // Of a recurrent model's state, without which it has no prefix caching.
  int host_snapshots = 0;

  int PageTokens() const { return shard.PageTokens(); }
  int PagesFor(int tokens) const { return CeilDiv(tokens, PageTokens()); }
  int ContextPages() const { return PagesFor(context); }
  // The most that a step may gather under -dcp: any one sequence, or a few long ones. Gathering changes the rounding.
  int GatheredPages() const {
    constexpr int kTokens = 512 << 10;
    return shard.context_ranks > 1 && rows > exact_rows ? PagesFor(std::clamp(kTokens, context, 4 * context)) : 0;
  }
  DraftNeeds Drafting() const { return DraftNeeds::Of(draft_method, drafts); }
  bool LooksUpDrafts() const { return drafts > 0 && lookup.max > 0; }
  int Samples() const { return slots * chain; }
  int LogitRows() const { return std::max(Samples(), scored_rows); }
  int Lookahead() const { return Drafting().lookahead; }
  // The largest step that runs from graphs. Offloaded experts are streamed for a larger one, which no graph records.
  int GraphRows() const { return offloads ? std::min(rows, kMaxExactRows) : rows; }
  // The largest step with prefill that runs from graphs. A larger one hides its launches, and padding could change how
  // it rounds.
  int PiecewisePrefillRows() const {
    return graphs == GraphMode::kPiecewise || graphs == GraphMode::kFullAndPiecewise ? std::min(rows, kMaxExactRows)
                                                                                     : 0;
  }

  ModelOptions ForModel() const {
    return {.layers = layers,
            .drafts = Drafting().mtp_layer,
            .rows = rows,
            .logit_rows = LogitRows(),
            .context = context,
            .slots = slots + snapshots,
            .rewind = std::max(chain, drafts + 1),
            .cache_format = cache_format,
            .bf16_activations = bf16_activations,
            .shard = shard,
            .gathered_pages = GatheredPages(),
            .offloaded_layers = offloaded_layers,
            .expert_cache_bytes = expert_cache_bytes};
  }
};

}  // namespace winnow
