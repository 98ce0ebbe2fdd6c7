// XGrammar as it is patched and serialised here, against Pattern's own matcher.

#include <gtest/gtest.h>
#include <xgrammar/xgrammar.h>
#include <nlohmann/json.hpp>

#include <random>
#include <string>
#include <vector>

#include "base/error.h"
#include "text/grammar/serialization.h"
#include "text/schema/pattern.h"

namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& message) {
  throw winnow::Error("{}", message);
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/, const std::string& message) {
  ADD_FAILURE() << message;
}

}  // namespace xgrammar

namespace winnow {
namespace {

std::string RandomPattern(std::mt19937& random, int depth) {
  const auto pick = [&](const std::vector<std::string>& choices) { return choices[random() % choices.size()]; };
  std::string pattern;
  for (auto parts = 1 + random() % 2; parts > 0; --parts) {
    if (depth > 0 && random() % 3 == 0) {
      pattern += "(" + RandomPattern(random, depth - 1);
      pattern += "|" + RandomPattern(random, depth - 1) + ")";
      pattern += pick({"", "", "?", "*", "+", "{2,}", "{1,3}", "{0,9}"});
    } else {
      pattern += pick({"a", "b", "[ab]", "[^a]", "[^]", "(ab)"});
      pattern += pick({"", "?", "*", "+", "{2}", "{0,2}", "{0,9}", "{3,10}", "{9,11}", "{9,}"});
    }
  }
  return pattern;
}

// Pieces of a JSON string, up to three characters long.
std::vector<std::string> Vocabulary() {
  const std::vector<std::string> letters = {"a", "b", "\\", "n", "\"", "é"};
  std::vector<std::string> tokens = letters;
  for (size_t i = 0; i < letters.size() * (1 + letters.size()); ++i) {
    for (const std::string& letter : letters) tokens.push_back(tokens[i] + letter);
  }
  return tokens;
}

TEST(Grammar, AllowsExactlyTheStringsOfAPattern) {
  const std::vector<std::string> vocabulary = Vocabulary();
  const xgrammar::TokenizerInfo tokens(vocabulary, xgrammar::VocabType::RAW, vocabulary.size() + 1,
                                       {{int(vocabulary.size())}});
  xgrammar::GrammarCompiler compiler(tokens, /*max_threads=*/1);
  std::vector<uint32_t> mask(xgrammar::GetBitmaskSize(tokens.GetVocabSize()));
  int64_t words = std::ssize(mask);
  DLTensor tensor{
      .data = mask.data(), .device = {kDLCPU, 0}, .ndim = 1, .dtype = xgrammar::GetBitmaskDLType(), .shape = &words};

  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const std::string source = "^" + RandomPattern(random, 1) + "$";
    const Pattern pattern = Pattern::Parse(source);
    std::string bytes;
    grammar::Serialize(
        compiler.CompileJSONSchema(nlohmann::json{{"type", "string"}, {"pattern", pattern.ForJsonString()}}.dump()),
        bytes);
    xgrammar::GrammarMatcher matcher(grammar::Deserialize(bytes, tokens));
    ASSERT_TRUE(matcher.AcceptString("\""));

    for (std::string text = "\""; text.size() < 40;) {
      SCOPED_TRACE(testing::Message() << source << " after " << text);
      matcher.FillNextTokenBitmask(&tensor);
      std::vector<int> going_on;
      for (int token = 0; token < std::ssize(vocabulary); ++token) {
        const bool accepted = matcher.AcceptToken(token);
        if (accepted) matcher.Rollback();
        ASSERT_EQ((mask[token / 32] >> (token % 32) & 1) != 0, accepted) << vocabulary[token];
        const std::string longer = text + vocabulary[token];
        if (!longer.ends_with('"') || !nlohmann::json::accept(longer)) {
          if (accepted) going_on.push_back(token);
          continue;
        }
        int64_t budget = INT32_MAX;
        ASSERT_EQ(accepted, pattern.Matches(nlohmann::json::parse(longer).get<std::string>(), budget)) << longer;
      }
      if (going_on.empty()) break;
      const int token = going_on[random() % going_on.size()];
      matcher.AcceptToken(token);
      text += vocabulary[token];
    }
  }
}

}  // namespace
}  // namespace winnow
