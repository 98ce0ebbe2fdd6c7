#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "base/numeric.h"
#include "device/sequence_ops.h"
#include "engine/request.h"

// What the scheduler and the worker say to each other. These are plain values, and name sequences by slot.
namespace winnow {

// Gives a slot to a sequence.
struct Admission {
  int slot = 0;
  SequenceState state;
  std::vector<int32_t> chain;    // The first rows.
  std::vector<int32_t> history;  // The prompt, then the output so far. Only for penalties and for lookup drafts.
  int prompt_length = 0;
  std::vector<TokenBias> biases;
  std::vector<float> chances;  // Only with synthetic acceptance. They are the same for all.
};

// New entries of the page table.
struct PageGrant {
  int slot = 0;
  int first = 0;
  std::vector<int32_t> pages;
};

// Copies between a page and host memory: first of what it holds, and then of what it is to hold.
struct PageSwap {
  int32_t page = 0;
  int32_t store_to = -1;  // Host pages, or -1.
  int32_t load_from = -1;
};

struct Swaps {
  std::vector<PageSwap> awaited;     // In order. The step's rows wait for these...
  std::vector<PageSwap> background;  // ...and only the next step's for these.
};

// Copies a recurrent state from a snapshot to a sequence's slot.
struct Restore {
  int32_t snapshot = 0;
  int32_t slot = 0;
};

struct SlotChanges {
  std::vector<Admission> admissions;
  std::vector<PageGrant> grants;
  Swaps swaps;
  Swaps state_swaps;              // Their pages are slots.
  std::vector<Restore> restores;  // After those.
};

// The recurrent state after so many tokens, which end a page, is to be copied to another slot.
struct Snapshot {
  int tokens = 0;
  int32_t slot = 0;
};

// One sequence's consecutive rows: its chain, or a chunk of its prefill.
struct Entry {
  int slot = 0;
  int rows = 0;
  int samples = 0;  // The last rows sample: all of a chain, and one in the chunk that ends a prefill.
  bool masked = false;
  bool logprobs = false;  // Of the samples.
  int top_logprobs = -1;  // As in the slot's SequenceState.

  std::vector<Snapshot> snapshots;  // A chain has one at most, and may not get that far.

  // Of the first row. With one stage a chain has neither of these, since only the device knows them yet.
  int position = 0;
  std::vector<int32_t> chain_tokens;  // [rows] A chain's tokens. A wave is one row, and need not be the first.
  bool penalized = false;
  int32_t next_draft = -1;  // After the last row. Only the last stage knows it.

  // Only for a chunk.
  std::vector<int32_t> tokens;  // [rows + 1] Ends with the token after the chunk, or -1 if that is to be sampled.
  int first_scored = 0;         // The rows from this one on give prompt logprobs...
  int scored = 0;               // ...and this many of them.

  bool IsChain() const { return tokens.empty(); }
};

// How a step speculates. With one stage, only the depth counts.
struct DraftPlan {
  int depth = 0;       // Drafts that a chain is to have.
  bool waves = false;  // A chain's rows go in steps of their own, one after another.
  int refill = 0;      // A chain is lengthened once no more than this many drafts are left.
};

struct Step {
  SlotChanges changes;         // Made before the rows run.
  std::vector<Entry> entries;  // Chains first.
  int position_bound = 0;      // Above every position that the step may reach, drafting included.
  DraftPlan draft_plan;
  bool split_off = false;  // It has the chains or the short prompts of a mixed step, whose other chunks are the next.

  bool IsDecodeOnly() const { return entries.back().IsChain(); }
  int PrefillRows() const {
    int rows = 0;
    for (const Entry& entry : entries) rows += entry.IsChain() ? 0 : entry.rows;
    return rows;
  }
  // Where its chunks start, as a mean over their rows, or -1 if it has none.
  int PrefillPosition() const {
    int64_t sum = 0;
    for (const Entry& entry : entries) sum += entry.IsChain() ? 0 : int64_t{entry.rows} * entry.position;
    return IsDecodeOnly() ? -1 : static_cast<int>(sum / PrefillRows());
  }
  bool IsMasked() const { return std::ranges::any_of(entries, &Entry::masked); }
};

// The tokens that a masked step's samples may take.
struct Masks {
  static int Words(int vocabulary) { return CeilDiv(vocabulary, 32); }

  // The masks of this sample's chain were not ready, so the chain is withdrawn from the step and stays as it was.
  static constexpr int32_t kLate = -2;

  std::vector<int32_t> index;  // For each sample, a line of `bits`, -1 to allow everything, or kLate.
  std::vector<uint32_t> bits;  // [.., Words(vocabulary)]
};

// What came of an Entry.
struct Outcome {
  std::vector<int32_t> tokens;     // The samples that stand, if not stale or late. A last -1 could not be sampled.
  std::vector<Logprobs> logprobs;  // For each real token, if the entry asked.
  std::vector<int32_t> drafts;     // To add to the chain. Those that would pass the sequence's limit mean nothing.
  std::vector<Logprobs> prompt_logprobs;
};

// Takes the drafts that `tokens` confirm off a chain. It goes on only if they confirm one each.
inline void ConsumeDrafts(std::vector<int32_t>& drafts, std::span<const int32_t> tokens) {
  const auto [draft, token] = std::ranges::mismatch(drafts, tokens);
  drafts.erase(drafts.begin(), token == tokens.end() ? draft : drafts.end());
}

// How long a stage took over a step, or over one draft pass.
struct Timing {
  static constexpr int kDraftPass = -1;

  int stage = 0;
  int rows = 0;
  double milliseconds = 0;
  int passes = 0;             // Draft passes that one graph ran with the step, whose chains all had as many drafts.
  int prefill_position = -1;  // See Step.
  bool is_typical = true;  // Otherwise it predicts no other step, and counts only as time in which the stage was busy.
};

}  // namespace winnow
