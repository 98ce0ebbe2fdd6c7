#include "server/openai/completions.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "server/generation/structured_output.h"
#include "server/openai/common.h"
#include "server/request_fields.h"

namespace winnow {
namespace {

constexpr int kDefaultMaxTokens = 16;

int64_t CountCharacters(std::string_view utf8) {
  return std::ranges::count_if(utf8, [](char byte) { return (byte & 0xC0) != 0x80; });
}

class CompletionWriter : public ChoicesWriter {
 public:
  // `echoes` has each prompt's text if it is to be echoed, and is otherwise empty.
  CompletionWriter(const ServedModel& model, const JsonObject& fields, const Caller& caller,
                   const GenerationRequest& request, std::vector<std::string> echoes)
      : ChoicesWriter({"cmpl-", "text_completion", "text_completion"}, model, fields, caller),
        n_(request.n),
        echoes_(std::move(echoes)),
        logprobs_(request.settings.logprobs.has_value()),
        token_ids_(fields.Find<bool>("return_token_ids").value_or(false)),
        prompt_logprobs_(fields.Find("prompt_logprobs") != nullptr),
        offsets_(request.prompts.size() * request.n) {}

 private:
  Json WholeChoice(const ChoiceEvent& event) override {
    const bool echo = event.first && !echoes_.empty();
    Json choice = {{"index", event.index},
                   {"text", echo ? echoes_[event.index / n_] + event.text : event.text},
                   {"logprobs", nullptr}};
    AddFinish(event, choice);
    if (token_ids_ && event.first) choice["prompt_token_ids"] = event.prompt;
    if (token_ids_) choice["token_ids"] = event.tokens;
    if (logprobs_) choice["logprobs"] = Columns(event, echo);
    if (prompt_logprobs_) choice["prompt_logprobs"] = PromptLogprobs(event);
    return choice;
  }

  void AddChunks(const ChoiceEvent& event, const std::function<Json&()>& new_chunk) override {
    new_chunk()["choices"].push_back(WholeChoice(event));
  }

  // An entry for every token, also one that has no text, such as a final EOS: scorers slice these lists by position.
  Json Columns(const ChoiceEvent& event, bool echo) {
    const size_t echoed = echo ? 1 + event.prompt_logprobs.size() : 0;
    const size_t size = echoed + event.logprobs.size();
    // Null for the prompt's first token.
    const auto position = [&event, echoed](size_t i) -> const Logprobs* {
      if (i >= echoed) return &event.logprobs[i - echoed];
      return i > 0 ? &event.prompt_logprobs[i - 1] : nullptr;
    };
    const auto token = [=, &event](size_t i) { return position(i) ? position(i)->chosen.token : event.prompt.front(); };
    const auto characters = [=, tokenizer = model().tokenizer()](size_t i) {
      return tokenizer != nullptr ? CountCharacters(tokenizer->TokenBytes(token(i))) : 0;
    };
    int64_t offset = offsets_[event.index];
    for (size_t i = 0; i < size; ++i) offsets_[event.index] += characters(i);

    Outbox& out = outbox();
    return {{"tokens", out.Array(size, [=, this](size_t i) { return TokenText(token(i)); })},
            {"token_logprobs", out.Array(size,
                                         [=](size_t i) {
                                           return position(i) ? Json(WireLogprob(position(i)->chosen.logprob)) : Json();
                                         })},
            {"top_logprobs",
             out.Array(size, [=, this](size_t i) { return position(i) ? Alternatives(*position(i)) : Json(); })},
            {"text_offset",
             out.Array(size, [=](size_t i) mutable { return std::exchange(offset, offset + characters(i)); })}};
  }

  // Keyed by text, which pieces of different characters share. The likeliest keeps the key, because scorers compare
  // the largest value here with the chosen token's to see whether it was the greedy one.
  Json Alternatives(const Logprobs& position) const {
    Json top = Json::object();
    const auto add = [&](TokenLogprob scored) { top.emplace(TokenText(scored.token), WireLogprob(scored.logprob)); };
    std::ranges::for_each(position.top, add);
    add(position.chosen);
    return top;
  }

  int n_;
  std::vector<std::string> echoes_;
  bool logprobs_;
  bool token_ids_;
  bool prompt_logprobs_;
  std::vector<int64_t> offsets_;  // [choices] Characters in the tokens listed so far.
};

// Each is a text or a list of ids.
std::vector<const Json*> SplitPrompts(const Json& prompt) {
  if (!prompt.is_string() && (!prompt.is_array() || prompt.empty())) {
    throw WrongValue("prompt", "a string, a list of token ids, or a list of either", prompt);
  }
  if (prompt.is_string() || prompt.front().is_number()) return {&prompt};
  std::vector<const Json*> prompts;
  for (const Json& item : prompt) prompts.push_back(&item);
  return prompts;
}

std::vector<int32_t> EncodePrompt(const ServedModel& model, const Json& prompt, bool add_special_tokens,
                                  size_t enough) {
  if (!prompt.is_string()) return ReadTokenIds(prompt, "prompt", model.info().vocabulary);
  return model.RequireTokenizer("prompt").Encode(prompt.get_ref<const std::string&>(), add_special_tokens, enough);
}

std::string Decode(const ServedModel& model, std::span<const int32_t> tokens) {
  return model.tokenizer() != nullptr ? model.tokenizer()->Decode(tokens, /*skip_special_tokens=*/false) : "";
}

}  // namespace

HttpReply StartCompletion(ServedModel& model, const JsonObject& fields, const Caller& caller) {
  fields.Refuse({{"prompt_embeds"}, {"suffix", R"("")"}});
  GenerationRequest request = ReadGenerationRequest(fields, model);
  const bool echo = fields.Find<bool>("echo").value_or(false);
  request.default_max_tokens = std::min(request.default_max_tokens, kDefaultMaxTokens);
  request.settings.max_tokens = fields.FindInt("max_tokens", echo ? 0 : 1);
  request.settings.logprobs = fields.FindInt("logprobs", 0, model.info().max_logprobs);
  request.settings.prompt_logprobs = ReadPromptLogprobs(fields, model);
  if (echo && !request.settings.prompt_logprobs) request.settings.prompt_logprobs = request.settings.logprobs;

  const bool add_special_tokens = fields.Find<bool>("add_special_tokens").value_or(true);
  std::vector<std::string> echoes;
  for (const Json* prompt : SplitPrompts(fields.Require("prompt"))) {
    std::vector<int32_t> tokens = EncodePrompt(model, *prompt, add_special_tokens, TokensWorthCounting(fields, model));
    const size_t length = tokens.size();
    AddPrompt(std::move(tokens), fields, model, request);
    const bool as_given = prompt->is_string() && request.prompts.back().size() == length;
    if (echo) echoes.push_back(as_given ? prompt->get<std::string>() : Decode(model, request.prompts.back()));
    if (std::ssize(request.prompts.back()) > model.info().max_model_len) break;  // It will be refused.
  }
  if (const std::optional<AnswerFormat> format = ReadAnswerFormat(fields)) {
    request.grammar = CompileGrammar(*format->structure, format->field, model);
    request.skip_special_tokens = false;
  }
  auto writer = std::make_unique<CompletionWriter>(model, fields, caller, request, std::move(echoes));
  return StartReply(model, fields, std::move(request), std::move(writer), caller);
}

}  // namespace winnow
