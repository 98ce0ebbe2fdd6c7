#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/json.h"
#include "server/generation/choice.h"
#include "server/generation/generation.h"
#include "server/http/server.h"
#include "server/reply/outbox.h"

// The way from a generation's events to a response, whole or streamed, which every protocol shares.
namespace winnow {

// Why a request has failed, before a protocol puts it in its own words.
struct Failure {
  int status = 500;
  std::string message;
  std::optional<std::string> field;
  std::optional<std::string> code;  // One on which the protocol's clients act.

  // 400 for a FieldError, and 500 for anything else, which it logs.
  static Failure From(const std::exception& error);
  static Failure ShuttingDown() { return {503, "The server is shutting down."}; }
};

// The HTTP request that a reply answers.
struct Caller {
  std::shared_ptr<RequestRecord> record;
  const std::function<void()>& wake;  // See HttpHandler::Handle.

  std::string ReplyId(std::string_view prefix) const { return std::string(prefix) + record->id(); }
};

// One protocol's way of writing one reply. Events stay where they are until the outbox is empty.
class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;

  // Each of `choices` is the sum of its events.
  virtual void Whole(std::span<const ChoiceEvent> choices, const Usage& usage) = 0;
  virtual HttpResponse Fail(const Failure& failure) = 0;

  // These add server-sent events. `usage` counts up to and including `event`.
  virtual void BeginStream(const Usage& /*usage*/) {}
  virtual void KeepAlive() { outbox_.AddText(": keep-alive\n\n"); }
  virtual void Stream(const ChoiceEvent& event, const Usage& usage) = 0;
  virtual void EndStream(const Usage& usage) = 0;
  virtual void FailStream(const Failure& failure) = 0;

  Outbox& outbox() { return outbox_; }

 private:
  Outbox outbox_;
};

// For the protocols of agents, which ask for as much output as their usual model gives, and compact their history only
// on certain errors. This cuts the limit on output to what fits. It returns such an error if nothing does.
std::optional<Failure> FitToContext(const ServedModel& model, GenerationRequest& request);

// Starts the generation, and returns its reply, streamed if `fields` ask for that. The engine's errors name fields
// as /v1/completions does.
HttpReply StartReply(ServedModel& model, const JsonObject& fields, GenerationRequest request,
                     std::unique_ptr<ReplyWriter> writer, const Caller& caller);

// `prefix`, then 128 random bits.
std::string NewId(std::string_view prefix);

}  // namespace winnow
