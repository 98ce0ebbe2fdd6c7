#include "engine/scheduler/kv_cache_manager.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/error.h"

namespace winnow {
namespace {

// A chat template ends a prompt with a few tokens, such as <think>, that it may write differently in the next turn.
constexpr int kGenerationPromptTokens = 8;
// A shared start gets a snapshot if that would save so many pages.
constexpr int kLeastBranchPages = 4;
// Pages are evicted from a text's end, where its snapshots are. So one is kept after each so many tokens.
constexpr int kLandmarkTokens = 32768;

}  // namespace

int KvCacheManager::Needs(const Job& job) {
  int needs = PrefillPages(job);
  const std::vector<PagePool::Block*> blocks = FindAll(job);
  for (const PagePool::Block* block : Usable(blocks)) {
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
  job.granted = job.published = job.loaded = job.prefilled = job.restored = job.snapshot_at = 0;
  job.prefix = kEmptyPrefix;
  job.reserved = PrefillPages(job);
  reserved_ += job.reserved;
  FollowPrefix(job, 0);
  WINNOW_CHECK(Available() >= 0);
}

int KvCacheManager::FollowPrefix(Job& job, int most_loads) {
  int loads = 0;
  job.loading = false;
  if (IsRecurrent()) RestoreFurthest(job);
  while (!IsRecurrent() || job.published < job.restored) {
    PagePool::Block* const block = Find(job, job.published, job.prefix);
    if (block == nullptr) break;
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

void KvCacheManager::RestoreFurthest(Job& job) {
  const std::vector<PagePool::Block*> blocks = FindAll(job, job.published, job.prefix);
  const auto usable = Usable(blocks);
  job.matched = job.published + static_cast<int>(blocks.size());
  const int furthest = job.published + static_cast<int>(usable.size());
  if (furthest <= job.restored) return;
  snapshots_.Restore(usable.back()->prefix, job.slot);
  job.restored = furthest;
  job.snapshot_at = furthest * kPageTokens;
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

std::array<int, 2> KvCacheManager::LastingSnapshots(const Job& job) const {
  const int prompt_end = std::max(job.sequence.prompt_length() - kGenerationPromptTokens, 0) / kPageTokens;
  const bool branches = job.matched >= job.restored + kLeastBranchPages && job.matched < prompt_end;
  return {branches ? job.matched * kPageTokens : 0, prompt_end * kPageTokens};
}

// Only the device knows where a chain is. So chains name a snapshot from the first step that may end its page until one
// is seen to have done so. If they may reach the end of another page before that, the snapshot moves there.
std::vector<Snapshot> KvCacheManager::PlanSnapshots(Job& job, int begin, int end, bool is_chain) {
  if (!IsRecurrent()) return {};
  const int last = end / kPageTokens * kPageTokens;
  std::vector<Snapshot>& snapshots = job.snapshots;
  if (is_chain && !snapshots.empty() && snapshots.back().tokens > job.prefill_end) {
    snapshots.back().tokens = std::max(snapshots.back().tokens, last);
    return {snapshots.back()};
  }
  std::vector<Snapshot> planned;
  const auto [branch, prompt_end] = LastingSnapshots(job);
  for (const int tokens : {branch, prompt_end, last}) {
    if (tokens <= begin || tokens > end) continue;
    begin = tokens;
    if (const std::optional<int32_t> slot = snapshots_.Take()) planned.push_back({tokens, *slot});
  }
  snapshots.insert(snapshots.end(), planned.begin(), planned.end());
  return planned;
}

// Dead rows and drafts lie at or past the newest token, which has no row yet.
void KvCacheManager::Publish(Job& job) {
  const int rows = std::max(job.prefilled, job.IsPrefilling() ? 0 : job.sequence.Length() - 1);
  for (; capacity_.prefix_caching && job.published < rows / capacity_.PageTokens(); ++job.published) {
    const std::optional<std::string> text = PageText(job, job.published);
    if (!text) break;
    job.prefix = pool_.Publish(job.pages[job.published], job.prefix, *text);
    if (!job.snapshots.empty() && job.snapshots.front().tokens == (job.published + 1) * kPageTokens)
      PublishSnapshot(job);
  }
}

void KvCacheManager::PublishSnapshot(Job& job) {
  const Snapshot snapshot = job.snapshots.front();
  job.snapshots.erase(job.snapshots.begin());
  if (!snapshots_.Publish(snapshot.slot, job.prefix)) return;
  if (job.latest) snapshots_.Forget(*std::exchange(job.latest, std::nullopt));
  const auto [branch, prompt_end] = LastingSnapshots(job);
  const int earlier = std::exchange(job.snapshot_at, snapshot.tokens);
  const bool is_landmark = snapshot.tokens == branch || snapshot.tokens / kLandmarkTokens > earlier / kLandmarkTokens;
  if (is_landmark) pool_.BlockOf(job.pages[job.published])->is_landmark = true;
  if (snapshot.tokens == prompt_end) DemoteEarlierTurns(job);
  if (is_landmark || snapshot.tokens == prompt_end) {
    job.lasting.push_back(job.prefix);
  } else {
    job.latest = job.prefix;
  }
}

void KvCacheManager::DemoteEarlierTurns(const Job& job) {
  for (const int32_t page : std::span(job.pages).first(job.restored) | std::views::reverse) {
    const PagePool::Block* const block = pool_.BlockOf(page);
    if (block != nullptr && !block->is_landmark) snapshots_.Demote(block->prefix);
  }
}

void KvCacheManager::Withdraw(Job& job) {
  pool_.Withdraw(job.pages);
  for (const Prefix prefix : job.lasting) snapshots_.Forget(prefix);
  if (job.latest) snapshots_.Forget(*job.latest);
}

void KvCacheManager::Drain(Job& job) {
  reserved_ -= std::exchange(job.reserved, 0);
  draining_ += job.PageCount();
}

void KvCacheManager::Release(Job& job) {
  draining_ -= job.PageCount();
  pool_.Return(std::exchange(job.pages, {}));
  for (const Snapshot& snapshot : std::exchange(job.snapshots, {})) snapshots_.Return(snapshot.slot);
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

std::vector<PagePool::Block*> KvCacheManager::FindAll(const Job& job, int first, Prefix before) {
  std::vector<PagePool::Block*> blocks;
  while (PagePool::Block* const block = Find(job, first++, before)) {
    blocks.push_back(block);
    before = block->prefix;
  }
  return blocks;
}

std::span<PagePool::Block* const> KvCacheManager::Usable(std::span<PagePool::Block* const> blocks) {
  while (IsRecurrent() && !blocks.empty() && !snapshots_.Has(blocks.back()->prefix)) {
    blocks = blocks.first(blocks.size() - 1);
  }
  return blocks;
}

void KvCacheManager::CheckIntegrity(std::span<const Job* const> jobs) const {
  std::vector<int> holders(capacity_.pages);
  std::vector<int32_t> snapshots;
  int reserved = 0;
  int draining = 0;
  for (const Job* job : jobs) {
    const bool runs = job->status == Job::Status::kRunning;
    for (const int32_t page : job->pages) ++holders[page];
    for (const Snapshot& snapshot : job->snapshots) snapshots.push_back(snapshot.slot);
    WINNOW_CHECK(job->reserved == 0 || (runs && job->IsPrefilling()));
    reserved += job->reserved;
    draining += runs ? 0 : job->PageCount();
  }
  WINNOW_CHECK(reserved == reserved_ && draining == draining_ && Available() >= 0);
  pool_.CheckIntegrity(holders);
  snapshots_.CheckIntegrity(snapshots);
}

}  // namespace winnow
