#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/json.h"
#include "server/chat/chat_options.h"
#include "server/chat/content_parts.h"
#include "server/chat/reasoning_effort.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace winnow {

// Turns a conversation into a prompt. Any number of threads may share one.
class ChatPrompter {
 public:
  // `tokenizer` must outlive this. `default_kwargs` is an object of template variables, which a conversation's own
  // override.
  ChatPrompter(ChatTemplate chat_template, const Tokenizer& tokenizer, const ChatOptions& options,
               const Json& default_kwargs);

  // With what the template and tokenizer show filled in. Only call_format may still be unset.
  const ChatOptions& options() const { return options_; }
  const ContentParts& parts() const { return parts_; }

  // Reads the fields of OpenAI's chat request that make up the prompt: messages, tools, tool_choice,
  // add_generation_prompt, continue_final_message, add_special_tokens, reasoning_effort and chat_template_kwargs.
  // Throws FieldError, also if the template fails. For `enough`, see Tokenizer::Encode.
  std::vector<int32_t> Encode(const JsonObject& conversation, size_t enough = Tokenizer::kAll) const;

 private:
  std::string Render(const JsonObject& conversation) const;
  Json ReadMessage(const JsonObject& message) const;
  void ReadContent(const JsonObject& message, Json& result) const;
  void MarkMessage(Json& message) const;
  Json ReadKwargs(const JsonObject& conversation) const;

  ChatTemplate template_;
  const Tokenizer* tokenizer_;
  ChatOptions options_;
  ReasoningEfforts efforts_;
  ContentParts parts_;
  std::shared_ptr<const Json> default_kwargs_;
};

}  // namespace winnow
