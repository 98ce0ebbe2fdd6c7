#include "engine/scheduler/kv_cache_manager.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace winnow {

int KvCacheManager::Needs(const Job& job) {
  int needs = PrefillPages(job);
  for (const PagePool::Block* block : FindAll(job)) {
    if (block->page < 0) break;
    needs -= pool_.IsFree(block->page) ? 0 : 1;
  }
  return needs;
}

void KvCacheManager::Reserve(Job& job) {
  // Its own loads evict other pages to host memory, and those must not push out the ones that it has yet to load.
  if (capacity_.host_pages > 0) {
    const std::vector<PagePool::Block*> blocks = FindAll(job);
    std::for_each(blocks.rbegin(), blocks.rend(), [this](const PagePool::Block* block) { pool_.Touch(*block); });
  }
  job.granted = job.published = job.loaded = job.prefilled = 0;
  job.prefix = kEmptyPrefix;
  job.reserved = PrefillPages(job);
  reserved_ += job.reserved;
  FollowPrefix(job, 0);
  WINNOW_CHECK(Available() >= 0);
}

int KvCacheManager::FollowPrefix(Job& job, int most_loads) {
  int loads = 0;
  job.loading = false;
  while (PagePool::Block* const block = Find(job, job.published, job.prefix)) {
    job.loading = block->page < 0 && loads == most_loads;
    if (job.loading) break;
    loads += block->page < 0 ? 1 : 0;
    Add(job, pool_.Share(*block));
    job.prefix = block->prefix;
    job.prefilled = ++job.published * capacity_.PageTokens();
  }
  job.loaded += loads;
  return loads;
}

std::optional<std::pair<Prefix, std::string>> KvCacheManager::NextPage(const Job& job) const {
  std::optional<std::string> text = capacity_.prefix_caching ? PageText(job, job.published) : std::nullopt;
  return text ? std::optional(std::pair(job.prefix, std::move(*text))) : std::nullopt;
}

void KvCacheManager::Grow(Job& job, int pages) {
  for (const int32_t page : pool_.Take(std::max(pages - job.PageCount(), 0))) Add(job, page);
}

void KvCacheManager::Add(Job& job, int32_t page) {
  job.pages.push_back(page);
  if (job.reserved == 0) return;
  --job.reserved;
  --reserved_;
}

// Dead rows and drafts lie at or past the newest token, which has no row yet.
void KvCacheManager::Publish(Job& job) {
  const int rows = std::max(job.prefilled, job.IsPrefilling() ? 0 : job.sequence.Length() - 1);
  for (; capacity_.prefix_caching && job.published < rows / capacity_.PageTokens(); ++job.published) {
    const std::optional<std::string> text = PageText(job, job.published);
    if (!text) break;
    job.prefix = pool_.Publish(job.pages[job.published], job.prefix, *text);
  }
}

void KvCacheManager::Drain(Job& job) {
  reserved_ -= std::exchange(job.reserved, 0);
  draining_ += job.PageCount();
}

void KvCacheManager::Release(Job& job) {
  draining_ -= job.PageCount();
  pool_.Return(std::exchange(job.pages, {}));
}

std::optional<std::string> KvCacheManager::PageText(const Job& job, int page) const {
  return job.sequence.PageText(page, capacity_.PageTokens(), capacity_.Drafting().cache_depends_on_next_token);
}

// One row at least must run, and so must all that are still to give prompt logprobs.
int KvCacheManager::SharablePages(const Job& job) const {
  const Sequence& sequence = job.sequence;
  int usable = capacity_.prefix_caching ? std::min(sequence.Length(), sequence.limit()) - 1 : 0;
  if (job.scored_until < sequence.ScoredRows()) usable = std::min(usable, job.scored_until);
  return usable / capacity_.PageTokens();
}

PagePool::Block* KvCacheManager::Find(const Job& job, int page, Prefix before) {
  return page < SharablePages(job) ? pool_.Find(before, PageText(job, page).value()) : nullptr;
}

std::vector<PagePool::Block*> KvCacheManager::FindAll(const Job& job) {
  std::vector<PagePool::Block*> blocks;
  for (PagePool::Block* block = Find(job, 0, kEmptyPrefix); block != nullptr;) {
    blocks.push_back(block);
    block = Find(job, static_cast<int>(blocks.size()), block->prefix);
  }
  return blocks;
}

void KvCacheManager::CheckIntegrity(std::span<const Job* const> jobs) const {
  std::vector<int> holders(capacity_.pages);
  int reserved = 0;
  int draining = 0;
  for (const Job* job : jobs) {
    const bool runs = job->status == Job::Status::kRunning;
    for (const int32_t page : job->pages) ++holders[page];
    WINNOW_CHECK(job->reserved == 0 || (runs && job->IsPrefilling()));
    reserved += job->reserved;
    draining += runs ? 0 : job->PageCount();
  }
  WINNOW_CHECK(reserved == reserved_ && draining == draining_ && Available() >= 0);
  pool_.CheckIntegrity(holders);
}

}  // namespace winnow
