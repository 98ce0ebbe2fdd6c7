#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "engine/request.h"
#include "engine/scheduler/mask_builder.h"
#include "engine/step.h"

namespace winnow {

// A request's tokens as far as the host has seen them, and the rules that end it. It outlasts any preemption.
class Sequence {
 public:
  // The request must be valid. `fresh_seed` is used if it has no seed. For `wake`, see MaskBuilder.
  Sequence(Request request, const EngineInfo& info, uint64_t fresh_seed, std::function<void()> wake = {});

  int Length() const { return static_cast<int>(tokens_.size()); }
  int prompt_length() const { return prompt_length_; }
  int32_t priority() const { return request_.priority; }
  // The first position that needs no row: that of the last token that the request may get.
  int limit() const { return limit_; }
  // How many of the first rows give prompt logprobs.
  int ScoredRows() const { return request_.prompt_logprobs ? prompt_length_ - 1 : 0; }
  bool NeedsNoRows() const { return limit_ < prompt_length_ && ScoredRows() == 0; }
  bool IsMasked() const { return masks_ != nullptr; }
  // Only of a masked one.
  const MaskBuilder& masks() const { return *masks_; }

  // What a full page's contents depend on, besides the pages before it: its tokens, and for the draft layer the next
  // one. Nothing if they are not all known yet.
  std::optional<std::string> PageText(int page, int page_tokens, bool with_next) const;

  // Drops the drafts, and returns the device's state for going on from the tokens seen so far.
  Admission Admit(int slot, bool with_history);
  Entry Chain(int slot, int rows) const;

  // In a pipeline, the host names a chain's rows: how many it can send now, from which position, and those rows.
  int ReadyRows(const DraftPlan& draft_plan) const;
  int NextPosition() const { return Length() - 1 + rows_in_flight_; }
  Entry SendRows(int slot, int rows);

  // The rows at positions [begin, end), of which those before `scored_until` already have their prompt logprobs.
  Entry Chunk(int slot, int begin, int end, int scored_until) const;

  // Adds masks for the entry's samples, which start at `first_sample`. See MaskBuilder::CopyTo.
  void AddMasks(const Entry& entry, int first_sample, Masks& masks) const;

  // Takes in a step's outcome, up to the token that ends the request. There is no update in the middle of a prefill,
  // for a stale wave, or for drafts alone.
  std::optional<Update> Absorb(const Entry& entry, Outcome outcome);

 private:
  int TopLogprobs() const;
  // Appends a sample, and sets the update's finish reason if it is the last.
  void Emit(int32_t token, Update& update);
  // Moves the chain past the samples, and tells the update what became of its drafts.
  void Verify(const Entry& entry, std::span<const int32_t> samples, Update& update);
  void AddDrafts(std::span<const int32_t> drafts);
  void UpdateMasks();

  Request request_;  // Without its prompt and its mask source.
  std::vector<int32_t> tokens_;
  int prompt_length_;
  int limit_;
  int round_length_;                       // The most drafts in a round.
  std::vector<int32_t> eos_tokens_;        // Empty if the request ignores them.
  std::vector<float> chances_;             // Of synthetic acceptance.
  std::vector<int32_t> drafts_;            // Guesses at what follows tokens_. With its last, they are the chain.
  int rows_in_flight_ = 0;                 // The chain's first rows, in a pipeline. Stale waves do not count.
  int round_position_ = 0;                 // Of the first draft.
  std::vector<Logprobs> prompt_logprobs_;  // Held until the first update.
  std::unique_ptr<MaskBuilder> masks_;
};

}  // namespace winnow
