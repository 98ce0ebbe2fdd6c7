#include "text/jinja/budget.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "support/files.h"
#include "text/chat_template.h"
#include "text/deepseek_template.h"
#include "text/jinja/interpreter.h"
#include "text/jinja/parser.h"

namespace winnow::jinja {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// Large values that cost a template nothing until it works on them.
const Dict& LargeValues() {
  static const Dict values = [] {
    Dict table;
    for (int key = 0; key < 20'000; ++key) table.emplace_back(key, key);
    Value tree = List{};
    for (int level = 0; level < 60; ++level) tree = List{tree, tree};
    return Dict{{"text", std::string(200'000, ' ')},
                {"digits", std::string(200'000, '0')},
                {"items", List(20'000, 0)},
                {"blanks", List(20'000, "")},
                {"table", table},
                {"tree", tree}};
  }();
  return values;
}

TEST(Budget, CountsTheWorkWithinOneExpression) {
  for (const char* expression :
       {"text + text",     "text == text",    "text < text",     "'x' in text",      "text|length",
        "text[0]",         "text|trim",       "'a'.strip(text)", "text.find('x')",   "text.startswith(text)",
        "text.split('x')", "digits|float",    "1 in items",      "items|max",        "items|select",
        "items[1:]",       "''.join(blanks)", "table[-1]",       "namespace(table)", "range(9999)",
        "'a' * 20000",     "tree == tree",    "tree|string",     "tree|tojson"}) {
    const Block body = Parse(fmt::format("{{% set result = {} %}}", expression));
    const auto render = [&] { Render(body, LargeValues(), {.steps = 2000, .text_bytes = 1 << 20}); };
    EXPECT_THAT(render, ThrowsMessage<Error>(HasSubstr("takes more than 2000 steps"))) << expression;
  }
}

TEST(Budget, CountsLoopsAndCalls) {
  for (const char* source :
       {"{% for a in items %}{% endfor %}", "{% for a in items %}{{ loop.length }}{% break %}{% endfor %}",
        "{% macro m(n) %}{{ m(n - 1) ~ m(n - 1) if n }}{% endmacro %}{{ m(60) }}"}) {
    const auto render = [&] { Render(Parse(source), LargeValues(), {.steps = 2000, .text_bytes = 1 << 20}); };
    EXPECT_THAT(render, ThrowsMessage<Error>(HasSubstr("takes more than 2000 steps"))) << source;
  }
}

// Most of these would make gigabytes.
TEST(Budget, StopsATextAsItGrows) {
  for (const char* source :
       {"{{ text + text + text }}", "{% for a in items %}{{ text }}{% endfor %}", "{{ text.replace(' ', text) }}",
        "{{ text.join(blanks) }}", "{{ items|join(text) }}", "{{ ('a\\n' * 20000)|indent(text) }}",
        "{{ items|tojson(indent=text) }}", "{{ items|tojson(separators=(text, ':')) }}",
        "{{ table|tojson(separators=(',', text)) }}", "{{ [text] * 20000 }}"}) {
    const auto render = [&] { Render(Parse(source), LargeValues(), {.steps = 1 << 20, .text_bytes = 500'000}); };
    EXPECT_THAT(render, ThrowsMessage<Error>(HasSubstr("a text of more than 500000 bytes"))) << source;
  }
}

TEST(Budget, AllowsExactlyItsLimitAndEndsWithTheRendering) {
  const Block body = Parse("{{ text }}");
  EXPECT_EQ(Render(body, LargeValues(), {.steps = 1 << 20, .text_bytes = 200'000}).size(), 200'000);
  EXPECT_THROW(Render(body, LargeValues(), {.steps = 1 << 20, .text_bytes = 199'999}), Error);
  EXPECT_NO_THROW(Value(std::string(200'000, 'a')));
}

// So no number of such messages reaches the limit.
TEST(Budget, RealTemplatesNeedHalfOfWhatAMessageIsAllowed) {
  std::vector<std::string> sources = {ReadTextFile(std::filesystem::path(test::kTinyModel) / "chat_template.jinja"),
                                      std::string(kDeepSeekV32Template)};
  for (const char* name : {"glm-5.2.jinja", "qwen2.5-7b-instruct.jinja"}) {
    const auto path = std::filesystem::path(test::kSharedFolder) / "data/chat-templates" / name;
    if (exists(path)) sources.push_back(ReadTextFile(path));
  }
  const Dict call = {{"function", Dict{{"name", "f"}, {"arguments", Dict{{"a", 1}}}}}};
  const List turn = {Dict{{"role", "user"}, {"content", "Hello"}},
                     Dict{{"role", "assistant"}, {"content", "Hm"}, {"tool_calls", List{call}}},
                     Dict{{"role", "tool"}, {"content", "2"}}};
  List messages;
  for (int i = 0; i < 100; ++i) messages.insert(messages.end(), turn.begin(), turn.end());
  const Limits half{.steps = std::ssize(messages) * ChatTemplate::kStepsPerMessage / 2, .text_bytes = 1 << 20};
  for (const std::string& source : sources) {
    EXPECT_NO_THROW(Render(Parse(source), {{"messages", messages}}, half)) << source.substr(0, 40);
  }
}

}  // namespace
}  // namespace winnow::jinja
