// A seeded request's tokens and logprobs are the same, bit for bit, however the engine comes to compute them.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <memory>
#include <numeric>
#include <ranges>
#include <utility>

#include "engine/capacity.h"
#include "engine/harness.h"
#include "model/model.h"
#include "support/devices.h"

namespace winnow::test {
namespace {

// Nine requests, so that a graph has padding. The noisy ones cross index_topk and a page's end, or start beyond both.
std::vector<Request> MixedRequests() {
  std::vector<Request> requests{
      {.prompt = NoisyPrompt(0, 118), .prompt_logprobs = 1},
      {.prompt = NoisyPrompt(1, 52), .sampling = {.temperature = 2, .min_p = 0.02}},
      {.prompt = NoisyPrompt(2, 110), .sampling = {.repetition_penalty = 1.8, .frequency_penalty = 1}},
      {.prompt = NoisyPrompt(3, 45),
       .sampling = {.temperature = 3, .top_k = 40, .top_p = 0.95, .repetition_penalty = 1.3, .presence_penalty = -1}},
      {.prompt = NoisyPrompt(4, 185), .sampling = {.temperature = 3, .top_p = 0.9}},
      {.prompt = StoryPrompt(0)},
      {.prompt = StoryPrompt(1), .sampling = {.temperature = 1}},
      {.prompt = StoryPrompt(2), .sampling = {.temperature = 1.3, .top_k = 5}},
      {.prompt = StoryPrompt(3), .sampling = {.temperature = 1, .presence_penalty = 2, .frequency_penalty = 2}},
  };
  for (int i = 0; i < std::ssize(requests); ++i) {
    requests[i].seed = 100 + i;
    requests[i].max_tokens = 30 + i;
    requests[i].ignore_eos = true;
    if (i != 6) requests[i].logprobs = i % 4;
  }
  return requests;
}

class Invariance : public OnEachDevice {
 protected:
  // Each request alone, with no drafts and no graphs.
  const std::vector<Completion>& Plainest() const {
    static std::map<DeviceKind, std::vector<Completion>> by_device;
    std::vector<Completion>& completions = by_device[GetParam()];
    if (completions.empty()) {
      EngineOptions options = TinyOptions(GetParam());
      options.enforce_eager = true;
      Engine engine(options);
      for (const Request& request : MixedRequests()) completions.push_back(GenerateOne(engine, request));
    }
    return completions;
  }

  EngineStats ExpectPlainestResults(const EngineOptions& options) const {
    Engine engine(options);
    ExpectSameResults(Generate(engine, MixedRequests()), Plainest());
    const EngineStats stats = engine.Stats();
    if (options.num_speculative_tokens > 0) {
      EXPECT_GT(stats.accepted_per_position.back(), 0);
      EXPECT_GE(stats.drafts - stats.accepted_per_position.front(), 5) << "Too few first drafts were rejected.";
    }
    return stats;
  }
};
WINNOW_TEST_ON_EACH_DEVICE(Invariance);

TEST_P(Invariance, HoldsForAnyNumberOfDraftsBesideOtherRequests) {
  for (const int drafts : {0, 1, 3, 5}) {
    SCOPED_TRACE(testing::Message() << drafts << " drafts");
    ExpectPlainestResults(TinyOptions(GetParam(), drafts));
  }
}

TEST_P(Invariance, HoldsWithoutGraphs) {
  EngineOptions options = TinyOptions(GetParam(), 3);
  options.enforce_eager = true;
  ExpectPlainestResults(options);
}

TEST_P(Invariance, HoldsForOneRequestAtATime) {
  EngineOptions options = TinyOptions(GetParam(), 5);
  options.max_num_seqs = 1;
  ExpectPlainestResults(options);
}

TEST_P(Invariance, HoldsForAnyChunkSize) {
  for (const int rows : {1, 7, 65}) {
    SCOPED_TRACE(testing::Message() << rows << " rows");
    EngineOptions options = TinyOptions(GetParam(), rows == 1 ? 0 : 1);
    options.max_num_seqs = std::nullopt;
    options.max_num_batched_tokens = rows;
    ExpectPlainestResults(options);
  }
}

TEST_P(Invariance, HoldsUnderPreemption) {
  for (const int drafts : {0, 3}) {
    EngineOptions options = TinyOptions(GetParam(), drafts);
    options.max_model_len = 256;
    options.num_gpu_blocks_override = 6;
    EXPECT_GT(ExpectPlainestResults(options).preemptions, 0);
  }
}

TEST_P(Invariance, KeepsPenaltiesAndPromptLogprobsAcrossPreemption) {
  // The first request outgrows its page when the second is in its prefill (with short chunks) or its output.
  const std::vector<Request> requests{
      {.prompt = NoisyPrompt(5, 50), .max_tokens = 30, .ignore_eos = true},
      {.prompt = NoisyPrompt(6, 140),
       .sampling = {.temperature = 1, .repetition_penalty = 1.5, .presence_penalty = 2, .frequency_penalty = 2},
       .seed = 1,
       .max_tokens = 50,
       .ignore_eos = true,
       .prompt_logprobs = 2},
  };
  Engine roomy(TinyOptions(GetParam()));
  const std::vector<Completion> expected = Generate(roomy, requests);
  ASSERT_EQ(expected[1].prompt_logprobs.size(), 139);
  for (const int rows : {4, 512}) {
    EngineOptions options = TinyOptions(GetParam());
    options.max_model_len = 256;
    options.max_num_seqs = 2;
    options.max_num_batched_tokens = rows;
    options.num_gpu_blocks_override = 4;
    Engine engine(options);
    ExpectSameResults(Generate(engine, requests), expected);
    EXPECT_EQ(engine.Stats().preemptions, 1);
    EXPECT_EQ(engine.Stats().prompt_tokens, 190);
  }
}

TEST_P(Invariance, HoldsWithoutIndexSharing) {
  const TempFolder folder;
  WriteModelWithoutIndexSharing(folder);
  EngineOptions options = TinyOptions(GetParam(), 3);
  options.model = folder.path();
  ExpectPlainestResults(options);
}

// Drafts from the model itself, with none of the engine: one pass over the whole text, and sampling on the host.
class DirectDrafter {
 public:
  DirectDrafter(const EngineOptions& options, const Tokens& text)
      : device_(OpenDevice(options.device)),
        checkpoint_(options.model),
        model_(checkpoint_, {.drafts = true, .rows = kContext, .logit_rows = 1, .context = kContext},
               CeilDiv(kContext, kPageTokens), *device_) {
    Tokens counting(kContext);
    std::iota(counting.begin(), counting.end(), 0);
    const int count = static_cast<int>(text.size()) - 1;
    pass_ = {.rows = {.count = count, .slot = Put(Tokens(count)), .position = Put(counting), .token = Put(text)},
             .page_table = {.pages = Put(counting), .stride = CeilDiv(kContext, kPageTokens)},
             .position_bound = kContext};
    model_.Forward(pass_);
    pass_.rows.token = Put({text.begin() + 1, text.end()});
    model_.CacheDraftRows(pass_);
  }

  // The drafts that follow text[position]. It may overwrite cache rows from there on, so go from last to first.
  Tokens Draft(int position, int count, uint64_t key, float temperature) {
    Tokens drafts;
    std::vector<float> logits(checkpoint_.config().vocabulary);
    for (int step = 0; step < count; ++step) {
      Pass tip = pass_;
      const int row = position - 1 + step;
      tip.rows = {.count = 1, .slot = Put({0}), .position = Put({row}), .token = Put({step > 0 ? drafts.back() : 0})};
      device_->Download(logits.data(), model_.Draft(step, tip, tip.rows.position), logits.size() * sizeof(float));
      device_->Synchronize();
      for (int token = 0; token < std::ssize(logits); ++token) {
        logits[token] = logits[token] / temperature + GumbelNoise(DeriveKey(key, row + 2), token);
      }
      drafts.push_back(static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin()));
    }
    return drafts;
  }

 private:
  static constexpr int kContext = 256;

  int32_t* Put(const Tokens& values) {
    const Buffer& buffer = buffers_.emplace_back(device_->Allocate(values.size() * sizeof(int32_t)));
    device_->Upload(buffer.get(), values.data(), values.size() * sizeof(int32_t));
    return reinterpret_cast<int32_t*>(buffer.get());
  }

  std::unique_ptr<Device> device_;
  Checkpoint checkpoint_;
  Model model_;
  std::vector<Buffer> buffers_;
  Pass pass_;
};

void ExpectDirectDrafts(const EngineOptions& options, const Request& request, const Completion& completion) {
  Tokens text = request.prompt;
  text.insert(text.end(), completion.tokens.begin(), completion.tokens.end());
  DirectDrafter direct(options, text);
  const uint64_t key = DeriveKey(request.seed.value(), request.choice);
  int position = static_cast<int>(text.size()) - 1;
  size_t compared = 0;
  for (const Update& update : completion.updates | std::views::reverse) {
    position -= static_cast<int>(update.tokens.size());
    const auto count = static_cast<int>(update.drafts.size());
    EXPECT_EQ(update.drafts, direct.Draft(position, count, key, request.sampling.temperature)) << "at " << position;
    compared += update.drafts.size();
  }
  EXPECT_GT(compared, completion.tokens.size() / 2);
}

// Allows one text only.
class Dictation : public MaskSource {
 public:
  explicit Dictation(Tokens text) : text_(std::move(text)) {}

  void Allow(std::span<const int32_t> output, std::span<const int32_t> drafts, std::span<uint32_t> mask) override {
    const int32_t token = text_.at(output.size() + drafts.size());
    mask[token / 32] = 1U << (token % 32);
  }

 private:
  Tokens text_;
};

// A wrong draft only lowers acceptance, so no other test would see one.
TEST_P(Invariance, DraftsAreTheModelsOwnForAnyChunkSize) {
  const TempFolder unshared;
  WriteModelWithoutIndexSharing(unshared);
  const Request unmasked{
      .prompt = NoisyPrompt(7, 140), .sampling = {.temperature = 2}, .seed = 7, .max_tokens = 32, .ignore_eos = true};
  // Noise in the output keeps the drafts near ties, where a small mistake changes them.
  Request dictated = unmasked;
  dictated.prompt = NoisyPrompt(8, 100);
  dictated.max_tokens = 50;
  dictated.mask_source = std::make_shared<Dictation>(NoisyPrompt(9, 50));
  const std::vector<Request> requests{dictated, unmasked};
  for (const std::filesystem::path& model : {std::filesystem::path(kTinyModel), unshared.path()}) {
    for (const int rows : {11, 512}) {
      SCOPED_TRACE(testing::Message() << model << " in chunks of " << rows);
      EngineOptions options = TinyOptions(GetParam(), 4);
      options.model = model;
      options.max_num_seqs = 2;
      options.max_num_batched_tokens = rows;
      Engine engine(options);
      const std::vector<Completion> completions = Generate(engine, requests);
      for (size_t i = 0; i < requests.size(); ++i) ExpectDirectDrafts(options, requests[i], completions[i]);
    }
  }
}

}  // namespace
}  // namespace winnow::test
