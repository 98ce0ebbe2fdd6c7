#include "server/block_writer.h"

#include <utility>

namespace winnow {

HttpResponse BlockWriter::Whole(std::span<const ChoiceEvent> choices, const Usage& usage) {
  std::string unsent;
  Begin(usage);
  Stream(choices.front(), usage, unsent);
  return {.body = Body()};
}

void BlockWriter::BeginStream(const Usage& usage, std::string& stream) {
  Begin(usage);
  stream += std::exchange(events_, {});
}

void BlockWriter::KeepAlive(std::string& stream) {
  Ping();
  stream += std::exchange(events_, {});
}

void BlockWriter::Stream(const ChoiceEvent& event, const Usage& usage, std::string& stream) {
  for (const ReplyPart& part : event.parts) {
    if (!block_ || !part.Continues(block_->kind)) {
      if (block_) Close(/*cut=*/false);
      block_ = {.kind = part.kind, .name = part.name};
      Open();
    }
    block_->text += part.text;
    if (!part.text.empty()) Extend(part.text);
  }
  if (event.finish) {
    const bool in_call = block_ && block_->kind == ReplyPart::Kind::kCall;
    if (block_) Close(in_call ? !event.finish->calls_tools : event.finish->reason == FinishReason::kLength);
    End(*event.finish, usage);
  }
  stream += std::exchange(events_, {});
}

void BlockWriter::FailStream(const Failure& failure, std::string& stream) {
  Abort(failure);
  stream += std::exchange(events_, {});
}

}  // namespace winnow
