#include "text/reply/parser.h"

#include <algorithm>
#include <utility>

#include "text/jinja/strings.h"

namespace winnow {
namespace {

using enum ReplyPart::Kind;
using jinja::Side;
using jinja::Strip;

}  // namespace

ReasoningState ReasoningAfter(const Tokenizer& tokenizer, std::span<const int32_t> prompt) {
  constexpr size_t kTailTokens = 16;  // Enough for the tag and some space, a byte at a time.
  const std::string tail = tokenizer.Decode(prompt.last(std::min(prompt.size(), kTailTokens)), false);
  const std::string_view end = Strip(tail, Side::kRight);
  if (end.ends_with(kThinkOpen)) return ReasoningState::kOpen;
  return end.ends_with(kThinkClose) ? ReasoningState::kClosed : ReasoningState::kUnopened;
}

ReplyParser::ReplyParser(const ReplySyntax& syntax, const Tokenizer& tokenizer, std::span<const int32_t> prompt)
    : syntax_(syntax), tokenizer_(tokenizer), scanner_(syntax.spelled_tags ? nullptr : &tokenizer) {
  if (!syntax.reasoning) {
    state_ = State::kContent;
  } else if (ReasoningAfter(tokenizer, prompt) == ReasoningState::kOpen) {
    state_ = State::kReasoning;
  }
}

bool ReplyParser::Needs(int32_t token) const {
  const std::string_view text = tokenizer_.TokenBytes(token);
  return (syntax_.reasoning && (text == kThinkOpen || text == kThinkClose)) || syntax_.calls.HasInTag(text);
}

void ReplyParser::Push(std::string_view text, std::vector<ReplyPart>& parts) {
  scanner_.Push(text);
  for (bool more = true; more;) more = call_ ? ReadCall(parts) : ReadText(parts);
}

void ReplyParser::Finish(bool cut, std::vector<ReplyPart>& parts) {
  scanner_.End();
  Push({}, parts);
  if (call_ && !cut) {
    call_->CloseIfWhole();
    ReportCall(parts);
  }
  if (state_ != State::kAfterCall && !call_) AppendPart({.kind = kContent, .text = std::move(space_)}, parts);
}

bool ReplyParser::ReadText(std::vector<ReplyPart>& parts) {
  const CallFormat& calls = syntax_.calls;
  const std::string_view think_open = syntax_.reasoning ? kThinkOpen : "";
  const std::string_view think_close = syntax_.reasoning ? kThinkClose : "";
  auto [text, tag] = scanner_.Read({think_open, think_close, calls.open, calls.block_open, calls.block_close});
  if (state_ == State::kReasoning) {
    AppendPart({.kind = kReasoning, .text = std::move(text)}, parts);
  } else {
    AddContent(text, parts);
  }

  if (tag.empty()) return false;
  if (syntax_.verbatim_content && has_content_) {
    AddContent(tag, parts);
  } else if (tag == think_open) {
    if (state_ == State::kStart) state_ = State::kReasoning;
    if (state_ == State::kReasoning) space_.clear();
  } else if (tag == think_close) {
    if (state_ == State::kReasoning) state_ = State::kContent;
  } else if (tag == calls.open) {
    if (state_ != State::kAfterCall) state_ = State::kContent;
    call_ = CallReader::For(calls, syntax_.tools);
    call_shown_ = false;
    call_markup_ = tag;
  } else {
    state_ = State::kAfterCall;
    space_.clear();
  }
  return true;
}

void ReplyParser::AddContent(std::string_view text, std::vector<ReplyPart>& parts) {
  const std::string_view solid = Strip(text, Side::kRight);
  if (!solid.empty()) {
    AppendPart({.kind = kContent, .text = std::exchange(space_, {}).append(solid)}, parts);
    has_content_ = true;
    state_ = State::kContent;
  }
  space_ += text.substr(solid.size());
  if (state_ == State::kContent && syntax_.calls.open.empty()) {
    AppendPart({.kind = kContent, .text = std::exchange(space_, {})}, parts);
  }
}

bool ReplyParser::ReadCall(std::vector<ReplyPart>& parts) {
  const auto [text, tag] = call_->Read(scanner_);
  if (!call_shown_) call_markup_.append(text).append(tag);
  ReportCall(parts);
  return !tag.empty();
}

void ReplyParser::ReportCall(std::vector<ReplyPart>& parts) {
  const bool declared = !call_->name().empty() && syntax_.tools.Has(call_->name());
  if (!call_shown_ && declared && calls_ < syntax_.max_calls) {
    AppendPart({.kind = kCall, .name = call_->name()}, parts);
    call_shown_ = true;
    ++calls_;
  }
  if (call_shown_) AppendPart({.kind = kCall, .text = call_->TakeArguments()}, parts);
  if (!call_->closed()) return;

  call_.reset();
  if (declared || syntax_.max_calls == 0) {
    state_ = State::kAfterCall;
    space_.clear();
  } else {
    AddContent(call_markup_, parts);
  }
}

}  // namespace winnow
