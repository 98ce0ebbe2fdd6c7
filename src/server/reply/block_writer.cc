#include "server/reply/block_writer.h"

namespace winnow {

void BlockWriter::Whole(std::span<const ChoiceEvent> choices, const Usage& usage) {
  Begin(usage);
  Stream(choices.front(), usage);
  outbox().AddJson(Body());
}

void BlockWriter::BeginStream(const Usage& usage) {
  streams_ = true;
  Begin(usage);
}

void BlockWriter::Stream(const ChoiceEvent& event, const Usage& usage) {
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
}

}  // namespace winnow
