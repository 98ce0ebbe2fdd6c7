#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "server/reply.h"

namespace winnow {

// For the protocols whose reply is one list of blocks, each of reasoning, text or a call. Their stream opens, extends
// and closes each block in turn. A whole reply goes through the same steps, so the two cannot differ.
class BlockWriter : public ReplyWriter {
 public:
  HttpResponse Whole(std::span<const ChoiceEvent> choices, const Usage& usage) final;
  void BeginStream(const Usage& usage, std::string& stream) final;
  void KeepAlive(std::string& stream) final;
  void Stream(const ChoiceEvent& event, const Usage& usage, std::string& stream) final;
  void EndStream(const Usage& /*usage*/, std::string& /*stream*/) final {}
  void FailStream(const Failure& failure, std::string& stream) final;

 protected:
  void SendEvent(std::string_view name, std::string_view data) { AddEvent(name, data, events_); }
  // The open one, with its text so far.
  const ReplyPart& block() const { return *block_; }

 private:
  virtual void Begin(const Usage& usage) = 0;
  virtual void Ping() = 0;  // An event, since clients that time out on silence do not count comments.
  virtual void Open() = 0;
  virtual void Extend(const std::string& text) = 0;
  virtual void Close(bool cut) = 0;
  virtual void End(const Finish& finish, const Usage& usage) = 0;
  virtual void Abort(const Failure& failure) = 0;
  // The whole reply, after End.
  virtual std::string Body() const = 0;

  std::optional<ReplyPart> block_;
  std::string events_;
};

}  // namespace winnow
