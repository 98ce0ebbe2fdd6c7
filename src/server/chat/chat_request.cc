#include "server/chat/chat_request.h"

#include <nlohmann/json.hpp>

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "server/generation/structured_output.h"

namespace winnow {
namespace {

// What `tools`, `tool_choice` and `parallel_tool_calls` come to.
struct ToolUse {
  bool forbidden = false;
  bool required = false;
  bool several = true;
  bool strict = false;              // One of them is.
  std::vector<CallableTool> tools;  // With the parameters that are to be enforced.
  Tools declared;
};

void DeclareTools(const std::vector<const Json*>& schemas, ToolUse& use) try {
  for (size_t i = 0; i < schemas.size(); ++i) {
    use.declared.Add(use.tools[i].name, schemas[i], /*enforced=*/use.tools[i].parameters != nullptr);
  }
} catch (const Error& error) {
  throw FieldError("tools", "tools cannot be used: {}", error.what());
}

// `tools` must already have passed as part of the prompt.
ToolUse ReadToolUse(const JsonObject& chat) {
  std::optional<std::string> named;
  std::string mode = "required";
  if (const Json* choice = chat.Find("tool_choice"); choice != nullptr && choice->is_object()) {
    const JsonObject given(*choice, "tool_choice");
    given.OneOf("type", {"function"});
    named = JsonObject(given.Require("function"), given.Path("function")).Get<std::string>("name");
  } else {
    mode = chat.OneOf("tool_choice", {"auto", "none", "required"}).value_or("auto");
  }
  if (mode == "none") return {.forbidden = true};

  ToolUse use{.required = mode == "required",
              .several = chat.Find<bool>("parallel_tool_calls").value_or(true) && !named};
  std::vector<const Json*> schemas;
  for (const JsonObject& tool : chat.Objects("tools")) {
    const JsonObject function = *tool.Find<JsonObject>("function");
    const std::string name = function.Get<std::string>("name");
    if (named && name != *named) continue;
    const Json* parameters = function.Find("parameters");
    const bool strict = function.Find<bool>("strict").value_or(false);
    use.strict |= strict;
    CallableTool& callable = use.tools.emplace_back(CallableTool{.name = name});
    if (parameters != nullptr && (strict || use.required)) {
      callable.parameters = std::make_shared<const Schema>(ReadSchema(*parameters, function.Path("parameters"),
                                                                      strict ? Strictness::kStrict : Strictness::kLax,
                                                                      /*as_arguments=*/true));
    }
    schemas.push_back(callable.parameters ? callable.parameters.get() : parameters);
  }
  DeclareTools(schemas, use);
  if (use.required && use.tools.empty()) {
    throw FieldError("tool_choice", "tool_choice asks for a call, but tools has {}",
                     named ? fmt::format("no `{}`", *named) : "none");
  }
  return use;
}

ReplySyntax MakeSyntax(const ToolUse& use, const ChatOptions& options) {
  ReplySyntax syntax{.reasoning = *options.parse_reasoning, .tools = use.declared};
  if (use.forbidden) {
    syntax.calls = options.call_format.value_or(CallFormat{});
    syntax.max_calls = 0;
  }
  if (use.tools.empty()) return syntax;
  if (!use.required && !options.enable_auto_tool_choice) {
    throw FieldError("tools", "tools are off: see --enable-auto-tool-choice");
  }
  if (!options.call_format || (*options.call_format == CallFormat{} && (use.required || use.strict))) {
    throw FieldError("tools", "tools need --tool-call-parser, since no format of calls is known for this model");
  }
  syntax.calls = *options.call_format;
  if (!use.several) syntax.max_calls = 1;
  return syntax;
}

// A format leaves the model free to call a tool instead, since an agent sends both on every turn.
Structure AnswerStructure(const std::optional<AnswerFormat>& format, const ToolUse& use, const CallFormat& calls) try {
  if (use.required) return OnlyCalls(calls, use.tools, use.several);
  if (!format) return TextWithCalls(calls, use.tools, use.several);
  if (use.tools.empty() || format->may_hold_calls || calls == CallFormat{}) return *format->structure;
  return Either({*format->structure, OnlyCalls(calls, use.tools, use.several)});
} catch (const Error& error) {
  throw FieldError("tools", "One of tools {}", error.what());
}

void Constrain(const JsonObject& chat, const ToolUse& use, const ServedModel& model, GenerationRequest& request) {
  const std::optional<AnswerFormat> format = ReadAnswerFormat(chat);
  if (!format && !use.required && !use.strict) return;
  ReplySyntax& syntax = *request.syntax;
  const ReasoningState reasoning =
      syntax.reasoning ? ReasoningAfter(*model.tokenizer(), request.prompts.front()) : ReasoningState::kClosed;
  const Structure reply = AfterReasoning(reasoning, syntax.calls, AnswerStructure(format, use, syntax.calls));
  request.grammar = CompileGrammar(reply, format && !use.required ? format->field : "tools", model);
  request.skip_special_tokens = false;
  syntax.spelled_tags = true;
  syntax.well_formed_calls = use.required || !format || !format->may_hold_calls;
  syntax.verbatim_content = format && !format->may_hold_calls;
}

}  // namespace

GenerationRequest ReadChatRequest(const JsonObject& chat, const ServedModel& model) {
  GenerationRequest request = ReadGenerationRequest(chat, model);
  request.settings.max_tokens =
      chat.FindInt(chat.Find("max_completion_tokens") != nullptr ? "max_completion_tokens" : "max_tokens", 1);
  const ChatPrompter& prompter = model.RequirePrompter();
  AddPrompt(prompter.Encode(chat, TokensWorthCounting(chat, model)), chat, model, request);
  if (std::ssize(request.prompts.front()) >= model.info().max_model_len) return request;  // It will be refused.
  const ToolUse use = ReadToolUse(chat);
  request.syntax = MakeSyntax(use, prompter.options());
  request.other_bytes += use.declared.bytes();
  Constrain(chat, use, model, request);
  return request;
}

Json CopySharedFields(const JsonObject& fields) {
  Json chat = Json::object();
  for (const char* name :
       {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "seed",
        "logit_bias", "stop", "min_tokens", "ignore_eos", "thinking_token_budget", "structured_outputs",
        "chat_template_kwargs", "cache_salt", "priority"}) {
    if (const Json* value = fields.Find(name)) chat[name] = *value;
  }
  return chat;
}

}  // namespace winnow
