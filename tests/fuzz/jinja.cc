// An input is a template. It sees a short conversation.

#include "fuzz/target.h"
#include "text/jinja/interpreter.h"
#include "text/jinja/parser.h"

namespace winnow::test {

void Fuzz(std::string_view input) {
  using jinja::Dict;
  using jinja::List;
  constexpr jinja::Limits kLimits{.steps = 20'000, .text_bytes = 100'000};
  static const Dict function = {{"name", "f"}, {"arguments", Dict{{"a", List{1, 2.5, nullptr}}, {"b", true}}}};
  static const Dict variables = {
      {"messages",
       List{Dict{{"role", "user"}, {"content", " Hi <\xFF|user|>\r\n北京 ß🌾 "}},
            Dict{{"role", "assistant"}, {"content", ""}, {"tool_calls", List{Dict{{"function", function}}}}},
            Dict{{"role", "tool"}, {"content", List{Dict{{"type", "text"}, {"text", "12"}}}}}}},
      {"tools", List{Dict{{"function", function}}}},
      {"add_generation_prompt", true},
  };
  try {
    WINNOW_CHECK(jinja::Render(jinja::Parse(input), variables, kLimits).size() <= kLimits.text_bytes);
  } catch (const Error& error) {
    WINNOW_CHECK(std::string_view(error.what()).starts_with("line "));
  }
}

}  // namespace winnow::test
