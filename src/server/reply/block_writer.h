#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "server/reply/reply.h"

namespace winnow {

// For the protocols whose reply is one list of blocks, each of reasoning, text or a call. Their stream opens, extends
// and closes each block in turn. A whole reply goes through the same steps, so the two cannot differ.
class BlockWriter : public ReplyWriter {
 public:
  void Whole(std::span<const ChoiceEvent> choices, const Usage& usage) final;
  void BeginStream(const Usage& usage) final;
  void Stream(const ChoiceEvent& event, const Usage& usage) final;
  void EndStream(const Usage& /*usage*/) final {}
  // It must be an event, since clients that time out on silence do not count comments.
  void KeepAlive() override = 0;

 protected:
  void SendEvent(std::string_view name, const Json& data) {
    if (streams_) outbox().AddEvent(name, data);
  }
  // The open one, with its text so far.
  const ReplyPart& block() const { return *block_; }

 private:
  virtual void Begin(const Usage& usage) = 0;
  virtual void Open() = 0;
  virtual void Extend(const std::string& text) = 0;
  virtual void Close(bool cut) = 0;
  virtual void End(const Finish& finish, const Usage& usage) = 0;
  // The whole reply, after End.
  virtual const Json& Body() const = 0;

  std::optional<ReplyPart> block_;
  bool streams_ = false;
};

}  // namespace winnow
