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
namespace {

// Appends the log-softmax of line i at tokens[i], for as many lines as have a token.
void AppendLogprobs(const std::vector<float>& logits, size_t vocabulary, std::span<const int32_t> tokens,
                    std::vector<float>& out) {
  for (size_t i = 0; i < std::min(tokens.size(), logits.size() / vocabulary); ++i) {
    const std::span line(&logits[i * vocabulary], vocabulary);
    const float peak = std::ranges::max(line);
    double sum = 0;
    for (const float logit : line) sum += std::exp(logit - peak);
    out.push_back(line[tokens[i]] - peak - static_cast<float>(std::log(sum)));
  }
}

}  // namespace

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

double MeanDifference(std::span<const float> a, std::span<const float> b) {
  WINNOW_CHECK(a.size() == b.size());
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += std::abs(a[i] - b[i]);
  return sum / static_cast<double>(a.size());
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

Scores Score(Device& device, const std::filesystem::path& folder, const std::vector<int32_t>& ids,
             const RunOptions& options) {
  const Checkpoint checkpoint(folder);
  const size_t vocabulary = checkpoint.config().vocabulary;
  const int length = static_cast<int>(ids.size()) - 1;
  const int chunk = std::min(options.chunk, length);
  WINNOW_CHECK(chunk == 1 || options.draft_steps <= 1 || checkpoint.config().drafts_share_selection);
  const int context = length + options.draft_steps;
  const int pages = CeilDiv(context, kPageTokens);

  std::deque<Model> stages;
  std::vector<int> ends = options.cuts;
  ends.push_back(checkpoint.config().LayerCount());
  int begin = 0;
  for (const int end : ends) {
    const ModelOptions stage{.layers = LayerRange{std::exchange(begin, end), end},
                             .drafts = options.draft_steps > 0,
                             .rows = chunk,
                             .logit_rows = chunk,
                             .context = context,
                             .score_bytes = options.score_bytes,
                             .cache_format = options.cache_format};
    stages.emplace_back(checkpoint, stage, options.far_page + pages, device).RandomizeCaches(chunk);
  }
  Model& last = stages.back();

  Uploader upload(device);
  std::vector<int32_t> page_ids(pages);
  std::iota(page_ids.rbegin(), page_ids.rend(), 0);
  if (options.far_page > 0) std::iota(page_ids.begin() + pages / 2, page_ids.end(), options.far_page + pages / 2);
  const PageTable table{upload(page_ids), pages};
  std::vector<int32_t> padded = ids;
  padded.resize(ids.size() + options.draft_steps);

  Scores scores{.drafts = std::vector<std::vector<float>>(options.draft_steps)};
  for (int first = 0; first < length; first += chunk) {
    const int count = std::min(chunk, length - first);
    // The chunk's rows, moved on by `positions`, with the tokens that lie `tokens` further on.
    const auto shifted = [&](int positions, int tokens) {
      const Rows rows = upload.Run(first + positions, std::span(padded).subspan(first + tokens, count));
      return Pass{rows, table, first + positions + count};
    };
    const auto score = [&](int ahead, std::vector<float>& out, const std::function<const float*()>& operations) {
      const float* logits = nullptr;
      const auto run = [&] { logits = operations(); };
      const std::unique_ptr<Graph> graph = options.graph ? device.Record(run) : nullptr;
      graph ? graph->Launch() : run();
      const auto tokens = std::span(ids).subspan(std::min(first + ahead, length + 1));
      AppendLogprobs(Download(device, logits, count * vocabulary), vocabulary, tokens, out);
    };

    const Pass pass = shifted(0, 0);
    score(1, scores.target, [&] {
      Handoff handoff;
      for (Model& stage : stages) handoff = stage.Forward(pass, handoff);
      return last.Logits(count, nullptr);
    });
    for (int step = 0; step < options.draft_steps; ++step) {
      const Pass tips = shifted(step, step + 1);
      score(step + 2, scores.drafts[step], [&] {
        if (step == 0) last.CacheDraftRows(tips);
        return last.Draft(step, tips, nullptr);
      });
    }
  }
  return scores;
}

void ExpectWithinLimits(const Scores& actual, const Scores& expected, CacheFormat cache) {
  const double target = MeanDifference(actual.target, expected.target);
  EXPECT_LE(target, cache == CacheFormat::kBf16 ? kTargetLimit : kFp8TargetLimit);
  std::string drafts;
  for (int step = 0; step < kDraftSteps; ++step) {
    const double draft = MeanDifference(actual.drafts.at(step), expected.drafts.at(step));
    EXPECT_LE(draft, cache == CacheFormat::kBf16 ? kDraftLimit : kFp8DraftLimit) << "step " << step;
    drafts += fmt::format(" {:.3f}", draft);
  }
  fmt::print("{:5} tokens: logprobs differ by {:.3f}, drafts by{}\n", actual.target.size() + 1, target, drafts);
}

}  // namespace winnow::test
