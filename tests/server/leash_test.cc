#include "server/leash.h"

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <string>
#include <vector>

#include "base/error.h"
#include "support/files.h"
#include "text/grammar.h"

namespace winnow::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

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
  EXPECT_THAT([&] { Leash(std::chrono::seconds(1)).RunDeep(source.size(), [&] { compiler.Compile(source); }); },
              ThrowsMessage<Error>(HasSubstr("takes over 1 s")));
  EXPECT_NO_THROW(Leash().Run([&] { compiler.Compile(Regex("a?a?")); }));
}

TEST(Leash, CountsTheMemoryThatItsRunsStillHold) {
  Leash leash;
  std::array<std::vector<char>, 3> blocks;
  const auto take = [&](int index) { leash.Run([&] { blocks.at(index).reserve(400 << 20); }); };
  take(0);
  take(1);
  EXPECT_THAT([&] { take(2); }, ThrowsMessage<Error>(HasSubstr("over 1 GiB")));
  leash.Run([&] { blocks[0] = std::vector<char>(); });
  EXPECT_NO_THROW(take(2));
}

}  // namespace
}  // namespace winnow::test
