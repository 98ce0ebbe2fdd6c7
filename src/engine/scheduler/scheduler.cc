#include "engine/scheduler/scheduler.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <set>
#include <utility>

#include "base/error.h"
#include "engine/executor/step_tables.h"

namespace winnow {
namespace {

// The pages that a step may load beside its rows. On a GPU's bus that takes about as long as a full decode step, and
// a prefill takes far longer over its tokens than they take to load.
constexpr int kLoadsInStep = 256;
constexpr int kRowsForEachLoad = 4;

// A row that decodes costs about as much as so many of a prefill, since it shares its keys with no other.
constexpr int kRowsForEachDecodeRow = 8;

void Enqueue(Job& job, std::deque<Job*>& queue) {
  queue.insert(std::ranges::upper_bound(queue, job.order, {}, &Job::order), &job);
}

void Dequeue(Job& job, std::deque<Job*>& queue) { queue.erase(std::ranges::find(queue, &job)); }

int RowsOf(const Step& step) { return StepSize::Of(step).rows; }

void Merge(Step& step, Step later) {
  std::ranges::move(later.changes.admissions, std::back_inserter(step.changes.admissions));
  std::ranges::move(later.changes.grants, std::back_inserter(step.changes.grants));
  std::ranges::move(later.entries, std::back_inserter(step.entries));
  step.position_bound = std::max(step.position_bound, later.position_bound);
}

}  // namespace

Scheduler::Scheduler(const Capacity& capacity, const SpeculationOptions& speculation, int lanes,
                     const SchedulingOptions& scheduling)
    : capacity_(capacity),
      scheduling_(scheduling),
      verifier_(VerifierFor(capacity)),
      policy_(speculation, capacity.drafts, capacity.stages, lanes, capacity.offloads),
      chunk_sizer_(capacity.stages, capacity.rows, capacity.rows, std::chrono::duration<double>::max()),
      cache_(capacity),
      free_slots_(capacity.slots),
      owners_(capacity.slots),
      stats_(capacity.drafts, capacity.stages) {
  WINNOW_CHECK(capacity.rows >= capacity.Samples() && capacity.pages >= capacity.ContextPages());
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

void Scheduler::Add(RequestId id, Sequence sequence) {
  const std::pair order(scheduling_.policy == SchedulingPolicy::kPriority ? sequence.priority() : 0, ++arrivals_);
  Job& job = jobs_.emplace(id, Job{.id = id, .sequence = std::move(sequence), .order = order}).first->second;
  Enqueue(job, waiting_);
  if (job.sequence.NeedsNoRows()) Deliver(job, {.finish_reason = FinishReason::kLength});
}

void Scheduler::Cancel(RequestId id) {
  const auto found = jobs_.find(id);
  if (found == jobs_.end() || found->second.status == Status::kEnded) return;
  Deliver(found->second, {.finish_reason = FinishReason::kCancelled});
}

void Scheduler::Fail(Job& job, std::string error) {
  Deliver(job, {.finish_reason = FinishReason::kError, .error = std::move(error)});
}

std::optional<Step> Scheduler::Plan() {
  if (held_chunks_) return std::exchange(held_chunks_, std::nullopt);
  Step step{.draft_plan = policy_.Choose(std::max(DecodingCount(), 1))};
  if (!verifier_.HasRoom(in_flight_, step.draft_plan, capacity_)) return std::nullopt;
  cache_.snapshots().BeginStep();
  Admit(/*starved=*/PlanDecode(step));
  const int decode_rows = RowsOf(step);
  Step chunks = PlanPrefill(step);
  const auto stranded = std::ranges::find_if(prefilling_, [](Job* job) { return KvCacheManager::IsStranded(*job); });
  const bool readmits = stranded != prefilling_.end();
  if (readmits) Preempt(**stranded);
  if (step.entries.empty() && chunks.entries.empty()) return readmits ? Plan() : std::nullopt;
  step.changes.swaps.awaited = pool().TakeSwaps();
  cache_.snapshots().TakeCopies(step.changes);

  step.split_off = Splits(step, decode_rows, RowsOf(chunks));
  if (step.split_off) {
    held_chunks_ = std::move(chunks);
  } else {
    Merge(step, std::move(chunks));
  }
  PlanBackgroundSwaps(held_chunks_ ? *held_chunks_ : step);
  stats_.OnStepStart();
  if (held_chunks_) stats_.OnStepStart();
  ++in_flight_.all;
  in_flight_.with_prefill += (held_chunks_ ? 1 : 0) + (step.IsDecodeOnly() ? 0 : 1);
  return step;
}

// Under -dcp a large step gathers the caches of its sequences, which it could not do for all that decode.
bool Scheduler::Splits(const Step& first, int decode_rows, int other_rows) const {
  if (first.entries.empty() || other_rows == 0 || RowsOf(first) + other_rows <= capacity_.exact_rows) return false;
  return decode_rows <= std::min(kExactDecodeRows, capacity_.exact_rows) ||
         (capacity_.GatheredPages() > 0 && other_rows > capacity_.exact_rows);
}

bool Scheduler::PlanDecode(Step& step) {
  std::vector<DecodeRows> ready;
  ready.reserve(running_.size());
  int owed = 0;  // Pages that earlier sequences are waiting for.
  // NOLINTNEXTLINE(modernize-loop-convert): preemption shortens the queue.
  for (size_t i = 0; i < running_.size(); ++i) {
    const std::optional<DecodeRows> next = verifier_.NextRows(*running_[i], step.draft_plan, capacity_);
    if (next && TryGrow(*next->job, next->reach, owed)) ready.push_back(*next);
  }

  verifier_.ChooseBatch(ready, DecodingCount(), capacity_);
  for (const auto& [job, rows, reach] : ready) {
    job->last_turn = ++turns_;
    Enter(*job, verifier_.TakeRows(*job, rows), reach, step);
  }
  return owed > 0;
}

bool Scheduler::TryGrow(Job& job, int reach, int& owed) {
  const int missing = capacity_.PagesFor(reach) - job.PageCount();
  if (missing <= 0) return true;
  while (cache_.Available() + cache_.Draining() < owed + missing && running_.back() != &job) Preempt(*running_.back());
  if (cache_.Available() < owed + missing) {
    owed += missing;
    return false;
  }
  cache_.Grow(job, capacity_.PagesFor(reach));
  return true;
}

void Scheduler::Admit(bool starved) {
  while (!waiting_.empty() && TryAdmit(*waiting_.front(), starved)) {
  }
}

bool Scheduler::TryAdmit(Job& job, bool starved) {
  if (job.steps_in_flight > 0 || (job.sequence.IsMasked() && job.sequence.masks().Await().rows == 0)) return false;
  const bool outranks = !running_.empty() && job.order.first < running_.back()->order.first;
  // A long prompt takes a while to look up, so that is not repeated while nothing changes.
  if (job.refused_at == cache_.Available() || (!outranks && (starved || free_slots_.empty()))) return false;
  if (outranks) MakeRoom(job, cache_.Needs(job));
  job.refused_at = cache_.Needs(job) > cache_.Available() ? cache_.Available() : -1;
  if (job.refused_at >= 0 || free_slots_.empty()) return false;

  Dequeue(job, waiting_);
  Enqueue(job, running_);
  Enqueue(job, prefilling_);
  job.status = Status::kRunning;
  job.slot = free_slots_.back();
  free_slots_.pop_back();
  owners_[job.slot] = &job;
  job.prefill_end = std::min(job.sequence.Length(), job.sequence.limit());
  job.admission = job.sequence.Admit(job.slot, capacity_.LooksUpDrafts());
  cache_.Reserve(job);
  return true;
}

void Scheduler::MakeRoom(const Job& job, int pages) {
  const auto yields = [&](const Job* other) { return job.order.first < other->order.first; };
  int most = cache_.Available() + cache_.Draining();
  for (const Job* other : running_) most += yields(other) ? other->PageCount() + other->reserved : 0;
  while (most >= pages && !running_.empty() && yields(running_.back()) &&
         (std::ssize(running_) == capacity_.slots || cache_.Available() + cache_.Draining() < pages)) {
    Preempt(*running_.back());
  }
}

Step Scheduler::PlanPrefill(Step& step) {
  Step chunks{.draft_plan = step.draft_plan};
  const int decode_rows = RowsOf(step);
  if (decode_rows == capacity_.rows) return chunks;
  const std::vector<Job*> jobs = ReadyPrompts(/*others_run=*/decode_rows > 0 || in_flight_.all > 0);
  const std::vector<PendingPrefill> prompts = Describe(jobs, decode_rows);
  const int threshold = scheduling_.long_prefill_token_threshold;
  const std::vector<int> rows = SharePrefill(prompts, threshold > 0 ? threshold : capacity_.rows);
  // While others decode, the chunks before a short prompt have been short too, and another step is not worth its cost.
  int early_rows = capacity_.rows > capacity_.exact_rows && DecodingCount() == 0 ? capacity_.exact_rows : 0;
  for (size_t i = 0; i < jobs.size(); ++i) {
    const bool goes_early = prompts[i].is_short && rows[i] == prompts[i].remaining && rows[i] <= early_rows;
    if (rows[i] > 0) PlanChunk(*jobs[i], rows[i], goes_early ? step : chunks);
    early_rows -= goes_early ? rows[i] : 0;
  }
  return chunks;
}

// A prompt waits for a page that an earlier one is about to fill. It loads its pages beside the others' steps, unless
// there are none.
std::vector<Job*> Scheduler::ReadyPrompts(bool others_run) {
  std::vector<Job*> jobs;
  std::set<std::pair<Prefix, std::string>> coming;
  for (Job* job : prefilling_) {
    if (job->admission) cache_.FollowPrefix(*job, 0);
    if (job->loading || KvCacheManager::IsStranded(*job)) continue;
    auto next = cache_.NextPage(*job);
    if (next && cache_.CanShareNextPage(*job) && coming.contains(*next)) continue;
    if (next && (jobs.empty() || !job->admission)) coming.insert(std::move(*next));
    jobs.push_back(job);
  }
  const auto loading = std::ranges::find(prefilling_, true, &Job::loading);
  if (others_run || !jobs.empty() || loading == prefilling_.end()) return jobs;
  cache_.FollowPrefix(**loading, capacity_.pages);
  return KvCacheManager::IsStranded(**loading) ? jobs : std::vector{*loading};
}

std::vector<PendingPrefill> Scheduler::Describe(std::span<Job* const> jobs, int decode_rows) const {
  std::vector<PendingPrefill> prompts;
  int64_t pending = 0;
  int longest = 0;
  for (const Job* job : jobs) {
    prompts.push_back({.priority = job->order.first, .remaining = job->prefill_end - job->prefilled});
    pending += prompts.back().remaining;
    longest = std::max(longest, prompts.back().remaining);
  }
  for (PendingPrefill& prompt : prompts) prompt.is_short = prompt.Overtakes({prompts.front().priority, longest});

  const bool others_wait = DecodingCount() > 0 || std::ranges::any_of(prompts, &PendingPrefill::is_short);
  // With offloaded experts, a large step streams every one of them, which takes about as long as two small steps even
  // on a slow CPU, and no longer for more rows. The limit is a constant, since the two round differently.
  const int small = kMaxExactRows - decode_rows;
  const bool stays_small = capacity_.offloads && small > 0 && pending <= int64_t{2} * small;
  const int budget = std::min(capacity_.rows - decode_rows, stays_small ? small : capacity_.rows);
  for (size_t i = 0; i < jobs.size(); ++i) {
    const int position = jobs[i]->prefilled;
    prompts[i].step_rows = std::min(budget, chunk_sizer_.Rows(position));
    if (!others_wait || capacity_.offloads) continue;
    // However long decoding takes, prefill gets about as much of the time.
    const int shared = std::max(chunk_sizer_.SharedRows(position), kRowsForEachDecodeRow * decode_rows);
    prompts[i].step_rows = std::min(prompts[i].step_rows, shared);
  }
  return prompts;
}

void Scheduler::PlanChunk(Job& job, int rows, Step& step) {
  if (job.admission) Start(job, step);
  const int end = job.prefilled + rows;
  Entry entry = job.sequence.Chunk(job.slot, job.prefilled, end, job.scored_until);
  const int reach = entry.samples > 0 ? job.Reach(entry.samples + capacity_.Lookahead()) : end;
  cache_.Grow(job, capacity_.PagesFor(reach));
  Enter(job, std::move(entry), reach, step);
  job.prefilled = end;
  job.scored_until = std::max(job.scored_until, end);
  cache_.Publish(job);
  if (job.IsPrefilling()) return;
  Dequeue(job, prefilling_);
  if (!waiting_.empty()) waiting_.front()->refused_at = -1;  // It may share these pages.
}

void Scheduler::Start(Job& job, Step& step) {
  step.changes.admissions.push_back(std::move(job.admission).value());
  job.admission.reset();
  if (job.first_scheduled) return;
  job.first_scheduled = std::chrono::steady_clock::now();
  job.cached_tokens = job.prefilled;
  const int loaded = job.loaded * capacity_.PageTokens();
  if (capacity_.prefix_caching) stats_.OnPrefixLookup(job.sequence.prompt_length(), job.cached_tokens - loaded, loaded);
}

void Scheduler::PlanBackgroundSwaps(Step& step) {
  if (capacity_.host_pages == 0) return;
  int loads = kLoadsInStep + step.PrefillRows() / kRowsForEachLoad;
  for (Job* job : prefilling_) {
    if (job->loading) loads -= cache_.FollowPrefix(*job, loads);
  }
  pool().StoreAhead(capacity_.PagesFor(capacity_.rows) + static_cast<int>(running_.size()));  // For the next step.
  step.changes.swaps.background = pool().TakeSwaps();
  step.changes.state_swaps.background = cache_.snapshots().TakeBackgroundSwaps();
}

void Scheduler::Enter(Job& job, Entry entry, int reach, Step& step) {
  if (job.granted < job.PageCount()) {
    step.changes.grants.push_back({job.slot, job.granted, {job.pages.begin() + job.granted, job.pages.end()}});
    job.granted = job.PageCount();
  }
  const int begin = entry.IsChain() && verifier_.FillsRowsOnDevice() ? job.Reach(0) : entry.position;
  entry.snapshots = cache_.PlanSnapshots(job, begin, begin + entry.rows, entry.IsChain());
  ++job.steps_in_flight;
  job.least_unseen += std::min(entry.samples, 1);
  job.most_unseen += entry.samples;
  job.drafts = step.draft_plan.depth;
  step.position_bound = std::max(step.position_bound, reach);
  step.entries.push_back(std::move(entry));
}

void Scheduler::Finish(const Step& step, std::vector<Outcome> outcomes) {
  Absorb(step, std::move(outcomes));
  Retire(step);
}

void Scheduler::Absorb(const Step& step, std::vector<Outcome> outcomes) {
  WINNOW_CHECK(outcomes.size() == step.entries.size());
  for (size_t i = 0; i < outcomes.size(); ++i) {
    const Entry& entry = step.entries[i];
    Job& job = *owners_[entry.slot];
    if (job.status == Status::kEnded) continue;
    std::optional<Update> update = job.sequence.Absorb(entry, std::move(outcomes[i]));
    // Values that are not finite may lie in any of its pages, which were published before the step could show that.
    const bool failed = update && update->finish_reason == FinishReason::kError;
    failed ? cache_.Withdraw(job) : cache_.Publish(job);
    if (update) Deliver(job, std::move(*update));
  }
}

void Scheduler::Retire(const Step& step) {
  stats_.OnStep(step);
  in_flight_.all -= step.split_off ? 0 : 1;
  in_flight_.with_prefill -= step.IsDecodeOnly() ? 0 : 1;
  for (const Entry& entry : step.entries) {
    Job& job = *owners_[entry.slot];
    --job.steps_in_flight;
    job.least_unseen -= std::min(entry.samples, 1);
    job.most_unseen -= entry.samples;
    ReleaseIfDrained(job);
  }
}

void Scheduler::Preempt(Job& job) {
  if (!job.admission) stats_.OnPreemption();
  Leave(job, Status::kWaiting);
  Enqueue(job, waiting_);
}

void Scheduler::Deliver(Job& job, Update update) {
  const bool has_results = !update.tokens.empty() || !update.prompt_logprobs.empty();
  stats_.OnUpdate(update, has_results && !std::exchange(job.has_results, true) ? job.sequence.prompt_length() : 0);
  policy_.Observe(update);
  update.cached_tokens = job.cached_tokens;
  update.first_scheduled = job.first_scheduled;
  const bool ends = update.finish_reason.has_value();
  deliveries_.push_back({job.id, std::move(update)});
  if (ends) Leave(job, Status::kEnded);
}

void Scheduler::Leave(Job& job, Status status) {
  const bool runs = job.status == Status::kRunning;
  if (runs) cache_.Drain(job);
  if (runs && job.IsPrefilling()) Dequeue(job, prefilling_);
  Dequeue(job, runs ? running_ : waiting_);
  job.admission.reset();
  job.status = status;
  ReleaseIfDrained(job);
}

void Scheduler::ReleaseIfDrained(Job& job) {
  if (job.status == Status::kRunning || job.steps_in_flight > 0) return;
  if (job.slot >= 0) {
    cache_.Release(job);
    owners_[job.slot] = nullptr;
    free_slots_.push_back(std::exchange(job.slot, -1));
  }
  if (job.status == Status::kEnded) jobs_.erase(RequestId{job.id});
}

std::vector<Delivery> Scheduler::TakeDeliveries() { return std::exchange(deliveries_, {}); }

bool Scheduler::MayRest() const {
  return IsIdle() || std::ranges::any_of(jobs_, [](const auto& entry) { return entry.second.sequence.IsMasked(); });
}

EngineStats Scheduler::Stats() const {
  const double usage = 1 - static_cast<double>(cache_.Available()) / capacity_.pages;
  const auto unstarted = std::ranges::count_if(prefilling_, [](const Job* job) { return job->admission.has_value(); });
  return stats_.Snapshot(static_cast<int>(running_.size() - unstarted), static_cast<int>(waiting_.size() + unstarted),
                         usage);
}

void Scheduler::CheckIntegrity(const std::deque<Step>& in_flight) const {
  std::vector<int> steps(capacity_.slots);
  for (const Step& step : in_flight) {
    for (const Entry& entry : step.entries) ++steps[entry.slot];
  }
  if (held_chunks_) {
    for (const Entry& entry : held_chunks_->entries) ++steps[entry.slot];
  }

  std::vector<int> slot_owners(capacity_.slots);
  for (const int slot : free_slots_) {
    ++slot_owners[slot];
    WINNOW_CHECK(owners_[slot] == nullptr && steps[slot] == 0);
  }
  std::vector<const Job*> holders;
  for (const auto& [id, job] : jobs_) {
    WINNOW_CHECK(std::ranges::count(running_, &job) == (job.status == Status::kRunning ? 1 : 0));
    WINNOW_CHECK(std::ranges::count(waiting_, &job) == (job.status == Status::kWaiting ? 1 : 0));
    WINNOW_CHECK(std::ranges::count(prefilling_, &job) ==
                 (job.status == Status::kRunning && job.IsPrefilling() ? 1 : 0));
    if (job.status != Status::kRunning && job.steps_in_flight == 0) {
      WINNOW_CHECK(job.status == Status::kWaiting && job.slot < 0 && job.pages.empty());
      continue;
    }
    WINNOW_CHECK(job.slot >= 0 && owners_[job.slot] == &job && steps[job.slot] == job.steps_in_flight);
    ++slot_owners[job.slot];
    holders.push_back(&job);
  }
  const auto is_one = [](int owners) { return owners == 1; };
  WINNOW_CHECK(std::ranges::all_of(slot_owners, is_one));
  for (const auto* queue : {&waiting_, &running_, &prefilling_})
    WINNOW_CHECK(std::ranges::is_sorted(*queue, {}, &Job::order));
  cache_.CheckIntegrity(holders);
}

}  // namespace winnow
