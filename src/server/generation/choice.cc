#include "server/generation/choice.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace winnow {

void ChoiceEvent::Append(ChoiceEvent next) {
  if (next.first) {
    *this = std::move(next);
    return;
  }
  text += next.text;
  for (ReplyPart& part : next.parts) AppendPart(std::move(part), parts);
  reasoning_tokens += next.reasoning_tokens;
  tokens.insert(tokens.end(), next.tokens.begin(), next.tokens.end());
  std::ranges::move(next.logprobs, std::back_inserter(logprobs));
  finish = std::move(next.finish);
}

ChoiceDecoder::ChoiceDecoder(const GenerationRequest& request, int index, const Tokenizer* tokenizer)
    : index_(index),
      prompt_(request.prompts[index / request.n]),
      tokenizer_(tokenizer),
      show_stop_token_(request.include_stop_str_in_output),
      skip_special_tokens_(request.skip_special_tokens),
      tokens_before_stops_(request.rules.min_tokens),
      stops_(request.stop, request.include_stop_str_in_output) {
  if (tokenizer == nullptr) return;
  detokenizer_.emplace(*tokenizer, /*skip_special_tokens=*/false);
  if (request.syntax) parser_.emplace(*request.syntax, *tokenizer, prompt_);
}

ChoiceEvent ChoiceDecoder::Decode(Update update) {
  ChoiceEvent event{.index = index_,
                    .first = std::exchange(first_, false),
                    .prompt = prompt_,
                    .prompt_logprobs = std::move(update.prompt_logprobs),
                    .tokens = std::move(update.tokens),
                    .logprobs = std::move(update.logprobs)};
  if (update.finish_reason) event.finish = Finish{.reason = *update.finish_reason, .stop_token = update.stop_token};
  AddText(event);
  return event;
}

void ChoiceDecoder::AddText(ChoiceEvent& event) {
  if (!detokenizer_) return;
  const bool hide_last = event.finish && event.finish->reason == FinishReason::kStop && !show_stop_token_;
  size_t used = 0;
  while (used < event.tokens.size() && !stops_.match()) {
    const int32_t token = event.tokens[used++];
    if (used < event.tokens.size() || !hide_last) AddToken(token, event);
  }
  if (event.finish && !stops_.match()) Release(stops_.Push(detokenizer_->Finish()), event);

  if (stops_.match()) {
    event.tokens.resize(used);
    event.logprobs.resize(std::min(used, event.logprobs.size()));
    event.finish = Finish{.stop_string = stops_.match()};
  } else if (event.finish) {
    Release(stops_.Finish(), event);
  }
  if (event.finish && parser_) {
    const bool cut = event.finish->reason != FinishReason::kStop || event.finish->stop_string;
    parser_->Finish(cut, event.parts);
    event.finish->calls_tools = !cut && parser_->has_whole_calls();
  }
}

void ChoiceDecoder::AddToken(int32_t token, ChoiceEvent& event) {
  const bool in_reasoning = parser_ && parser_->in_reasoning();
  const bool may_stop = --tokens_before_stops_ < 0 && !in_reasoning;
  if (in_reasoning) ++event.reasoning_tokens;
  if (skip_special_tokens_ && tokenizer_->IsSpecial(token) && !(parser_ && parser_->Needs(token))) return;
  const std::string text = detokenizer_->Push(token);
  decoded_bytes_ += text.size();
  if (parser_ && tokenizer_->IsControl(token)) {
    parser_->MarkControlToken(decoded_bytes_ - std::min(text.size(), tokenizer_->TokenBytes(token).size()));
  }
  Release(may_stop ? stops_.Push(text) : stops_.Finish() + text, event);
}

void ChoiceDecoder::Release(const std::string& text, ChoiceEvent& event) {
  event.text += text;
  if (parser_) parser_->Push(text, event.parts);
}

}  // namespace winnow
