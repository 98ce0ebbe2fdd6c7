#include "server/generation/choice.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include "base/file.h"
#include "support/files.h"

namespace winnow {
namespace {

constexpr int32_t kEos = 1004;

std::string RandomText(std::mt19937& random, int pieces) {
  static const std::vector<std::string> kPieces = {" the", " fox", "o", "x", " ", "ή", "北", "🌾"};
  std::string text;
  for (int i = 0; i < pieces; ++i) text += kPieces[random() % kPieces.size()];
  return text;
}

// The sum of the events, when steps of one to six tokens deliver `tokens`, which end in an EOS.
ChoiceEvent DecodeInSteps(ChoiceDecoder decoder, const std::vector<int32_t>& tokens, std::mt19937& random) {
  ChoiceEvent whole;
  for (auto next = tokens.begin(); !whole.finish;) {
    const auto end = next + std::min<int64_t>(1 + random() % 6, tokens.end() - next);
    Update update{.tokens = {next, end}};
    for (; next != end; ++next) update.logprobs.push_back({.chosen = {*next, 0}});
    if (end == tokens.end()) update.finish_reason = FinishReason::kStop;
    whole.Append(decoder.Decode(update));
  }
  return whole;
}

TEST(ChoiceDecoder, EndsAtTheSameTokenAndTextHoweverStepsDivideTheTokens) {
  const Tokenizer tokenizer(test::kTinyModel);
  std::mt19937 random(1);
  int stopped = 0;
  constexpr int kTrials = 2000;
  for (int trial = 0; trial < kTrials; ++trial) {
    const std::string text = RandomText(random, 30);
    const std::string stop = RandomText(random, 2);
    const bool include = trial % 2 == 0;
    SCOPED_TRACE(testing::Message() << text << " | " << stop);
    std::vector<int32_t> tokens = tokenizer.Encode(text, false);
    tokens.push_back(kEos);

    const GenerationRequest request{
        .prompts = {{1}}, .stop = StopStrings({stop}), .include_stop_str_in_output = include};
    const ChoiceEvent whole = DecodeInSteps(ChoiceDecoder(request, 0, &tokenizer), tokens, random);

    std::vector<int32_t> kept;
    for (std::string bytes; kept.size() < tokens.size() && bytes.find(stop) == std::string::npos;) {
      kept.push_back(tokens[kept.size()]);
      bytes += tokenizer.TokenBytes(kept.back());
    }
    const size_t at = text.find(stop);
    const bool found = at != std::string::npos;
    ASSERT_EQ(whole.tokens, kept);
    ASSERT_EQ(whole.logprobs.size(), kept.size());
    ASSERT_EQ(whole.text, found ? text.substr(0, at) + (include ? stop : "") : text);
    ASSERT_EQ(whole.finish->stop_string.value_or(""), found ? stop : "");
    stopped += found ? 1 : 0;
  }
  EXPECT_GT(stopped, kTrials / 5);
  EXPECT_LT(stopped, kTrials * 4 / 5);
}

GenerationRequest RequestWithTool(const CallFormat& calls) {
  GenerationRequest request{.prompts = {{1}}, .syntax = ReplySyntax{.reasoning = true, .calls = calls}};
  request.syntax->tools.Add("f", nullptr);
  return request;
}

ChoiceEvent DecodeAtOnce(const GenerationRequest& request, const Tokenizer& tokenizer, std::vector<int32_t> tokens) {
  return ChoiceDecoder(request, 0, &tokenizer)
      .Decode({.tokens = std::move(tokens), .finish_reason = FinishReason::kStop});
}

// Also for markup in disorder, and for stop strings that hold back a tag without ever matching.
TEST(ChoiceDecoder, GivesTheSamePartsHoweverStepsDivideTheTokens) {
  const Tokenizer tokenizer(test::kTinyModel);
  const std::vector<std::string> pieces = {"<think>",
                                           "</think>",
                                           "<tool_call>",
                                           "<tool_call>f<arg_key>",
                                           "</arg_key><arg_value>",
                                           "</arg_value>",
                                           "</tool_call>",
                                           R"(<tool_call>{"name": "f", "arguments": {)",
                                           "<｜DSML｜invoke name=\"f\">",
                                           "<｜DSML｜parameter name=\"a\">",
                                           "</｜DSML｜parameter>",
                                           "</｜DSML｜invoke>",
                                           "}",
                                           "\"",
                                           "<",
                                           " ",
                                           "🌾"};
  std::mt19937 random(1);
  for (const CallFormat& calls : {kGlmCalls, kDsmlCalls, kJsonCalls}) {
    const GenerationRequest plain = RequestWithTool(calls);
    GenerationRequest holding = plain;
    holding.stop = StopStrings({"><#", "</think>#", "call>f<arg#"});
    int with_calls = 0;
    for (int trial = 0; trial < 500; ++trial) {
      std::string text;
      for (int i = 0; i < 12; ++i) text += pieces[random() % pieces.size()];
      SCOPED_TRACE(text);
      std::vector<int32_t> tokens = tokenizer.Encode(text, false);
      tokens.push_back(kEos);
      const ChoiceEvent whole = DecodeAtOnce(plain, tokenizer, tokens);
      const ChoiceEvent sum = DecodeInSteps(ChoiceDecoder(holding, 0, &tokenizer), tokens, random);
      ASSERT_EQ(sum.parts, whole.parts);
      ASSERT_EQ(sum.finish->calls_tools, whole.finish->calls_tools);
      with_calls += whole.finish->calls_tools ? 1 : 0;
    }
    EXPECT_GT(with_calls, 10);
  }
}

TEST(ChoiceDecoder, TakesATagSpelledInOtherTokensForText) {
  const Tokenizer tokenizer(test::kTinyModel);
  const std::string text = "<tool_call>f</tool_call>";
  const std::string reply = tokenizer.MarkAsText(text) + text + "<|user|>";
  const ChoiceEvent whole = DecodeAtOnce(RequestWithTool(kGlmCalls), tokenizer, tokenizer.EncodeMarked(reply, false));
  EXPECT_EQ(whole.parts, (std::vector<ReplyPart>{{.text = text}, {ReplyPart::Kind::kCall, "f", "{}"}}));
}

TEST(ChoiceDecoder, KeepsASpecialTokenThatIsPartOfATag) {
  std::string file = ReadTextFile(std::filesystem::path(test::kTinyModel) / "tokenizer.json");
  for (size_t at = 0; (at = file.find("<sop>")) != std::string::npos;) file.replace(at, 5, "｜DSML｜");
  const TempFolder folder;
  folder.Write("tokenizer.json", file);
  const Tokenizer tokenizer(folder.path());
  const auto tokens = tokenizer.Encode("[gMASK]<｜DSML｜invoke name=\"f\"></｜DSML｜invoke><|user|>", false);
  ASSERT_TRUE(tokenizer.IsSpecial(tokens[2]));
  EXPECT_EQ(DecodeAtOnce(RequestWithTool(kDsmlCalls), tokenizer, tokens).parts,
            (std::vector<ReplyPart>{{ReplyPart::Kind::kCall, "f", "{}"}}));
}

}  // namespace
}  // namespace winnow
