#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/call_reader.h"
#include "text/reply/part.h"
#include "text/reply/tag_scanner.h"
#include "text/reply/tools.h"
#include "text/tokenizer.h"

namespace winnow {

inline constexpr std::string_view kThinkOpen = "<think>";
inline constexpr std::string_view kThinkClose = "</think>";

enum class ReasoningState : uint8_t { kUnopened, kOpen, kClosed };

// The prompt decides, and not the request's fields, which each template reads in its own way.
ReasoningState ReasoningAfter(const Tokenizer& tokenizer, std::span<const int32_t> prompt);

// What to look for in a reply. By default, all of it is content.
struct ReplySyntax {
  bool reasoning = false;
  CallFormat calls;
  Tools tools;
  int max_calls = std::numeric_limits<int>::max();  // Later ones are dropped.

  // For a reply that a grammar shapes, which sees only bytes.
  bool spelled_tags = false;      // A tag counts even if it is spelled out in other tokens than its own.
  bool verbatim_content = false;  // Once there is content, tags are content too.
  bool well_formed_calls = false;
};

// Splits a reply into reasoning, content and tool calls as it forms. The parts add up to the same whole however the
// text is divided, and whole characters in give whole characters out.
class ReplyParser {
 public:
  // `syntax` and `tokenizer` must outlive this. The reply starts in reasoning if `prompt` leaves that open.
  ReplyParser(const ReplySyntax& syntax, const Tokenizer& tokenizer, std::span<const int32_t> prompt);

  // Whether this token's text is part of a tag, and so is needed even if it is special.
  bool Needs(int32_t token) const;
  // See TagScanner.
  void MarkControlToken(size_t offset) { scanner_.MarkControlToken(offset); }

  // These append to `parts`. A reply is `cut` if something other than the model has ended it.
  void Push(std::string_view text, std::vector<ReplyPart>& parts);
  void Finish(bool cut, std::vector<ReplyPart>& parts);

  bool in_reasoning() const { return state_ == State::kReasoning; }
  // Whether there are calls, none of which was left unfinished.
  bool has_whole_calls() const { return calls_ > 0 && !has_broken_call_ && !(call_ && call_shown_); }

 private:
  // At the start and after a call, white space may yet turn out to belong to markup.
  enum class State : uint8_t { kStart, kReasoning, kContent, kAfterCall };

  // These return whether they reached a tag, after which there may be more to read.
  bool ReadText(std::vector<ReplyPart>& parts);
  bool ReadCall(std::vector<ReplyPart>& parts);
  bool ReadToEndOfReasoning(std::vector<ReplyPart>& parts);

  void AddText(std::string_view text, std::vector<ReplyPart>& parts);
  void AddContent(std::string_view text, std::vector<ReplyPart>& parts);

  const ReplySyntax& syntax_;
  const Tokenizer& tokenizer_;
  TagScanner scanner_;
  State state_ = State::kStart;
  bool has_content_ = false;
  std::string space_;  // Content that is held back, to be dropped if a call follows.

  std::string reasoning_;  // So far. It is the answer too, if the model ends its turn in it.
  // Markup in the reasoning is only mentioned if the reasoning goes on to its closing tag. Until that is known, all
  // from the markup on is held here.
  std::string undecided_;
  bool reasoning_is_unclosed_ = false;

  int calls_ = 0;
  std::unique_ptr<CallReader> call_;  // The open one.
  bool call_shown_ = false;
  bool has_broken_call_ = false;
};

}  // namespace winnow
