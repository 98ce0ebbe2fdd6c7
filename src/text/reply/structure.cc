#include "text/reply/structure.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <utility>

#include "base/error.h"
#include "text/reply/argument_structure.h"

namespace winnow {
namespace {

// In a row. It leaves room for a line break and eight levels of indentation by four.
constexpr int kMaxSpaces = 33;

Structure Between(std::string_view begin, Structure content, std::string_view end) {
  return {{"type", "tag"}, {"begin", begin}, {"content", std::move(content)}, {"end", end}};
}

// As each family's template writes it.
Structure Call(const CallFormat& format, const CallableTool& tool) {
  Structure arguments = Arguments(format, tool.parameters ? *tool.parameters : Schema::object());
  if (format == kGlmCalls)
    return Between(fmt::format("{}{}", format.open, tool.name), std::move(arguments), format.close);
  if (format == kDsmlCalls) {
    return Between(fmt::format("{}{}\">\n", format.open, tool.name),
                   Sequence({std::move(arguments), Either({Text(""), Text("\n")})}), fmt::format("{}\n", format.close));
  }
  return Between(fmt::format("{}\n{{\"name\": \"{}\", \"arguments\": ", format.open, EscapeJson(tool.name)),
                 std::move(arguments), fmt::format("}}\n{}", format.close));
}

Structure EachCall(const CallFormat& format, std::span<const CallableTool> tools) {
  Structure calls = Structure::array();
  size_t bytes = 0;
  for (const CallableTool& tool : tools) {
    bytes += calls.emplace_back(Call(format, tool)).dump().size();
    if (bytes > kMaxGrammarBytes) throw Error("makes a grammar of over {} bytes", kMaxGrammarBytes);
  }
  return calls;
}

Structure RunOfCalls(const CallFormat& format, std::span<const CallableTool> tools, bool several) {
  Structure run = {{"type", "tags_with_separator"},
                   {"tags", EachCall(format, tools)},
                   {"separator", format == kJsonCalls ? "\n" : ""},
                   {"at_least_one", true},
                   {"stop_after_first", !several}};
  if (format.block_open.empty()) return run;
  return Between(fmt::format("{}\n", format.block_open), std::move(run), format.block_close);
}

}  // namespace

Structure Text(std::string_view text) { return {{"type", "const_string"}, {"value", text}}; }

Structure Sequence(std::vector<Structure> parts) {
  std::erase(parts, Text(""));
  if (parts.size() > 1) return {{"type", "sequence"}, {"elements", std::move(parts)}};
  return parts.empty() ? Text("") : std::move(parts[0]);
}

Structure Either(std::vector<Structure> choices) {
  if (choices.size() > 1) return {{"type", "or"}, {"elements", std::move(choices)}};
  return choices.empty() ? Text("") : std::move(choices[0]);
}

Structure JsonValue(const Schema& part, const Schema& root) {
  return {{"type", "json_schema"}, {"json_schema", ForXGrammar(part, root)}, {"max_whitespace_cnt", kMaxSpaces}};
}

Structure OnlyCalls(const CallFormat& format, std::span<const CallableTool> tools, bool several) {
  return Sequence({Structure{{"type", "regex"}, {"pattern", "\\n{0,2}"}}, RunOfCalls(format, tools, several)});
}

Structure TextWithCalls(const CallFormat& format, std::span<const CallableTool> tools, bool several) {
  Structure text = {{"type", "triggered_tags"}, {"stop_after_first", !several}};
  if (format.block_open.empty()) {
    text["triggers"].push_back(format.open);
    text["tags"] = EachCall(format, tools);
  } else {
    text["triggers"].push_back(format.block_open);
    text["tags"].push_back(RunOfCalls(format, tools, several));
    text["excludes"].push_back(format.open);
  }
  return text;
}

Structure AfterReasoning(ReasoningState reasoning, const CallFormat& format, Structure answer) {
  if (reasoning == ReasoningState::kClosed) return answer;
  Structure thoughts = {{"type", "any_text"}, {"excludes", Structure::array()}};
  for (const std::string_view tag : {format.open, format.block_open, format.block_close}) {
    if (!tag.empty()) thoughts["excludes"].push_back(tag);  // The parser would end the reasoning there.
  }
  if (reasoning == ReasoningState::kOpen) {
    return Sequence({Between("", std::move(thoughts), kThinkClose), std::move(answer)});
  }
  return Sequence({Either({Text(""), Between(kThinkOpen, std::move(thoughts), kThinkClose)}), std::move(answer)});
}

}  // namespace winnow
