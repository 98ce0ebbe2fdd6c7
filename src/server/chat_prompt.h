#pragma once

#include <memory>
#include <string>

#include "server/json.h"
#include "text/chat_template.h"

namespace winnow {

// Turns a conversation into a prompt. Any number of threads may share one.
class ChatPrompter {
 public:
  // `default_kwargs` is an object of template variables, which a conversation's own override.
  ChatPrompter(ChatTemplate chat_template, const Json& default_kwargs);

  // Reads the fields of OpenAI's chat request that make up the prompt: messages, tools, add_generation_prompt,
  // reasoning_effort and chat_template_kwargs. Throws FieldError, also if the template fails.
  std::string Render(const Fields& conversation) const;

 private:
  Json ReadMessage(const Fields& message) const;
  Json ReadContent(const Fields& message) const;
  Json ReadKwargs(const Fields& conversation) const;

  ChatTemplate template_;
  std::shared_ptr<const Json> default_kwargs_;
  bool template_reads_parts_;
};

}  // namespace winnow
