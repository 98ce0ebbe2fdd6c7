#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "server/generation/served_model.h"
#include "server/reply/reply.h"

// What OpenAI's endpoints have in common: errors, and for the two with `choices` their envelope, usage and streaming.
namespace winnow {

HttpResponse OpenAiError(const Failure& failure);

// An endpoint gives its choices, and this the envelope around them.
class ChoicesWriter : public ReplyWriter {
 public:
  struct Names {
    std::string_view id_prefix;
    std::string_view object;
    std::string_view chunk_object;
  };

  // Reads stream_options and return_tokens_as_token_ids.
  ChoicesWriter(const Names& names, const ServedModel& model, const JsonObject& fields, const Caller& caller);

  void Whole(std::span<const ChoiceEvent> choices, const Usage& usage) final;
  HttpResponse Fail(const Failure& failure) final { return OpenAiError(failure); }
  void Stream(const ChoiceEvent& event, const Usage& usage) final;
  void EndStream(const Usage& usage) final;
  void FailStream(const Failure& failure) final;

 protected:
  const ServedModel& model() const { return model_; }
  // As logprobs show it.
  std::string TokenText(int32_t token) const { return model_.TokenText(token, tokens_as_ids_); }
  // vLLM's list for a choice's first event: null, and then for each position its candidates by id.
  Json PromptLogprobs(const ChoiceEvent& event);

 private:
  // For a reply that is not streamed. `whole` is the sum of a choice's events.
  virtual Json WholeChoice(const ChoiceEvent& whole) = 0;
  virtual void AddPromptFields(const ChoiceEvent& /*first*/, Json& /*body*/) {}
  // Calls `new_chunk` for the body of each chunk that the event makes, which has an empty list of `choices`.
  virtual void AddChunks(const ChoiceEvent& event, const std::function<Json&()>& new_chunk) = 0;

  Json Envelope(std::string_view object) const;
  Json UsageJson(const Usage& usage) const;

  Names names_;
  std::string id_;
  int64_t created_;
  const ServedModel& model_;
  bool tokens_as_ids_;
  bool final_usage_;
  bool continuous_usage_;
};

// The count of alternatives that prompt_logprobs asks for.
std::optional<int> ReadPromptLogprobs(const JsonObject& fields, const ServedModel& model);

// Sets a choice's finish_reason and stop_reason, which are null until its last event.
void AddFinish(const ChoiceEvent& event, Json& choice);

// JSON has no infinity, so a logprob stops at -9999.
double WireLogprob(float logprob);

}  // namespace winnow
