#include "server/choice.h"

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
  tokens.insert(tokens.end(), next.tokens.begin(), next.tokens.end());
  std::ranges::move(next.logprobs, std::back_inserter(logprobs));
  finish = std::move(next.finish);
}

ChoiceDecoder::ChoiceDecoder(const GenerationRequest& request, int index, const Tokenizer* tokenizer)
    : index_(index),
      prompt_(request.prompts[index / request.n]),
      show_stop_token_(request.include_stop_str_in_output),
      stops_(request.stop, request.include_stop_str_in_output) {
  if (tokenizer != nullptr) detokenizer_.emplace(*tokenizer, request.skip_special_tokens);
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
    if (used < event.tokens.size() || !hide_last) event.text += stops_.Push(detokenizer_->Push(token));
  }
  if (event.finish && !stops_.match()) event.text += stops_.Push(detokenizer_->Finish());

  if (stops_.match()) {
    event.tokens.resize(used);
    event.logprobs.resize(std::min(used, event.logprobs.size()));
    event.finish = Finish{.stop_string = stops_.match()};
  } else if (event.finish) {
    event.text += stops_.Finish();
  }
}

}  // namespace winnow
