#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace winnow {

// Byte-pair encoding of raw bytes. Thread-safe once built.
class Bpe {
 public:
  // With `ignore_merges`, a word that is itself a token is emitted whole.
  explicit Bpe(bool ignore_merges = false);

  void AddToken(std::string bytes, int32_t id);

  // Earlier merges take priority. Returns false unless both parts and the whole are tokens.
  [[nodiscard]] bool AddMerge(std::string_view left, std::string_view right);

  std::optional<int32_t> Find(std::string_view bytes) const;
  bool HasEveryByte() const;

  // Appends each word's tokens to `ids`, in O(n log n) time for a word of n bytes. Bytes without a token are dropped.
  void Encode(std::span<const std::string_view> words, std::vector<int32_t>& ids) const;

 private:
  class WordMerger;

  struct Merge {
    int32_t rank;
    int32_t id;
  };

  struct BytesHash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  bool ignore_merges_;
  std::array<int32_t, 256> byte_ids_{};
  std::unordered_map<std::string, int32_t, BytesHash, std::equal_to<>> ids_;
  std::unordered_map<uint64_t, Merge> merges_;  // Keyed by the pair of ids.
  int32_t next_rank_ = 0;
};

}  // namespace winnow
