#include "text/bpe.h"

#include <algorithm>
#include <queue>
#include <tuple>
#include <utility>

#include "base/cancellation.h"

namespace winnow {
namespace {

constexpr int32_t kAbsent = -1;

uint64_t PairKey(uint32_t left, uint32_t right) { return (uint64_t{left} << 32) | right; }

}  // namespace

// Merges a word as a linked list of tokens, with a heap of the merges that adjacent tokens allow.
class Bpe::WordMerger {
 public:
  explicit WordMerger(const Bpe& bpe) : bpe_(bpe) {}

  void Encode(std::string_view word, std::vector<int32_t>& ids) {
    symbols_.clear();
    for (const uint8_t byte : word) {
      const auto position = static_cast<int32_t>(symbols_.size());
      if (bpe_.byte_ids_[byte] != kAbsent) symbols_.push_back({bpe_.byte_ids_[byte], position - 1, position + 1});
    }
    if (symbols_.empty()) return;
    symbols_.back().next = kAbsent;
    for (int32_t position = 0; position != kAbsent; position = symbols_[position].next) Offer(position);

    while (!candidates_.empty()) {
      CancellationScope::Check();
      const auto [rank, position, id] = candidates_.top();
      candidates_.pop();
      const Merge* merge = MergeAt(position);
      if (merge == nullptr || merge->id != id) continue;  // One of the pair has merged since.
      Symbol& left = symbols_[position];
      left.id = id;
      left.next = std::exchange(symbols_[left.next].next, kAbsent);
      if (left.next != kAbsent) symbols_[left.next].previous = position;
      if (left.previous != kAbsent) Offer(left.previous);
      Offer(position);
    }
    for (int32_t position = 0; position != kAbsent; position = symbols_[position].next) {
      ids.push_back(symbols_[position].id);
    }
  }

 private:
  struct Symbol {
    int32_t id;
    int32_t previous;
    int32_t next;  // kAbsent at the word's end, and once merged into the previous symbol.
  };
  using Candidate = std::tuple<int32_t, int32_t, int32_t>;  // Rank, the left symbol's position, merged id.

  const Merge* MergeAt(int32_t position) const {
    const Symbol& left = symbols_[position];
    if (left.next == kAbsent) return nullptr;
    const auto found = bpe_.merges_.find(PairKey(left.id, symbols_[left.next].id));
    return found == bpe_.merges_.end() ? nullptr : &found->second;
  }

  void Offer(int32_t position) {
    if (const Merge* merge = MergeAt(position)) candidates_.emplace(merge->rank, position, merge->id);
  }

  const Bpe& bpe_;
  std::vector<Symbol> symbols_;
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates_;
};

Bpe::Bpe(bool ignore_merges) : ignore_merges_(ignore_merges) { byte_ids_.fill(kAbsent); }

void Bpe::AddToken(std::string bytes, int32_t id) {
  if (bytes.size() == 1) byte_ids_[static_cast<uint8_t>(bytes[0])] = id;
  ids_[std::move(bytes)] = id;
}

bool Bpe::AddMerge(std::string_view left, std::string_view right) {
  const auto left_id = Find(left);
  const auto right_id = Find(right);
  const auto merged_id = Find(std::string(left).append(right));
  if (!left_id || !right_id || !merged_id) return false;
  merges_[PairKey(*left_id, *right_id)] = {next_rank_++, *merged_id};
  return true;
}

std::optional<int32_t> Bpe::Find(std::string_view bytes) const {
  const auto found = ids_.find(bytes);
  if (found == ids_.end()) return std::nullopt;
  return found->second;
}

bool Bpe::HasEveryByte() const { return std::ranges::count(byte_ids_, kAbsent) == 0; }

void Bpe::Encode(std::span<const std::string_view> words, std::vector<int32_t>& ids) const {
  WordMerger merger(*this);
  for (const std::string_view word : words) {
    CancellationScope::Check();
    if (const auto id = ignore_merges_ ? Find(word) : std::nullopt) {
      ids.push_back(*id);
    } else {
      merger.Encode(word, ids);
    }
  }
}

}  // namespace winnow
