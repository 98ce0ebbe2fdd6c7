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
  for (bool more = true; more;) {
    more = call_ ? ReadCall(parts) : undecided_.empty() ? ReadText(parts) : ReadToEndOfReasoning(parts);
  }
}

void ReplyParser::Finish(bool cut, std::vector<ReplyPart>& parts) {
  scanner_.End(cut && !(syntax_.verbatim_content && has_content_));
  Push({}, parts);
  if (state_ == State::kReasoning && !cut) AddContent(Strip(reasoning_, Side::kBoth), parts);
  if (state_ != State::kAfterCall && !call_) AppendPart({.kind = kContent, .text = std::move(space_)}, parts);
}

bool ReplyParser::ReadText(std::vector<ReplyPart>& parts) {
  const CallFormat& calls = syntax_.calls;
  const std::string_view think_open = syntax_.reasoning ? kThinkOpen : "";
  const std::string_view think_close = syntax_.reasoning ? kThinkClose : "";
  const auto [text, tag] = scanner_.Read({think_open, think_close, calls.open, calls.block_open, calls.block_close});
  AddText(text, parts);

  if (tag.empty()) return false;
  if (syntax_.verbatim_content && has_content_) {
    AddContent(tag, parts);
  } else if (tag == think_open) {
    if (state_ == State::kStart) state_ = State::kReasoning;
    if (state_ == State::kReasoning) space_.clear();
  } else if (tag == think_close) {
    if (state_ == State::kReasoning) state_ = State::kContent;
  } else if (state_ == State::kReasoning && !reasoning_is_unclosed_) {
    undecided_ = tag;
  } else if (tag == calls.open) {
    call_ = CallReader::For(calls, syntax_.tools, syntax_.well_formed_calls);
    call_shown_ = false;
  } else {
    state_ = State::kAfterCall;
    space_.clear();
  }
  return true;
}

bool ReplyParser::ReadToEndOfReasoning(std::vector<ReplyPart>& parts) {
  const auto [text, tag] = scanner_.Read({kThinkClose});
  undecided_ += text;
  if (tag.empty() && !scanner_.ended()) return false;
  if (tag.empty()) {
    reasoning_is_unclosed_ = true;
    scanner_.Unread(undecided_);
  } else {
    AddText(undecided_, parts);
    state_ = State::kContent;
  }
  undecided_.clear();
  return true;
}

void ReplyParser::AddText(std::string_view text, std::vector<ReplyPart>& parts) {
  if (state_ != State::kReasoning) return AddContent(text, parts);
  reasoning_ += text;
  AppendPart({.kind = kReasoning, .text = std::string(text)}, parts);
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
  using enum CallReader::Status;
  call_->Read(scanner_);
  if (!call_shown_ && !call_->name().empty() && calls_ < syntax_.max_calls) {
    AppendPart({.kind = kCall, .name = call_->name()}, parts);
    call_shown_ = true;
    ++calls_;
  }
  if (call_shown_) AppendPart({.kind = kCall, .text = call_->TakeArguments()}, parts);
  if (!call_->name().empty()) {
    state_ = State::kAfterCall;
    space_.clear();
  }
  const CallReader::Status status = call_->status();
  if (status == kOpen) return false;
  if (status == kText) AddText(syntax_.calls.open, parts);
  has_broken_call_ |= status == kBroken && call_shown_;
  call_.reset();
  return true;
}

}  // namespace winnow
