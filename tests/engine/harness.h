#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "support/files.h"
#include "support/logprobs.h"

namespace winnow::test {

using Tokens = std::vector<int32_t>;

// All of one request's updates.
struct Completion {
  void Add(Update update);
  // Everything that must not depend on how the request was run, with floats as their bits.
  std::vector<int64_t> Fingerprint() const;

  Tokens tokens;
  std::vector<Logprobs> logprobs;
  std::vector<Logprobs> prompt_logprobs;
  std::vector<Update> updates;
  std::optional<FinishReason> finish_reason;
  std::optional<int32_t> stop_token;
  std::string error;
};

// Called after each update, on the engine's thread, with the request's index and all the requests' ids.
using Observer = std::function<void(size_t index, const Completion&, const std::vector<RequestId>& ids)>;

// Runs the requests to their ends. They reach the scheduler together, so the steps are the same in every run.
std::vector<Completion> Generate(Engine& engine, const std::vector<Request>& requests, const Observer& observer = {});
Completion GenerateOne(Engine& engine, const Request& request);
std::vector<Completion> GenerateInTurn(Engine& engine, const std::vector<Request>& requests);

// Whether some draft was accepted by a step that had no row for it.
bool RanWaves(const std::vector<Completion>& completions);
void ExpectSameResults(const std::vector<Completion>& actual, const std::vector<Completion>& expected);

// It runs to its length, with logprobs.
Request Seeded(Tokens prompt, const Sampling& sampling, std::optional<int> max_tokens);

// The bundled model, with a small cache, from which a repeated prompt gets nothing. Its depth is pinned, and no step
// is large enough for a GPU to round differently.
EngineOptions TinyOptions(DeviceKind kind, int drafts = 0);
EngineOptions WithLargeSteps(EngineOptions options);
// Fills `folder` with links to the bundled model's files, so that a test can replace one.
void LinkTinyModel(const TempFolder& folder);
// The bundled model as GLM-5 and DeepSeek are: each draft step selects its own keys and writes cache rows.
void WriteModelWithoutIndexSharing(const TempFolder& folder);
void WriteModelWithNanEmbedding(const TempFolder& folder, int32_t token);

struct Chat {
  Tokens prompt;
  Tokens output;
};
std::vector<Chat> ExpectedChats();

struct ScoredText {
  Tokens ids;
  std::vector<float> logprobs;

  LogprobError Compare(const Completion& scored) const;  // With its prompt logprobs.
};
std::vector<ScoredText> ExpectedScores();

// The number picks the story's hero.
Tokens StoryPrompt(int number);
// A stretch of text with random tokens strewn in, after which the model is unsure and its drafts often fail.
Tokens NoisyPrompt(int number, int length);
inline Request Endless() { return {.prompt = StoryPrompt(0), .ignore_eos = true}; }

}  // namespace winnow::test
