#include "model/runner.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <functional>
#include <memory>
#include <numeric>
#include <utility>

#include <nlohmann/json.hpp>
#include "base/error.h"
#include "base/file.h"
#include "support/files.h"

namespace winnow::test {

std::vector<ScoredCase> ReadScoredCases(const nlohmann::json& list) {
  std::vector<ScoredCase> cases;
  for (const auto& entry : list) {
    ScoredCase& added = cases.emplace_back();
    entry.at("ids").get_to(added.ids);
    entry.at("logprobs").get_to(added.expected.target);
    entry.at("draft_logprobs").get_to(added.expected.drafts);
  }
  return cases;
}

const std::vector<ScoredCase>& ScoredCases() {
  static const auto kCases = ReadScoredCases(nlohmann::json::parse(ReadTextFile(kExpectedValues)).at("scored"));
  return kCases;
}

int32_t* Uploader::operator()(const std::vector<int32_t>& values) {
  const size_t bytes = values.size() * sizeof(int32_t);
  std::byte* const out = buffers_.emplace_back(device_.Allocate(bytes)).get();
  device_.Upload(out, values.data(), bytes);
  return reinterpret_cast<int32_t*>(out);
}

Rows Uploader::Run(int first_position, std::span<const int32_t> tokens) {
  std::vector<int32_t> positions(tokens.size());
  std::iota(positions.begin(), positions.end(), first_position);
  return {.count = static_cast<int>(tokens.size()),
          .slot = (*this)(std::vector<int32_t>(tokens.size(), 0)),
          .position = (*this)(positions),
          .token = (*this)({tokens.begin(), tokens.end()})};
}

std::vector<float> Download(Device& device, const float* values, size_t count) {
  std::vector<float> host(count);
  device.Download(host.data(), values, count * sizeof(float));
  device.Synchronize();
  return host;
}

Scorer::Scorer(Device& device, const Checkpoint& checkpoint, int longest, const RunOptions& options,
               Communicator* peers)
    : device_(device),
      options_(options),
      vocabulary_(checkpoint.config().vocabulary),
      context_(longest - 1 + options.draft_steps),
      drafts_write_cache_(options.draft_steps > 1 && !checkpoint.config().drafts_share_selection),
      upload_(device),
      rows_(upload_.Run(0, std::vector<int32_t>(context_ + 2))),
      state_(device.Allocate(sizeof(SequenceState))),
      logprobs_(device.Allocate(options.chunk * sizeof(TokenLogprob))),
      downloaded_(device.AllocatePinned(options.chunk * sizeof(TokenLogprob))) {
  const int rows = std::min(options.chunk, longest - 1);
  const int pages = CeilDiv(context_, options.shard.PageTokens());
  const int ranks = options.shard.context_ranks;
  std::vector<int> ends = options.cuts;
  ends.push_back(checkpoint.config().LayerCount());
  for (int begin = 0; const int end : ends) {
    const ModelOptions stage{.layers = LayerRange{std::exchange(begin, end), end},
                             .drafts = options.draft_steps > 0,
                             .rows = rows,
                             .logit_rows = rows,
                             .context = context_,
                             .rewind = options.draft_steps + 1,
                             .score_bytes = options.score_bytes,
                             .cache_format = options.cache_format,
                             .bf16_activations = options.bf16_activations,
                             .shard = options.shard,
                             .gathered_pages = ranks > 1 ? pages : 0};
    stages_.emplace_back(checkpoint, stage, options.far_page + pages, device, peers).RandomizeCaches(rows);
  }

  std::vector<int32_t> page_ids(pages);
  std::iota(page_ids.rbegin(), page_ids.rend(), 0);
  if (options.far_page > 0) std::iota(page_ids.begin() + pages / 2, page_ids.end(), options.far_page + pages / 2);
  table_ = {upload_(page_ids), pages};
  if (ranks > 1 && options.gathers) {
    std::vector<int32_t> line(static_cast<size_t>(pages) * ranks);
    for (int i = 0; i < pages * ranks; ++i) line[i] = i % ranks * pages + i / ranks;
    gathered_ = {table_.pages, pages, {upload_(line), pages * ranks}};
  }
  const SequenceState state{.top_logprobs = 0};
  device.Upload(state_.get(), &state, sizeof state);
  device.Synchronize();
}

Scores Scorer::Score(const std::vector<int32_t>& ids, int chunk) {
  const int length = static_cast<int>(ids.size()) - 1;
  WINNOW_CHECK(chunk <= options_.chunk && length + options_.draft_steps <= context_);
  WINNOW_CHECK(chunk == 1 || !drafts_write_cache_);
  std::vector<int32_t> padded = ids;
  padded.resize(rows_.count);
  device_.Upload(rows_.token, padded.data(), padded.size() * sizeof(int32_t));

  Model& last = stages_.back();
  Scores scores{.drafts = std::vector<std::vector<float>>(options_.draft_steps)};
  for (int first = 0; first < length; first += chunk) {
    const int count = std::min(chunk, length - first);
    // The chunk's rows, moved on by `positions`, with the tokens that lie `tokens` further on.
    const auto shifted = [&](int positions, int tokens) {
      const Rows rows{count, rows_.slot, rows_.position + first + positions, rows_.token + first + tokens};
      return Pass{rows, table_, first + positions + count};
    };
    const auto score = [&](int ahead, std::vector<float>& out, const std::function<const float*()>& operations) {
      const auto run = [&] {
        const float* const logits = operations();
        last.GatherLogits(count, nullptr);
        device_.Run(LogprobsOp{
            .count = count,
            .logits = logits,
            .rows = shifted(0, 0).rows,
            .sequences = {.states = reinterpret_cast<SequenceState*>(state_.get()), .vocabulary = vocabulary_},
            .tokens = rows_.token + first + ahead,
            .out = reinterpret_cast<TokenLogprob*>(logprobs_.get()),
            .stride = 1});
      };
      const std::unique_ptr<Graph> graph = options_.graph ? device_.Record(run) : nullptr;
      graph ? graph->Launch() : run();
      device_.Download(downloaded_.get(), logprobs_.get(), count * sizeof(TokenLogprob));
      device_.Synchronize();
      const auto* const entries = reinterpret_cast<const TokenLogprob*>(downloaded_.get());
      for (int i = 0; i < count && first + ahead + i <= length; ++i) out.push_back(entries[i].logprob);
    };

    Pass pass = shifted(0, 0);
    if (count > kMaxExactRows) pass.gathered = gathered_;
    score(1, scores.target, [&] {
      IntermediateTensors handoff;
      for (Model& stage : stages_) handoff = stage.Forward(pass, handoff);
      return last.Logits(count, nullptr);
    });
    for (int step = 0; step < options_.draft_steps; ++step) {
      const Pass draft_rows = shifted(step, step + 1);
      score(step + 2, scores.drafts[step], [&] {
        if (step == 0) last.CacheDraftRows(draft_rows);
        return last.Draft(step, draft_rows, nullptr);
      });
    }
  }
  return scores;
}

Scores Score(Device& device, const std::filesystem::path& folder, const std::vector<int32_t>& ids,
             const RunOptions& options) {
  return Scorer(device, Checkpoint(folder), static_cast<int>(ids.size()), options).Score(ids, options.chunk);
}

void ExpectWithinLimits(const Scores& actual, const Scores& expected, CacheFormat cache) {
  const bool is_fp8 = cache == CacheFormat::kFp8;
  const LogprobError target = CompareLogprobs(actual.target, expected.target);
  EXPECT_TRUE(target.IsWithin(is_fp8 ? kFp8TargetLimit : kTargetLimit)) << target.Text();
  std::string drafts;
  for (int step = 0; step < kDraftSteps; ++step) {
    const LogprobError draft = CompareLogprobs(actual.drafts.at(step), expected.drafts.at(step));
    EXPECT_TRUE(draft.IsWithin(is_fp8 ? kFp8DraftLimit : kDraftLimit)) << draft.Text() << " at step " << step;
    drafts += " " + draft.Text();
  }
  fmt::print("{:5} tokens: logprobs differ by {}, drafts by{}\n", actual.target.size() + 1, target.Text(), drafts);
}

}  // namespace winnow::test
