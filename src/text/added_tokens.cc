#include "text/added_tokens.h"

namespace winnow {

void AddedTokens::Add(std::string_view text, int32_t id) {
  if (text.empty()) return;
  first_bytes_.set(static_cast<uint8_t>(text[0]));
  size_t node = 0;
  for (const char byte : text) {
    node = trie_[node].children.try_emplace(byte, trie_.size()).first->second;
    if (node == trie_.size()) trie_.emplace_back();
  }
  trie_[node].id = id;
}

std::optional<AddedTokens::Match> AddedTokens::FindFirst(std::string_view text) const {
  for (size_t begin = 0; begin < text.size(); ++begin) {
    if (!first_bytes_[static_cast<uint8_t>(text[begin])]) continue;
    std::optional<Match> longest;
    const Node* node = trie_.data();
    for (size_t i = begin; i < text.size(); ++i) {
      const auto child = node->children.find(text[i]);
      if (child == node->children.end()) break;
      node = &trie_[child->second];
      if (node->id) longest = {begin, i + 1, *node->id};
    }
    if (longest) return longest;
  }
  return std::nullopt;
}

bool AddedTokens::MayStart(std::string_view text) const {
  const Node* node = trie_.data();
  for (size_t i = 0; i < text.size() && !node->id; ++i) {
    const auto child = node->children.find(text[i]);
    if (child == node->children.end()) return false;
    node = &trie_[child->second];
  }
  return true;
}

}  // namespace winnow
