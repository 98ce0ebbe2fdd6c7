#include "engine/executor/cache_gatherer.h"

#include <algorithm>

namespace winnow {

CacheGatherer::CacheGatherer(const Capacity& capacity, const Architecture& config)
    : capacity_(capacity),
      heads_(capacity.shard.Heads(config.heads).count * capacity.shard.context_ranks),
      slots_(capacity.GatheredPages() > 0 ? capacity.slots : 0) {}

void CacheGatherer::Layout(Arena& arena) {
  pages_ = arena.Take<int32_t>(capacity_.GatheredPages());
  page_table_ = arena.Take<int32_t>(slots_.size() * TableStride());
}

void CacheGatherer::Apply(const PageGrant& grant) {
  if (slots_.empty()) return;
  std::vector<int32_t>& pages = slots_[grant.slot];
  pages.resize(grant.first);
  pages.insert(pages.end(), grant.pages.begin(), grant.pages.end());
}

std::optional<GatheredCache> CacheGatherer::Plan(const Step& step, Device& device) const {
  const int rows = step.PrefillRows();
  if (slots_.empty() || step.entries.front().IsChain() || rows <= capacity_.exact_rows) return std::nullopt;
  const auto pages_of = [this](const Entry& entry) { return capacity_.PagesFor(entry.position + entry.rows); };
  int count = 0;
  for (const Entry& entry : step.entries) count += pages_of(entry);
  // Queries and results travel in LL packets, which are half tags.
  const size_t row_bytes = 2 * sizeof(Bf16) * heads_ * (kKeyDim + kLatentDim);
  const size_t page_bytes =
      capacity_.PageTokens() * LatentKeyBytes(capacity_.cache_format.value_or(CacheFormat::kBf16));
  if (count > capacity_.GatheredPages() || count * page_bytes > rows * row_bytes) return std::nullopt;

  std::vector<int32_t> pages;
  for (const Entry& entry : step.entries) {
    std::vector<int32_t> line;
    for (const int32_t page : std::span(slots_[entry.slot]).first(pages_of(entry))) {
      for (int rank = 0; rank < capacity_.shard.context_ranks; ++rank) {
        line.push_back(rank * count + static_cast<int>(pages.size()));
      }
      pages.push_back(page);
    }
    device.Upload(page_table_ + int64_t{entry.slot} * TableStride(), line.data(), line.size() * sizeof(int32_t));
  }
  device.Upload(pages_, pages.data(), pages.size() * sizeof(int32_t));
  return GatheredCache{.pages = pages_, .count = count, .page_table = {page_table_, TableStride()}};
}

}  // namespace winnow
