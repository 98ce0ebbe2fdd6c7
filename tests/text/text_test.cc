// Agreement with `tokenizers` and `jinja2` is tested from Python, beside this file.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <thread>

#include "base/error.h"
#include "support/files.h"
#include "text/detokenizer.h"
#include "text/stop_matcher.h"
#include "text/tokenizer.h"
#include "text/unicode.h"

namespace winnow {
namespace {

const Tokenizer& TinyTokenizer() {
  static const Tokenizer tokenizer(test::kTinyModel);
  return tokenizer;
}

TEST(TokenizerTest, DescribesSingleTokens) {
  const Tokenizer& tokenizer = TinyTokenizer();
  EXPECT_EQ(tokenizer.size(), 1017);
  EXPECT_EQ(tokenizer.FindToken("<|user|>"), 1004);
  EXPECT_EQ(tokenizer.FindToken("<|user|>a"), std::nullopt);
  EXPECT_EQ(tokenizer.FindToken("\xF0"), 172);
  EXPECT_TRUE(tokenizer.IsSpecial(1004));
  EXPECT_FALSE(tokenizer.IsSpecial(1007));
  EXPECT_EQ(tokenizer.TokenText(1007), "<think>");
  EXPECT_EQ(tokenizer.TokenBytes(172), "\xF0");
  EXPECT_EQ(tokenizer.TokenText(172), "\uFFFD");
  for (const int32_t id : {-1, 1017}) {
    EXPECT_EQ(tokenizer.TokenBytes(id), "");
    EXPECT_FALSE(tokenizer.IsSpecial(id));
  }
}

TEST(TokenizerTest, RefusesInvalidUtf8) {
  for (const char* text : {"a\xFF", "\xE4\xB8", "\xC0\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80"}) {
    EXPECT_THROW(TinyTokenizer().Encode(text, false), Error);
  }
}

TEST(TokenizerTest, IsSharedBetweenThreads) {
  std::string text;
  for (int i = 0; i < 2000; ++i) text += fmt::format("<|user|>Ada has {} apples in 北京.\n", i);
  const std::vector<int32_t> expected = TinyTokenizer().Encode(text, false);
  std::vector<std::jthread> threads(4);
  for (auto& thread : threads) thread = std::jthread([&] { EXPECT_EQ(TinyTokenizer().Encode(text, false), expected); });
}

TEST(DetokenizerTest, EmitsACharacterWithItsLastByte) {
  Detokenizer detokenizer(TinyTokenizer(), true);
  for (const int32_t id : {172, 253, 1004, 234}) EXPECT_EQ(detokenizer.Push(id), "");
  EXPECT_EQ(detokenizer.Push(122), "🌾");
  EXPECT_EQ(detokenizer.Push(172), "");
  EXPECT_EQ(detokenizer.Finish(), "\uFFFD");
}

TEST(StopMatcherTest, RefusesAnEmptyStop) { EXPECT_THROW(StopStrings(std::vector<std::string>{"a", ""}), Error); }

struct Shown {
  std::string text;
  std::optional<std::string> match;
};

// What may be shown once `text` has arrived, by brute force.
Shown ShownAfter(const std::string& text, const std::vector<std::string>& stops, bool include_stop) {
  for (size_t end = 1; end <= text.size(); ++end) {
    for (size_t begin = 0; begin < end; ++begin) {
      const std::string part = text.substr(begin, end - begin);
      if (std::ranges::count(stops, part) > 0) return {text.substr(0, include_stop ? end : begin), part};
    }
  }
  for (size_t begin = 0; begin < text.size() && !include_stop; ++begin) {
    for (const std::string& stop : stops) {
      if (stop.starts_with(text.substr(begin))) return {text.substr(0, begin)};
    }
  }
  return {text};
}

TEST(StopMatcherTest, AgreesWithBruteForceAfterEveryPiece) {
  std::mt19937 random(1);
  const auto random_text = [&](size_t length) {
    constexpr std::array kCharacters = {"a", "a", "é", "è"};  // Few, so that stops overlap; two share a first byte.
    std::string text;
    while (length-- > 0) text += kCharacters[random() % kCharacters.size()];
    return text;
  };
  int matches = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::vector<std::string> stops(random() % 4);
    for (std::string& stop : stops) stop = random_text(1 + random() % 6);
    const bool include_stop = random() % 2 == 0;
    StopMatcher matcher(StopStrings(stops), include_stop);
    std::string sent;
    std::string shown;
    for (int i = 0; i < 8; ++i) {
      const std::string piece = random_text(random() % 4);
      sent += piece;
      shown += matcher.Push(piece);
      const Shown expected = ShownAfter(sent, stops, include_stop);
      ASSERT_EQ(shown, expected.text) << "trial " << trial;
      ASSERT_EQ(matcher.match(), expected.match) << "trial " << trial;
      ASSERT_EQ(ValidUtf8Size(shown), shown.size());
    }
    ASSERT_EQ(shown + matcher.Finish(), matcher.match() ? shown : sent);
    matches += static_cast<int>(matcher.match().has_value());
  }
  EXPECT_GT(matches, 1000);
}

}  // namespace
}  // namespace winnow
