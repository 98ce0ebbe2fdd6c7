#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "engine/capacity.h"
#include "engine/scheduler/job.h"
#include "engine/scheduler/page_pool.h"
#include "engine/scheduler/snapshot_cache.h"

namespace winnow {

// Gives jobs their pages. A job reserves all that its prefill needs, and takes them as it gets there, so that what they
// hold is neither evicted nor swapped any earlier.
//
// With prefix caching, it starts on the longest run of full pages that others have left or still hold. Every stage
// takes steps in order, so a page can be shared as soon as the step that fills it has been planned.
//
// A recurrent model can start only where there is a snapshot too. A job leaves one near its prompt's end and one where
// its prompt parts from an earlier text. Another follows it from page to page, for its next turn or a preemption, and
// is left behind at long intervals.
class KvCacheManager {
 public:
  explicit KvCacheManager(const Capacity& capacity)
      : capacity_(capacity), pool_(capacity.pages, capacity.host_pages), snapshots_(capacity) {}

  PagePool& pool() { return pool_; }
  SnapshotCache& snapshots() { return snapshots_; }
  // Pages that nobody holds or has reserved.
  int Available() const { return pool_.FreeCount() - reserved_; }
  // Those that will be available once no step names the jobs that have stopped running.
  int Draining() const { return draining_; }

  // How many of the available pages the job needs to start.
  int Needs(const Job& job);
  void Reserve(Job& job);
  // For a job that has had no chunk: takes the pages that it finds next, and up to `most_loads` from host memory.
  // Returns how many it loaded.
  int FollowPrefix(Job& job, int most_loads);
  // The pages that led to its snapshot were evicted before it could load them, so it must be admitted again.
  static bool IsStranded(const Job& job) { return job.admission && !job.loading && job.published < job.restored; }
  // Stands for the text up to the end of the next page that the job would publish, if there is one.
  std::optional<std::pair<Prefix, std::string>> NextPage(const Job& job) const;
  // Whether it could take that page from another job instead.
  bool CanShareNextPage(const Job& job) const { return job.admission && job.published < SharablePages(job); }
  // Brings its pages up to `pages`, from its reservation first.
  void Grow(Job& job, int pages);
  // Those that its next entry is to take, whose rows lie at most in [begin, end).
  std::vector<Snapshot> PlanSnapshots(Job& job, int begin, int end, bool is_chain);
  // Offers others the job's pages that are full, or will be after the steps in flight, and their snapshots.
  void Publish(Job& job);
  // Nobody will find what the job holds or has published.
  void Withdraw(Job& job);

  // When it stops running, and when no step names it any more.
  void Drain(Job& job);
  void Release(Job& job);

  void CheckIntegrity(std::span<const Job* const> jobs) const;

 private:
  int PrefillPages(const Job& job) const { return capacity_.PagesFor(job.Reach(1 + capacity_.Lookahead())); }
  std::optional<std::string> PageText(const Job& job, int page) const;
  int SharablePages(const Job& job) const;
  PagePool::Block* Find(const Job& job, int page, Prefix before);
  // From page `first` on, which follows `before`.
  std::vector<PagePool::Block*> FindAll(const Job& job, int first = 0, Prefix before = kEmptyPrefix);
  // Those of them after which the job could start.
  std::span<PagePool::Block* const> Usable(std::span<PagePool::Block* const> blocks);
  void RestoreFurthest(Job& job);
  // The lengths at which it leaves snapshots that no later one replaces. Either may be 0.
  std::array<int, 2> LastingSnapshots(const Job& job) const;
  void PublishSnapshot(Job& job);
  // Their snapshots would otherwise outlast those that other conversations are about to go on from.
  void DemoteEarlierTurns(const Job& job);
  bool IsRecurrent() const { return capacity_.snapshots > 0; }
  void Add(Job& job, int32_t page);

  Capacity capacity_;
  PagePool pool_;
  SnapshotCache snapshots_;
  int reserved_ = 0;
  int draining_ = 0;
};

}  // namespace winnow
