#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace winnow {

// A stretch of a reply: all of it, or what it has just gained.
struct ReplyPart {
  enum class Kind : uint8_t { kReasoning, kContent, kCall };

  Kind kind = Kind::kContent;
  std::string name;  // The tool's, in the first piece of a call and no other.
  std::string text;  // A call's is its arguments, in JSON.

  bool Continues(Kind previous) const { return kind == previous && name.empty(); }
  bool operator==(const ReplyPart&) const = default;
};

// Adds `next` to the last of `parts` if it continues that, and drops it if it says nothing.
inline void AppendPart(ReplyPart next, std::vector<ReplyPart>& parts) {
  if (next.name.empty() && next.text.empty()) return;
  if (!parts.empty() && next.Continues(parts.back().kind)) {
    parts.back().text += next.text;
  } else {
    parts.push_back(std::move(next));
  }
}

}  // namespace winnow
