#include "engine/spec/prompt_lookup.h"

#include <algorithm>
#include <utility>

#include "base/random.h"

namespace winnow {
namespace {

constexpr uint32_t kLookupBuckets = 4096;
constexpr int kHashedTokens = 8;
constexpr int kMostCandidates = 1024;  // So that a repetitive text cannot hold up a step.

}  // namespace

PromptLookup::PromptLookup(const NgramRange& range, std::span<const int32_t> text)
    : range_(range), latest_(kLookupBuckets, -1) {
  Append(text);
}

void PromptLookup::Append(std::span<const int32_t> tokens) {
  text_.insert(text_.end(), tokens.begin(), tokens.end());
  for (auto end = static_cast<int>(earlier_.size()); end < std::ssize(text_); ++end) {
    earlier_.push_back(end < range_.min ? -1 : std::exchange(latest_[Bucket(end)], end));
  }
}

void PromptLookup::Extend(std::vector<int32_t>& drafts, int count) {
  if (std::ssize(drafts) >= count) return;
  text_.insert(text_.end(), drafts.begin(), drafts.end());
  if (int source = FindMatch(); source >= 0) {
    distance_ = static_cast<int>(text_.size()) - source;
    // The copy may run on into itself, where the text repeats with a short period.
    while (std::ssize(drafts) < count) text_.push_back(drafts.emplace_back(text_[source++]));
  }
  text_.resize(earlier_.size());
}

uint32_t PromptLookup::Bucket(int end) const {
  uint32_t hash = 0;
  for (int i = end - std::min(range_.min, kHashedTokens); i < end; ++i) hash = 0x9E3779B1 * hash + text_[i];
  return Mix32(hash) % kLookupBuckets;
}

int PromptLookup::MatchLength(int end) const {
  const auto last = text_.rbegin();
  return static_cast<int>(std::mismatch(last, last + std::min(range_.max, end), text_.rend() - end).first - last);
}

int PromptLookup::FindMatch() const {
  const auto size = static_cast<int>(text_.size());
  if (size <= range_.min) return -1;
  int best = -1;
  int longest = range_.min - 1;
  const auto consider = [&](int end) {
    if (const int length = MatchLength(end); length > longest) {
      best = end;
      longest = length;
    }
  };
  if (distance_ > 0 && distance_ < size) consider(size - distance_);
  int end = latest_[Bucket(size)];
  for (int tried = 0; end >= 0 && longest < range_.max && tried < kMostCandidates; ++tried, end = earlier_[end]) {
    consider(end);
  }
  return best;
}

}  // namespace winnow
