#include "server/leash.h"

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "support/files.h"
#include "text/grammar.h"

namespace winnow::test {
namespace {

using testing::HasSubstr;

std::string Regex(const std::string& pattern) {
  return fmt::format(R"({{"type": "structural_tag", "format": {{"type": "regex", "pattern": "{}"}}}})", pattern);
}

TEST(Leash, StopsAGrammarThatWouldTakeHoursAndLeavesTheCompilerUsable) {
  const Tokenizer tokenizer(kTinyModel);
  const GrammarCompiler compiler(tokenizer, tokenizer.size(), {0});
  compiler.Compile(Regex("a"));
  std::string pattern;
  for (int i = 0; i < 20'000; ++i) pattern += "a?";
  const std::string source = Regex(pattern);
  const auto compile = [&] {
    const Leash leash(Leash::Clock::now() + std::chrono::milliseconds(300));
    compiler.Compile(source);
  };
  EXPECT_THAT(compile, testing::ThrowsMessage<Error>(HasSubstr("takes over")));
  EXPECT_NO_THROW(compiler.Compile(Regex("a?a?")));
}

}  // namespace
}  // namespace winnow::test
