#include "text/reply/structure.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <utility>

namespace winnow {
namespace {

// In a row. It leaves room for a line break and eight levels of indentation by four.
constexpr int kMaxSpaces = 33;

Structure Schema(const Structure& schema, std::string_view style, int max_spaces) {
  return {{"type", "json_schema"}, {"json_schema", schema}, {"style", style}, {"max_whitespace_cnt", max_spaces}};
}

Structure Between(std::string_view begin, Structure content, std::string_view end) {
  return {{"type", "tag"}, {"begin", begin}, {"content", std::move(content)}, {"end", end}};
}

Structure Sequence(Structure first, Structure second) {
  return {{"type", "sequence"}, {"elements", Structure::array({std::move(first), std::move(second)})}};
}

// As each family's template writes it.
Structure Call(const CallFormat& format, const CallableTool& tool) {
  const Structure schema = tool.parameters != nullptr ? *tool.parameters : Structure{{"type", "object"}};
  if (format == kGlmCalls) {  // The least that can be asked for, since space around a value would be part of it.
    return Between(fmt::format("{}{}", format.open, tool.name), Schema(schema, "glm_xml", 1), format.close);
  }
  if (format == kDsmlCalls) {
    return Between(fmt::format("{}{}\">\n", format.open, tool.name), Schema(schema, "deepseek_xml", kMaxSpaces),
                   fmt::format("{}\n", format.close));
  }
  return Between(fmt::format("{}\n{{\"name\": \"{}\", \"arguments\": ", format.open, EscapeJson(tool.name)),
                 JsonValue(schema), fmt::format("}}\n{}", format.close));
}

Structure EachCall(const CallFormat& format, std::span<const CallableTool> tools) {
  Structure calls = Structure::array();
  for (const CallableTool& tool : tools) calls.push_back(Call(format, tool));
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

Structure JsonValue(const Structure& schema) { return Schema(schema, "json", kMaxSpaces); }

Structure OnlyCalls(const CallFormat& format, std::span<const CallableTool> tools, bool several) {
  return Sequence({{"type", "regex"}, {"pattern", "\\n{0,2}"}}, RunOfCalls(format, tools, several));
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
    return Sequence(Between("", std::move(thoughts), kThinkClose), std::move(answer));
  }
  return Sequence({{"type", "optional"}, {"content", Between(kThinkOpen, std::move(thoughts), kThinkClose)}},
                  std::move(answer));
}

}  // namespace winnow
