#include "text/reply/tag_scanner.h"

#include <algorithm>

namespace winnow {

TagScanner::Piece TagScanner::Read(std::initializer_list<std::string_view> tags) {
  for (size_t at = 0; at < unread_.size(); ++at) {
    bool undecided = false;
    for (const std::string_view tag : tags) {
      if (!MayStartAt(tag, at)) continue;
      if (at + tag.size() <= unread_.size()) return Take(at, tag);
      undecided = true;
    }
    if (undecided && is_cut() && unread_.size() - at > 1) unread_.resize(at);  // A lone "<" is more likely text.
    if (undecided && !ended()) return Take(at, {});
  }
  return Take(unread_.size(), {});
}

void TagScanner::Unread(std::string_view text) {
  unread_.insert(0, text);
  read_bytes_ -= text.size();
}

bool TagScanner::MayStartAt(std::string_view tag, size_t at) const {
  if (tag.empty() || !tag.starts_with(std::string_view(unread_).substr(at, tag.size()))) return false;
  if (tokenizer_ == nullptr || !tokenizer_->HasControlToken(tag)) return true;
  return std::ranges::binary_search(control_offsets_, read_bytes_ + at);
}

TagScanner::Piece TagScanner::Take(size_t size, std::string_view tag) {
  Piece piece{unread_.substr(0, size), tag};
  unread_.erase(0, size + tag.size());
  read_bytes_ += size + tag.size();
  return piece;
}

}  // namespace winnow
