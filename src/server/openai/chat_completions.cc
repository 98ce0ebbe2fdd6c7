#include "server/openai/chat_completions.h"

#include <nlohmann/json.hpp>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "server/chat/chat_request.h"
#include "server/openai/common.h"
#include "server/request_fields.h"

namespace winnow {
namespace {

class ChatWriter : public ChoicesWriter {
 public:
  ChatWriter(const ServedModel& model, const JsonObject& fields, const Caller& caller, const GenerationRequest& request)
      : ChoicesWriter({"chatcmpl-", "chat.completion", "chat.completion.chunk"}, model, fields, caller),
        tokenizer_(model.RequireTokenizer("messages")),
        logprobs_(request.settings.logprobs.has_value()),
        token_ids_(fields.Find<bool>("return_token_ids").value_or(false)),
        reasoning_(fields.Find<bool>("include_reasoning").value_or(true)),
        prompt_logprobs_(request.settings.prompt_logprobs.has_value()),
        prompt_text_(fields.Find<bool>("return_prompt_text").value_or(false)),
        named_tool_(fields.Find("tool_choice") != nullptr && fields.Require("tool_choice").is_object()),
        calls_(request.n) {}

 private:
  Json WholeChoice(const ChoiceEvent& whole) override {
    Json message = {
        {"role", "assistant"}, {"content", nullptr}, {"reasoning", nullptr}, {"reasoning_content", nullptr}};
    if (whole.parts.empty()) message["content"] = "";
    AddParts(whole, /*streamed=*/false, message);
    return Choice(whole, "message", std::move(message));
  }

  // The role waits for the first token. Benchmarks would take an earlier chunk for that token.
  void AddChunks(const ChoiceEvent& event, const std::function<Json&()>& new_chunk) override {
    if (event.first) {
      Json& opening = new_chunk();
      opening["choices"].push_back({{"index", event.index},
                                    {"delta", {{"role", "assistant"}, {"content", ""}}},
                                    {"logprobs", nullptr},
                                    {"finish_reason", nullptr}});
      if (!std::exchange(prompt_sent_, true)) AddPromptFields(event, opening);
    }
    Json delta;
    AddParts(event, /*streamed=*/true, delta);
    if (delta.empty()) delta["content"] = "";
    new_chunk()["choices"].push_back(Choice(event, "delta", std::move(delta)));
  }

  void AddPromptFields(const ChoiceEvent& first, Json& body) override {
    if (token_ids_) body["prompt_token_ids"] = first.prompt;
    if (prompt_logprobs_) body["prompt_logprobs"] = PromptLogprobs(first);
    if (prompt_text_) body["prompt_text"] = tokenizer_.Decode(first.prompt, /*skip_special_tokens=*/false);
  }

  void AddParts(const ChoiceEvent& event, bool streamed, Json& message) {
    const auto append = [&](const char* key, const std::string& text) {
      Json& value = message[key];
      value = value.is_null() ? text : value.get<std::string>() + text;
    };
    for (const ReplyPart& part : event.parts) {
      if (part.kind == ReplyPart::Kind::kCall) {
        message["tool_calls"].push_back(Call(part, streamed, calls_[event.index]));
      } else if (part.kind == ReplyPart::Kind::kContent) {
        append("content", part.text);
      } else if (reasoning_) {
        append("reasoning", part.text);
        append("reasoning_content", part.text);  // The older name, and the only one that many clients read.
      }
    }
  }

  static Json Call(const ReplyPart& part, bool streamed, int& calls) {
    Json call;
    if (!part.name.empty()) {
      call = {{"id", NewId("call_")}, {"type", "function"}, {"function", {{"name", part.name}}}};
      ++calls;
    }
    call["function"]["arguments"] = part.text;
    if (streamed) call["index"] = calls - 1;
    return call;
  }

  Json Choice(const ChoiceEvent& event, const char* message_key, Json message) {
    Json choice = {{"index", event.index}, {message_key, std::move(message)}, {"logprobs", nullptr}};
    AddFinish(event, choice);
    if (named_tool_ && choice["finish_reason"] == "tool_calls") choice["finish_reason"] = "stop";  // As OpenAI has it.
    if (token_ids_) choice["token_ids"] = event.tokens;
    if (logprobs_) choice["logprobs"]["content"] = Content(event.logprobs);
    return choice;
  }

  Json Content(std::span<const Logprobs> positions) {
    return outbox().Array(positions.size(), [this, positions](size_t i) {
      Json entry = Entry(positions[i].chosen);
      Json& top = entry["top_logprobs"] = Json::array();
      for (const TokenLogprob& alternative : positions[i].top) top.push_back(Entry(alternative));
      return entry;
    });
  }

  Json Entry(TokenLogprob scored) const {
    const std::string_view bytes = tokenizer_.TokenBytes(scored.token);
    return {{"token", TokenText(scored.token)},
            {"logprob", WireLogprob(scored.logprob)},
            {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
  }

  const Tokenizer& tokenizer_;
  bool logprobs_;
  bool token_ids_;
  bool reasoning_;
  bool prompt_logprobs_;
  bool prompt_text_;
  bool named_tool_;
  std::vector<int> calls_;  // [choices] Those begun so far.
  bool prompt_sent_ = false;
};

void RefuseUnsupportedChatFields(const JsonObject& fields) {
  fields.Refuse({
      {"audio"},
      {"chat_template"},
      {"documents", "[]"},
      {"echo", "false"},
      {"function_call", R"("none")"},
      {"functions", "[]"},
      {"modalities", R"(["text"])"},
      {"verbosity", R"("medium")"},
      {"web_search_options"},
  });
}

std::optional<int> ReadTopLogprobs(const JsonObject& fields, int most) {
  const int alternatives = fields.FindInt("top_logprobs", 0, most).value_or(0);
  if (fields.Find<bool>("logprobs").value_or(false)) return alternatives;
  if (alternatives > 0) throw FieldError("top_logprobs", "top_logprobs needs logprobs to be true");
  return std::nullopt;
}

}  // namespace

HttpReply StartChatCompletion(ServedModel& model, const JsonObject& fields, const Caller& caller) try {
  RefuseUnsupportedChatFields(fields);
  GenerationRequest request = ReadChatRequest(fields, model);
  request.settings.logprobs = ReadTopLogprobs(fields, model.info().max_logprobs);
  request.settings.prompt_logprobs = ReadPromptLogprobs(fields, model);
  auto writer = std::make_unique<ChatWriter>(model, fields, caller, request);
  return StartReply(model, fields, std::move(request), std::move(writer), caller);
} catch (const FieldError& error) {
  const char* limit = fields.Find("max_completion_tokens") != nullptr ? "max_completion_tokens" : "max_tokens";
  throw Renamed(error, {{"prompt", "messages"}, {"max_tokens", limit}});
}

}  // namespace winnow
