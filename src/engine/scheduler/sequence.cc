#include "engine/scheduler/sequence.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/random.h"

namespace winnow {
namespace {

// Dividing by less could overflow, and would pick the same token anyway.
constexpr float kLeastTemperature = 1e-5F;

bool Contains(const std::vector<int32_t>& tokens, int32_t token) {
  return std::ranges::find(tokens, token) != tokens.end();
}

// The device lists as many alternatives as the larger of the request's two counts.
Logprobs Trimmed(Logprobs logprobs, int alternatives) {
  logprobs.top.resize(std::min<size_t>(logprobs.top.size(), alternatives));
  return logprobs;
}

// From the chance that all drafts up to one are accepted, to the chance that it is if those before it were.
std::vector<float> ConditionalChances(std::span<const double> rates) {
  std::vector<float> chances;
  for (double reached = 1; const double rate : rates) {
    chances.push_back(reached > 0 ? static_cast<float>(rate / reached) : 0);
    reached = rate;
  }
  return chances;
}

}  // namespace

Sequence::Sequence(Request request, const EngineInfo& info, uint64_t fresh_seed, std::function<void()> wake)
    : request_(std::move(request)),
      tokens_(std::move(request_.prompt)),
      prompt_length_(Length()),
      limit_((request_.max_tokens ? prompt_length_ + *request_.max_tokens : info.max_model_len) - 1),
      round_length_(std::max(info.num_speculative_tokens, 1)) {
  if (request_.mask_source) {
    masks_ = std::make_unique<MaskBuilder>(std::move(request_.mask_source), info.vocabulary, std::move(wake));
  }
  if (!request_.ignore_eos) eos_tokens_ = info.eos_token_ids;
  if (!IsMasked()) chances_ = ConditionalChances(info.synthetic_rates);  // Chance would break through a mask.
  Sampling& sampling = request_.sampling;
  sampling.key = DeriveKey(request_.seed ? static_cast<uint64_t>(*request_.seed) : fresh_seed, request_.choice);
  sampling.top_k = std::max(sampling.top_k, 0);
  if (sampling.temperature < kLeastTemperature) sampling.temperature = 0;
}

int Sequence::TopLogprobs() const {
  return std::max(request_.logprobs.value_or(-1), request_.prompt_logprobs.value_or(-1));
}

std::optional<std::string> Sequence::PageText(int page, int page_tokens, bool with_next) const {
  const int first = page * page_tokens;
  const int count = page_tokens + (with_next ? 1 : 0);
  if (first + count > Length()) return std::nullopt;
  const std::string text(reinterpret_cast<const char*>(&tokens_[first]), count * sizeof(int32_t));
  return page == 0 ? text + request_.cache_salt : text;
}

Admission Sequence::Admit(int slot, bool with_history) {
  drafts_.clear();
  UpdateMasks();
  rows_in_flight_ = 1;  // The prefill ends with the newest token.
  round_position_ = 0;
  std::vector<TokenBias> biases;
  biases.reserve(request_.logit_bias->size());
  for (const auto& [token, bias] : *request_.logit_bias) biases.push_back({token, bias});
  return {
      .slot = slot,
      .state = {.position = Length() - 1,
                .limit = limit_,
                .top_logprobs = TopLogprobs(),
                .streak = chances_.empty() ? -1 : 0,
                .biases = static_cast<int32_t>(biases.size()),
                .sampling = request_.sampling},
      .chain = {tokens_.back()},
      .history = with_history || request_.sampling.Penalized() ? tokens_ : std::vector<int32_t>(),
      .prompt_length = prompt_length_,
      .biases = biases,
      .chances = chances_,
  };
}

Entry Sequence::Chain(int slot, int rows) const {
  return {.slot = slot,
          .rows = rows,
          .samples = rows,
          .masked = IsMasked(),
          .logprobs = request_.logprobs.has_value(),
          .top_logprobs = TopLogprobs()};
}

int Sequence::ReadyRows(const DraftPlan& draft_plan) const {
  int rows = 1 + std::min(static_cast<int>(drafts_.size()), draft_plan.depth);
  if (masks_) {
    const MaskBuilder::Status masked = masks_->Await();
    if (masked.rows < rows && !masked.complete && !draft_plan.waves) return 0;
    rows = std::min(rows, masked.rows);
  }
  if (draft_plan.waves) return rows_in_flight_ < rows ? 1 : 0;
  return rows_in_flight_ == 0 ? rows : 0;
}

Entry Sequence::SendRows(int slot, int rows) {
  Entry entry = Chain(slot, rows);
  entry.position = NextPosition();
  entry.penalized = request_.sampling.Penalized();
  for (int row = 0; row < rows; ++row, ++rows_in_flight_) {
    entry.chain_tokens.push_back(rows_in_flight_ == 0 ? tokens_.back() : drafts_[rows_in_flight_ - 1]);
  }
  return entry;
}

Entry Sequence::Chunk(int slot, int begin, int end, int scored_until) const {
  const bool samples = end == Length();
  Entry entry{.slot = slot,
              .rows = end - begin,
              .samples = samples ? 1 : 0,
              .masked = samples && IsMasked(),
              .logprobs = samples && request_.logprobs.has_value(),
              .top_logprobs = TopLogprobs(),
              .position = begin,
              .tokens = {tokens_.begin() + begin, tokens_.begin() + end},
              .first_scored = std::max(scored_until - begin, 0)};
  entry.tokens.push_back(samples ? -1 : tokens_[end]);
  entry.scored = std::max(std::min(end, ScoredRows()) - begin - entry.first_scored, 0);
  return entry;
}

void Sequence::AddMasks(const Entry& entry, int first_sample, Masks& masks) const {
  const int first_row = entry.chain_tokens.empty() ? 0 : entry.position - (Length() - 1);
  masks_->CopyTo(first_row, entry.samples, first_sample, masks);
}

void Sequence::UpdateMasks() {
  if (masks_) masks_->Follow(std::span(tokens_).subspan(prompt_length_), drafts_);
}

void Sequence::Emit(int32_t token, Update& update) {
  if (token < 0) {
    update.finish_reason = FinishReason::kError;
    update.error = masks_ ? "No token is allowed here, or the model's logits are not finite."
                          : "The model's logits are not finite.";
    return;
  }
  tokens_.push_back(token);
  update.tokens.push_back(token);
  if (Contains(eos_tokens_, token)) {
    update.finish_reason = FinishReason::kStop;
  } else if (Contains(*request_.stop_token_ids, token)) {
    update.finish_reason = FinishReason::kStop;
    update.stop_token = token;
  } else if (Length() > limit_) {
    update.finish_reason = FinishReason::kLength;
  }
}

std::optional<Update> Sequence::Absorb(const Entry& entry, Outcome outcome) {
  if (entry.samples > 0 && outcome.tokens.empty()) {
    AddDrafts(outcome.drafts);
    if (!outcome.drafts.empty()) UpdateMasks();
    return std::nullopt;
  }
  Update update;
  for (Logprobs& logprobs : outcome.prompt_logprobs) {
    if (!std::isfinite(logprobs.chosen.logprob)) {
      Emit(-1, update);
      return update;
    }
    prompt_logprobs_.push_back(Trimmed(std::move(logprobs), request_.prompt_logprobs.value_or(0)));
  }
  if (entry.samples == 0) {
    if (entry.position + entry.rows < limit_) return std::nullopt;
    update.finish_reason = FinishReason::kLength;
  }
  update.prompt_logprobs = std::exchange(prompt_logprobs_, {});

  for (size_t i = 0; i < outcome.tokens.size() && !update.finish_reason; ++i) Emit(outcome.tokens[i], update);
  for (size_t i = 0; entry.logprobs && i < update.tokens.size(); ++i) {
    update.logprobs.push_back(Trimmed(std::move(outcome.logprobs[i]), request_.logprobs.value_or(0)));
  }

  Verify(entry, outcome.tokens, update);
  AddDrafts(outcome.drafts);
  if (!update.finish_reason) UpdateMasks();
  return update;
}

void Sequence::Verify(const Entry& entry, std::span<const int32_t> samples, Update& update) {
  const auto accepted = static_cast<int>(std::ranges::mismatch(drafts_, samples).in1 - drafts_.begin());
  const bool goes_on = accepted == std::ssize(samples);
  const int next_position = (round_position_ + accepted) % round_length_;
  // A rejection takes the rest of its round with it.
  const int judged = goes_on ? accepted : accepted + round_length_ - next_position;
  update.drafts.assign(drafts_.begin(), drafts_.begin() + std::min<int64_t>(judged, std::ssize(drafts_)));
  update.accepted_drafts = std::min(accepted, static_cast<int>(update.tokens.size()));
  update.first_draft = round_position_;

  ConsumeDrafts(drafts_, samples);
  rows_in_flight_ = goes_on ? rows_in_flight_ - entry.samples : 0;
  round_position_ = goes_on ? next_position : 0;
}

void Sequence::AddDrafts(std::span<const int32_t> drafts) {
  drafts_.insert(drafts_.end(), drafts.begin(), drafts.end());
  drafts_.resize(std::min<size_t>(drafts_.size(), std::max(limit_ - Length(), 0)));
}

}  // namespace winnow
