#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "server/choice.h"
#include "server/generation_request.h"
#include "server/http.h"
#include "server/json.h"
#include "server/served_model.h"

// What OpenAI's two endpoints have in common: errors, the envelope of a reply, usage and streaming.
namespace winnow {

HttpResponse ErrorResponse(int status, const std::string& message, const std::optional<std::string>& field = {});

// 400 for a FieldError, and 500 for anything else.
HttpResponse ErrorResponse(const std::exception& error);

// One endpoint's way of writing events. It appends to a body that has the envelope, with an empty list of `choices`.
class ReplyFormat {
 public:
  struct Names {
    std::string_view id_prefix;
    std::string_view object;
    std::string_view chunk_object;
  };

  virtual ~ReplyFormat() = default;

  virtual Names names() const = 0;
  // `whole` is the sum of a choice's events.
  virtual void AddChoice(const ChoiceEvent& whole, Json& body) = 0;
  // Calls `new_chunk` for the body of each chunk that the event makes.
  virtual void AddChunks(const ChoiceEvent& event, const std::function<Json&()>& new_chunk) = 0;
};

// Starts the generation, and returns its reply, streamed if `fields` ask for that.
HttpReply StartReply(ServedModel& model, const Fields& fields, GenerationRequest request,
                     std::unique_ptr<ReplyFormat> format, const std::function<void()>& wake);

// Sets a choice's finish_reason and stop_reason, which are null until its last event.
void AddFinish(const ChoiceEvent& event, Json& choice);

// JSON has no infinity, so a logprob stops at -9999.
double WireLogprob(float logprob);

}  // namespace winnow
