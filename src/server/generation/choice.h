#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/request.h"
#include "server/generation/generation_request.h"
#include "text/detokenizer.h"
#include "text/reply/parser.h"
#include "text/stop_matcher.h"

namespace winnow {

struct Finish {
  FinishReason reason = FinishReason::kStop;  // kStop or kLength.
  std::optional<std::string> stop_string;
  std::optional<int32_t> stop_token;  // One of stop_token_ids. An EOS token sets neither.
  bool calls_tools = false;           // The model has ended its reply, in which there are calls, all whole.
};

// What one choice gained in one step. A reply that is not streamed is the sum of these.
struct ChoiceEvent {
  int index = 0;
  bool first = false;
  std::span<const int32_t> prompt;        // Valid as long as the Generation.
  std::vector<Logprobs> prompt_logprobs;  // For prompt[1..], in the first event, if asked for.

  std::string text;              // Valid UTF-8. It may lag behind `tokens`, by part of a character or of a stop string.
  std::vector<ReplyPart> parts;  // The same text, parsed, if the request has a syntax. They may lag further.
  int reasoning_tokens = 0;
  std::vector<int32_t> tokens;
  std::vector<Logprobs> logprobs;  // One for each of `tokens`, if asked for.
  std::optional<Finish> finish;    // In the last event.

  // Adds the choice's next event. An empty event becomes the first.
  void Append(ChoiceEvent next);
};

// Turns one choice's updates into events: it makes the text, and ends the choice at the token that completes a stop
// string. So events add up to the same whole however the engine's steps divide the tokens.
class ChoiceDecoder {
 public:
  // `request` must outlive this. Without a tokenizer there is no text.
  ChoiceDecoder(const GenerationRequest& request, int index, const Tokenizer* tokenizer);

  // Not to be called after an event with a finish.
  ChoiceEvent Decode(Update update);

 private:
  void AddText(ChoiceEvent& event);
  void AddToken(int32_t token, ChoiceEvent& event);
  void Release(const std::string& text, ChoiceEvent& event);

  int index_;
  std::span<const int32_t> prompt_;
  const Tokenizer* tokenizer_;
  bool show_stop_token_;
  bool skip_special_tokens_;
  int tokens_before_stops_;  // Left of min_tokens, in whose text no stop string counts.

  // The text passes through these in turn.
  std::optional<Detokenizer> detokenizer_;
  StopMatcher stops_;
  std::optional<ReplyParser> parser_;
  size_t decoded_bytes_ = 0;
  bool first_ = true;
};

}  // namespace winnow
