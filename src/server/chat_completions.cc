#include "server/chat_completions.h"

#include <nlohmann/json.hpp>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "server/chat_request.h"
#include "server/openai.h"

namespace winnow {
namespace {

class ChatWriter : public ChoicesWriter {
 public:
  ChatWriter(const ServedModel& model, const Fields& fields, const GenerationRequest& request)
      : ChoicesWriter({"chatcmpl-", "chat.completion", "chat.completion.chunk"}, model, fields),
        tokenizer_(model.RequireTokenizer("messages")),
        logprobs_(request.settings.logprobs.has_value()),
        token_ids_(fields.Bool("return_token_ids").value_or(false)),
        reasoning_(fields.Bool("include_reasoning").value_or(true)),
        calls_(request.n) {}

 private:
  void AddChoice(const ChoiceEvent& whole, Json& body) override {
    if (token_ids_ && whole.index == 0) body["prompt_token_ids"] = whole.prompt;
    Json message = {
        {"role", "assistant"}, {"content", nullptr}, {"reasoning", nullptr}, {"reasoning_content", nullptr}};
    if (whole.parts.empty()) message["content"] = "";
    AddParts(whole, /*streamed=*/false, message);
    body["choices"].push_back(Choice(whole, "message", std::move(message)));
  }

  // The role waits for the first token. Benchmarks would take an earlier chunk for that token.
  void AddChunks(const ChoiceEvent& event, const std::function<Json&()>& new_chunk) override {
    if (event.first) {
      Json& opening = new_chunk();
      opening["choices"].push_back({{"index", event.index},
                                    {"delta", {{"role", "assistant"}, {"content", ""}}},
                                    {"logprobs", nullptr},
                                    {"finish_reason", nullptr}});
      if (token_ids_ && !std::exchange(prompt_sent_, true)) opening["prompt_token_ids"] = event.prompt;
    }
    Json delta;
    AddParts(event, /*streamed=*/true, delta);
    if (delta.empty()) delta["content"] = "";
    new_chunk()["choices"].push_back(Choice(event, "delta", std::move(delta)));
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

  Json Choice(const ChoiceEvent& event, const char* message_key, Json message) const {
    Json choice = {{"index", event.index}, {message_key, std::move(message)}, {"logprobs", nullptr}};
    AddFinish(event, choice);
    if (token_ids_) choice["token_ids"] = event.tokens;
    if (logprobs_) choice["logprobs"]["content"] = Content(event.logprobs);
    return choice;
  }

  Json Content(const std::vector<Logprobs>& positions) const {
    Json content = Json::array();
    for (const Logprobs& position : positions) {
      Json entry = Entry(position.chosen);
      Json& top = entry["top_logprobs"] = Json::array();
      for (const TokenLogprob& alternative : position.top) top.push_back(Entry(alternative));
      content.push_back(std::move(entry));
    }
    return content;
  }

  Json Entry(TokenLogprob scored) const {
    const std::string_view bytes = tokenizer_.TokenBytes(scored.token);
    return {{"token", tokenizer_.TokenText(scored.token)},
            {"logprob", WireLogprob(scored.logprob)},
            {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
  }

  const Tokenizer& tokenizer_;
  bool logprobs_;
  bool token_ids_;
  bool reasoning_;
  std::vector<int> calls_;  // [choices] Those begun so far.
  bool prompt_sent_ = false;
};

void RefuseUnsupported(const Fields& fields) {
  fields.Refuse({
      {"audio"},
      {"chat_template"},
      {"documents", "[]"},
      {"echo", "false"},
      {"function_call", R"("none")"},
      {"functions", "[]"},
      {"modalities", R"(["text"])"},
      {"return_prompt_text", "false"},
      {"verbosity", R"("medium")"},
      {"web_search_options"},
  });
  fields.OneOf("tool_choice", {"auto", "none"});
}

std::optional<int> ReadTopLogprobs(const Fields& fields, int most) {
  const int alternatives = fields.Int("top_logprobs", 0, most).value_or(0);
  if (fields.Bool("logprobs").value_or(false)) return alternatives;
  if (alternatives > 0) throw FieldError("top_logprobs", "top_logprobs needs logprobs to be true");
  return std::nullopt;
}

}  // namespace

HttpReply StartChatCompletion(ServedModel& model, const Fields& fields, const std::function<void()>& wake) {
  RefuseUnsupported(fields);
  GenerationRequest request = ReadGenerationRequest(fields, model);
  const char* limit = fields.Find("max_completion_tokens") != nullptr ? "max_completion_tokens" : "max_tokens";
  request.settings.max_tokens = fields.Int(limit, 1);
  request.settings.logprobs = ReadTopLogprobs(fields, model.info().max_logprobs);
  AddConversation(fields, model, request);
  auto writer = std::make_unique<ChatWriter>(model, fields, request);
  return StartReply(model, fields, {"messages", limit}, std::move(request), std::move(writer), wake);
}

}  // namespace winnow
