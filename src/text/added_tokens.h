#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

namespace winnow {

// Tokens that are cut out of a text before it is split into words.
class AddedTokens {
 public:
  struct Match {
    size_t begin;
    size_t end;
    int32_t id;
  };

  void Add(std::string_view text, int32_t id);

  // The leftmost token in `text`, and of those the longest.
  std::optional<Match> FindFirst(std::string_view text) const;

  // Whether `text` starts with a token, or is the start of one.
  bool MayStart(std::string_view text) const;

 private:
  struct Node {
    std::map<char, size_t> children;
    std::optional<int32_t> id;
  };

  std::vector<Node> trie_{1};
  std::bitset<256> first_bytes_;
};

}  // namespace winnow
