#include "engine/executor/step_tables.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/numeric.h"
#include "base/packer.h"
#include "engine/spec/verifier.h"

namespace winnow {
namespace {

constexpr size_t kTableAlignment = 16;

// The device lists the alternatives in order of id.
Logprobs ReadLogprobs(const TokenLogprob* line, int alternatives) {
  Logprobs result{.chosen = line[0], .top = {line + 1, line + 1 + alternatives}};
  std::ranges::stable_sort(result.top, std::greater(), [](const TokenLogprob& t) { return OrderedKey(t.logprob); });
  return result;
}

}  // namespace

StepSize StepSize::Of(const Step& step) {
  StepSize size;
  for (const Entry& entry : step.entries) {
    size.rows += entry.rows;
    size.samples += entry.samples;
    size.runs += entry.samples > 0 ? 1 : 0;
    size.scored += entry.scored;
  }
  return size;
}

StepSize StepSize::Largest(const Capacity& capacity) {
  return {.rows = capacity.rows,
          .samples = capacity.Samples(),
          .runs = capacity.slots,
          .scored = capacity.scored_rows > 0 ? capacity.rows : 0};
}

StepInputs::StepInputs(std::byte* block, const StepSize& size) {
  Packer packer(block, kTableAlignment);
  rows = {.count = size.rows,
          .slot = packer.Take<int32_t>(size.rows + 1),
          .position = packer.Take<int32_t>(size.rows),
          .token = packer.Take<int32_t>(size.rows)};
  next_token = packer.Take<int32_t>(size.rows);
  snapshots = packer.Take<int32_t>(size.rows);
  sample_row = packer.Take<int32_t>(size.samples);
  runs = packer.Take<SampledRun>(size.runs);
  scored_row = packer.Take<int32_t>(size.scored);
  scored_token = packer.Take<int32_t>(size.scored);
  bytes = packer.used();
}

void StepInputs::Write(const Step& step, const StepSize& size) const {
  StepSize at;
  std::fill_n(snapshots, size.rows, -1);
  for (const Entry& entry : step.entries) {
    const bool chain = entry.IsChain();
    for (const Snapshot& snapshot : entry.snapshots) {
      const int row = chain ? 0 : snapshot.tokens - 1 - entry.position;
      std::fill_n(snapshots + at.rows + row, chain ? entry.rows : 1, snapshot.slot);
    }
    const std::vector<int32_t>& tokens = chain ? entry.chain_tokens : entry.tokens;
    const bool named = !tokens.empty() && entry.slot >= 0;
    for (int j = 0; j < entry.rows; ++j) {
      rows.slot[at.rows + j] = entry.slot;
      rows.position[at.rows + j] = named ? entry.position + j : ChainIndex(j);
      rows.token[at.rows + j] = named ? tokens[j] : -1;
      next_token[at.rows + j] = chain ? entry.next_draft : entry.tokens[j + 1];
    }
    for (int j = entry.first_scored; j < entry.first_scored + entry.scored; ++j, ++at.scored) {
      scored_row[at.scored] = at.rows + j;
      scored_token[at.scored] = entry.tokens[j + 1];
    }
    at.rows += entry.rows;
    if (entry.samples == 0) continue;
    const int first_row = at.rows - entry.samples;
    runs[at.runs++] = {.first_row = first_row, .first_sample = at.samples, .length = entry.samples};
    for (int row = first_row; row < at.rows; ++row) sample_row[at.samples++] = row;
  }

  for (; at.rows < size.rows; ++at.rows) {
    rows.slot[at.rows] = rows.token[at.rows] = next_token[at.rows] = -1;
    rows.position[at.rows] = ChainIndex(0);
    if (at.samples < size.samples) sample_row[at.samples++] = at.rows;
  }
  rows.slot[size.rows] = -1;
  std::fill(runs + at.runs, runs + size.runs, SampledRun{.first_row = size.rows});
}

StepOutputs::StepOutputs(std::byte* block, const StepSize& size, const Capacity& capacity)
    : run_count(size.runs),
      draft_count(VerifierFor(capacity).PassesInStep(capacity.drafts)),
      stride(1 + capacity.top_logprobs) {
  Packer packer(block, kTableAlignment);
  drafts = packer.Take<int32_t>(static_cast<size_t>(draft_count) * size.runs);
  emitted = packer.Take<int32_t>(size.runs);
  samples = packer.Take<int32_t>(size.samples);
  bytes_without_logprobs = packer.used();
  logprobs = packer.Take<TokenLogprob>(static_cast<size_t>(size.samples) * stride);
  prompt_logprobs = packer.Take<TokenLogprob>(static_cast<size_t>(size.scored) * stride);
  bytes = packer.used();
}

size_t StepOutputs::BytesFor(const Step& step) const {
  const auto wants_logprobs = [](const Entry& entry) { return entry.logprobs || entry.scored > 0; };
  return std::ranges::any_of(step.entries, wants_logprobs) ? bytes : bytes_without_logprobs;
}

std::vector<Outcome> StepOutputs::Read(const Step& step) const {
  std::vector<Outcome> outcomes;
  outcomes.reserve(step.entries.size());
  StepSize at;
  for (const Entry& entry : step.entries) {
    Outcome& outcome = outcomes.emplace_back();
    for (int j = 0; j < entry.scored; ++j) {
      const TokenLogprob* line = prompt_logprobs + int64_t{at.scored++} * stride;
      outcome.prompt_logprobs.push_back(ReadLogprobs(line, entry.top_logprobs));
    }
    if (entry.samples == 0) continue;

    outcome.tokens.assign(samples + at.samples, samples + at.samples + emitted[at.runs]);
    for (int j = 0; entry.logprobs && j < emitted[at.runs] && outcome.tokens[j] >= 0; ++j) {
      outcome.logprobs.push_back(ReadLogprobs(logprobs + int64_t{at.samples + j} * stride, entry.top_logprobs));
    }
    // As AppendDraftsOp puts them in the chain.
    for (int j = 0; j < std::min(step.draft_plan.depth, draft_count) && !outcome.tokens.empty(); ++j) {
      outcome.drafts.push_back(std::max(drafts[j * run_count + at.runs], 0));
    }
    at.samples += entry.samples;
    ++at.runs;
  }
  return outcomes;
}

StepMasks::StepMasks(std::byte* block, const StepSize& size, size_t words) {
  Packer packer(block, kTableAlignment);
  index = packer.Take<int32_t>(size.samples);
  bits = packer.Take<uint32_t>(words);
  bytes = packer.used();
}

void StepMasks::Write(const Masks& masks, const StepSize& size) const {
  std::fill(std::ranges::copy(masks.index, index).out, index + size.samples, -1);
  std::ranges::copy(masks.bits, bits);
}

}  // namespace winnow
