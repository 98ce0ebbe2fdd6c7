#include "engine/harness.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <condition_variable>
#include <filesystem>
#include <mutex>
#include <nlohmann/json.hpp>
#include <random>
#include <utility>

#include "base/file.h"
#include "support/devices.h"

namespace winnow::test {
namespace {

template <typename T>
void Append(std::vector<T>& to, const std::vector<T>& from) {
  to.insert(to.end(), from.begin(), from.end());
}

const nlohmann::json& Expected() {
  static const auto values = nlohmann::json::parse(ReadTextFile(kExpectedValues));
  return values;
}

}  // namespace

void Completion::Add(Update update) {
  EXPECT_FALSE(finish_reason) << "An update came after the last one.";
  EXPECT_TRUE(updates.empty() || update.prompt_logprobs.empty());
  Append(tokens, update.tokens);
  Append(logprobs, update.logprobs);
  Append(prompt_logprobs, update.prompt_logprobs);
  finish_reason = update.finish_reason;
  stop_token = update.stop_token;
  error = update.error;
  updates.push_back(std::move(update));
}

std::vector<int64_t> Completion::Fingerprint() const {
  std::vector<int64_t> words{static_cast<int>(finish_reason.value()), stop_token.value_or(-1)};
  words.insert(words.end(), tokens.begin(), tokens.end());
  for (const auto* list : {&prompt_logprobs, &logprobs}) {
    for (const Logprobs& position : *list) {
      words.push_back(std::bit_cast<int64_t>(position.chosen));
      for (const TokenLogprob& alternative : position.top) words.push_back(std::bit_cast<int64_t>(alternative));
    }
  }
  return words;
}

std::vector<Completion> Generate(Engine& engine, const std::vector<Request>& requests, const Observer& observer) {
  for (const Request& request : requests) engine.Validate(request);
  std::vector<Completion> completions(requests.size());
  std::vector<RequestId> ids;
  std::mutex mutex;
  std::condition_variable changed;
  size_t open = requests.size() + 1;
  const auto close = [&] {
    const std::scoped_lock lock(mutex);
    --open;
    changed.notify_one();
  };

  // The engine's thread submits them, in the callback of a request that needs no step.
  engine.Submit({.prompt = {0}, .max_tokens = 0}, [&](const Update&) {
    for (size_t i = 0; i < requests.size(); ++i) {
      ids.push_back(engine.Submit(requests[i], [&, i](Update update) {
        completions[i].Add(std::move(update));
        if (observer) observer(i, completions[i], ids);
        if (completions[i].finish_reason) close();
      }));
    }
    close();
  });
  std::unique_lock lock(mutex);
  changed.wait(lock, [&] { return open == 0; });
  return completions;
}

Completion GenerateOne(Engine& engine, const Request& request) { return Generate(engine, {request})[0]; }

std::vector<Completion> GenerateInTurn(Engine& engine, const std::vector<Request>& requests) {
  std::vector<Completion> completions;
  completions.reserve(requests.size());
  for (const Request& request : requests) completions.push_back(GenerateOne(engine, request));
  return completions;
}

bool RanWaves(const std::vector<Completion>& completions) {
  return std::ranges::any_of(completions, [](const Completion& completion) {
    return std::ranges::any_of(completion.updates, [](const Update& update) {
      return !update.finish_reason && update.accepted_drafts == std::ssize(update.tokens);
    });
  });
}

void ExpectSameResults(const std::vector<Completion>& actual, const std::vector<Completion>& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    EXPECT_EQ(actual[i].error, "") << "request " << i;
    EXPECT_EQ(actual[i].tokens, expected[i].tokens) << "request " << i;
    EXPECT_TRUE(actual[i].Fingerprint() == expected[i].Fingerprint()) << "logprobs or end of request " << i;
  }
}

Request Seeded(Tokens prompt, const Sampling& sampling, std::optional<int> max_tokens) {
  return {.prompt = std::move(prompt),
          .sampling = sampling,
          .seed = 5,
          .max_tokens = max_tokens,
          .ignore_eos = true,
          .logprobs = 2};
}

EngineOptions TinyOptions(DeviceKind kind, int drafts) {
  return {.model = kTinyModel,
          .device = TestOptions(kind),
          .max_model_len = 1536,
          .max_num_seqs = 12,
          .max_num_batched_tokens = kind == DeviceKind::kCpu ? 512 : kMaxExactRows,
          .enable_prefix_caching = false,
          .cudagraph_mode = GraphMode::kFullAndPiecewise,
          .num_speculative_tokens = drafts,
          .speculation = {.adaptive = false}};
}

EngineOptions WithLargeSteps(EngineOptions options) {
  options.max_num_batched_tokens = 2 * kMaxExactRows;
  options.bf16_activations = true;  // FP8 ones have wider limits, and tests of their own.
  return options;
}

void LinkTinyModel(const TempFolder& folder) {
  for (const auto& file : std::filesystem::directory_iterator(std::filesystem::absolute(kTinyModel))) {
    std::filesystem::create_symlink(file.path(), folder.path() / file.path().filename());
  }
}

void WriteModelWithoutIndexSharing(const TempFolder& folder) {
  LinkTinyModel(folder);
  auto config = nlohmann::json::parse(ReadTextFile(folder.path() / "config.json"));
  config.at("index_share_for_mtp_iteration") = false;
  folder.Write("config.json", config.dump());
}

void WriteModelWithNanEmbedding(const TempFolder& folder, int32_t token) {
  LinkTinyModel(folder);
  const char* name = "model.embed_tokens.weight";
  const auto index = nlohmann::json::parse(ReadTextFile(folder.path() / "model.safetensors.index.json"));
  const std::string shard = index.at("weight_map").at(name);
  std::string bytes = ReadTextFile(folder.path() / shard);
  uint64_t header_bytes = 0;
  bytes.copy(reinterpret_cast<char*>(&header_bytes), sizeof(header_bytes));
  const auto tensor = nlohmann::json::parse(bytes.substr(sizeof(header_bytes), header_bytes)).at(name);
  const size_t row_bytes = tensor.at("shape").at(1).get<size_t>() * sizeof(Bf16);
  const size_t start = sizeof(header_bytes) + header_bytes + tensor.at("data_offsets").at(0).get<size_t>();
  folder.Write(shard, bytes.replace(start + token * row_bytes, row_bytes, row_bytes, '\xFF'));
}

std::vector<Chat> ExpectedChats() {
  std::vector<Chat> chats;
  for (const auto& chat : Expected().at("chats")) chats.push_back({chat.at("prompt_ids"), chat.at("output_ids")});
  return chats;
}

LogprobError ScoredText::Compare(const Completion& scored) const {
  std::vector<float> actual(scored.prompt_logprobs.size());
  std::ranges::transform(scored.prompt_logprobs, actual.begin(),
                         [](const Logprobs& each) { return each.chosen.logprob; });
  return CompareLogprobs(actual, logprobs);
}

std::vector<ScoredText> ExpectedScores() {
  std::vector<ScoredText> texts;
  for (const auto& text : Expected().at("scored")) texts.push_back({text.at("ids"), text.at("logprobs")});
  return texts;
}

Tokens StoryPrompt(int number) {
  constexpr std::array kHeroes{592, 541, 545, 506, 552, 577, 583};  // Fox, hen, crab, mole, swan, goat, wolf.
  // [gMASK]<sop><|user|>Tell me a story about a HERO.<|assistant|><think>
  return {1001, 1002, 1004, 663, 664, 267, 462, 483, 267, kHeroes[number % kHeroes.size()], 13, 1005, 1007};
}

Tokens NoisyPrompt(int number, int length) {
  constexpr int kPlainTokens = 1000;
  const Tokens text = ExpectedScores().back().ids;
  std::mt19937 random(number);
  const auto first = text.begin() + static_cast<int>(random() % (text.size() - length));
  Tokens prompt(first, first + length);
  for (int32_t& token : prompt) {
    if (random() % 4 == 0) token = static_cast<int32_t>(random() % kPlainTokens);
  }
  return prompt;
}

}  // namespace winnow::test
