#include "server/chat_completions.h"

#include <nlohmann/json.hpp>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "server/openai.h"

namespace winnow {
namespace {

class ChatFormat : public ReplyFormat {
 public:
  ChatFormat(const Tokenizer& tokenizer, bool logprobs, bool token_ids)
      : tokenizer_(tokenizer), logprobs_(logprobs), token_ids_(token_ids) {}

  Names names() const override { return {"chatcmpl", "chat.completion", "chat.completion.chunk"}; }

  void AddChoice(const ChoiceEvent& whole, Json& body) override {
    if (token_ids_ && whole.index == 0) body["prompt_token_ids"] = whole.prompt;
    body["choices"].push_back(Choice(whole, "message", {{"role", "assistant"}, {"content", whole.text}}));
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
    new_chunk()["choices"].push_back(Choice(event, "delta", {{"content", event.text}}));
  }

 private:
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
  bool prompt_sent_ = false;
};

void RefuseUnsupported(const Fields& fields) {
  fields.Refuse({
      {"audio"},
      {"chat_template"},
      {"continue_final_message", "false"},
      {"documents", "[]"},
      {"echo", "false"},
      {"function_call", R"("none")"},
      {"functions", "[]"},
      {"include_reasoning", "true"},
      {"modalities", R"(["text"])"},
      {"return_prompt_text", "false"},
      {"verbosity", R"("medium")"},
      {"web_search_options"},
  });
  fields.OneOf("tool_choice", {"auto", "none"});
  if (!fields.Objects("tools").empty()) fields.Refuse({{"parallel_tool_calls", "true"}});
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
  request.prompts.push_back(model.EncodeChat(fields));
  auto format = std::make_unique<ChatFormat>(model.RequireTokenizer("messages"), request.settings.logprobs.has_value(),
                                             fields.Bool("return_token_ids").value_or(false));
  try {
    return StartReply(model, fields, std::move(request), std::move(format), wake);
  } catch (const FieldError& error) {  // The engine names fields as /v1/completions does.
    if (error.field() == "prompt") throw FieldError("messages", "{}", error.what());
    if (error.field() == "max_tokens") throw FieldError(limit, "{}", error.what());
    throw;
  }
}

}  // namespace winnow
