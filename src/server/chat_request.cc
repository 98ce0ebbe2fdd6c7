#include "server/chat_request.h"

#include <vector>

namespace winnow {
namespace {

ReplySyntax ReadSyntax(const Fields& conversation, const ChatOptions& options) {
  ReplySyntax syntax{.reasoning = *options.parse_reasoning};
  const std::vector<Fields> tools = conversation.Objects("tools");
  if (conversation.OneOf("tool_choice", {"auto", "none"}) == "none") {
    syntax.calls = options.call_format.value_or(CallFormat{});
    syntax.max_calls = 0;
    return syntax;
  }
  if (tools.empty()) return syntax;
  if (!options.enable_auto_tool_choice) throw FieldError("tools", "tools are off: see --enable-auto-tool-choice");
  if (!options.call_format) {
    throw FieldError("tools", "tools need --tool-call-parser, since the chat template shows no known format of calls");
  }

  syntax.calls = *options.call_format;
  if (!conversation.Bool("parallel_tool_calls").value_or(true)) syntax.max_calls = 1;
  for (const Fields& tool : tools) {
    const Fields function = *tool.Object("function");
    syntax.tools.Add(function.RequireString("name"), function.Find("parameters"));
  }
  return syntax;
}

}  // namespace

void AddConversation(const Fields& conversation, const ServedModel& model, GenerationRequest& request) {
  const ChatPrompter& prompter = model.RequirePrompter();
  request.prompts.push_back(prompter.Encode(conversation));
  request.syntax = ReadSyntax(conversation, prompter.options());
}

}  // namespace winnow
