#include "engine/scheduler/scheduler.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "engine/executor/step_tables.h"

namespace winnow {
namespace {

void Merge(Step& step, Step later) {
  std::ranges::move(later.changes.admissions, std::back_inserter(step.changes.admissions));
  std::ranges::move(later.changes.grants, std::back_inserter(step.changes.grants));
  std::ranges::move(later.entries, std::back_inserter(step.entries));
  step.position_bound = std::max(step.position_bound, later.position_bound);
}

}  // namespace

Scheduler::Scheduler(const Capacity& capacity, const SpeculationOptions& speculation, int lanes)
    : capacity_(capacity),
      verifier_(VerifierFor(capacity)),
      policy_(speculation, capacity.drafts, capacity.stages, lanes, capacity.offloads),
      chunk_sizer_(capacity.stages, capacity.rows, capacity.rows, std::chrono::duration<double>::max()),
      pool_(capacity.pages),
      free_slots_(capacity.slots),
      owners_(capacity.slots),
      stats_(capacity.drafts) {
  WINNOW_CHECK(capacity.rows >= capacity.Samples() && capacity.pages >= capacity.ContextPages());
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

void Scheduler::Add(RequestId id, Sequence sequence) {
  Job& job = jobs_.emplace(id, Job{.id = id, .sequence = std::move(sequence)}).first->second;
  waiting_.push_back(&job);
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
  const bool starved = PlanDecode(step);
  const int decode_rows = StepSize::Of(step).rows;
  Step chunks{.draft_plan = step.draft_plan};
  PlanChunks(PrefillBudget(decode_rows), /*may_admit=*/!starved, chunks);
  const int prefill_rows = StepSize::Of(chunks).rows;
  if (decode_rows + prefill_rows == 0) return std::nullopt;
  ++in_flight_.all;
  in_flight_.with_prefill += prefill_rows > 0 ? 1 : 0;

  step.split_off = decode_rows > 0 && decode_rows <= std::min(kExactDecodeRows, capacity_.exact_rows) &&
                   decode_rows + prefill_rows > capacity_.exact_rows;
  if (step.split_off) {
    held_chunks_ = std::move(chunks);
  } else {
    Merge(step, std::move(chunks));
  }
  return step;
}

bool Scheduler::PlanDecode(Step& step) {
  std::vector<DecodeRows> ready;
  ready.reserve(running_.size());
  int owed = 0;  // Pages that older sequences are waiting for.
  // NOLINTNEXTLINE(modernize-loop-convert): preemption shortens the queue.
  for (size_t i = 0; i < running_.size(); ++i) {
    const std::optional<DecodeRows> next = verifier_.NextRows(*running_[i], step.draft_plan, capacity_);
    if (next && TryGrow(*next->job, next->reach, owed, step)) ready.push_back(*next);
  }

  verifier_.ChooseBatch(ready, DecodingCount(), capacity_);
  for (const auto& [job, rows, reach] : ready) {
    job->last_turn = ++turns_;
    Enter(*job, verifier_.TakeRows(*job, rows), reach, step);
  }
  return owed > 0;
}

int Scheduler::DecodingCount() const {
  const bool prefilling = !running_.empty() && running_.back()->prefilled < running_.back()->prefill_end;
  return static_cast<int>(running_.size()) - (prefilling ? 1 : 0);
}

bool Scheduler::TryGrow(Job& job, int reach, int& owed, Step& step) {
  const int missing = capacity_.PagesFor(reach) - job.PageCount();
  if (missing <= 0) return true;
  while (pool_.FreeCount() + draining_pages_ < owed + missing && running_.back() != &job) Preempt(*running_.back());
  if (pool_.FreeCount() < owed + missing) {
    owed += missing;
    return false;
  }
  Grant(job, missing, step);
  return true;
}

// A large step streams every offloaded expert, which takes about as long as two small ones even on a slow CPU. The
// limit is a constant, since the two round differently.
int Scheduler::PrefillBudget(int decode_rows) const {
  const int budget = capacity_.rows - decode_rows;
  if (!capacity_.offloads) return budget;
  const int small = kMaxExactRows - decode_rows;
  int pending = running_.empty() ? 0 : running_.back()->prefill_end - running_.back()->prefilled;
  for (auto job = waiting_.begin(); job != waiting_.end() && pending <= 2 * small; ++job) {
    if (free_slots_.empty() || (*job)->refused_at == pool_.FreeCount()) break;
    pending += (*job)->sequence.Length() - static_cast<int>(FindPrefix(**job).size()) * capacity_.PageTokens();
  }
  return small > 0 && pending <= 2 * small ? std::min(budget, small) : budget;
}

// Chunks are handed out in order of age, so only the youngest sequence can be part of the way through its prefill.
void Scheduler::PlanChunks(int budget, bool may_admit, Step& step) {
  if (!running_.empty()) PlanChunk(*running_.back(), budget, step);
  while (may_admit && budget > 0 && !waiting_.empty() && TryAdmit(*waiting_.front(), step)) {
    PlanChunk(*running_.back(), budget, step);
  }
  for (const Entry& entry : step.entries) Publish(*owners_[entry.slot]);
}

void Scheduler::PlanChunk(Job& job, int& budget, Step& step) {
  if (job.prefilled == job.prefill_end || budget == 0) return;
  budget = std::min(budget, chunk_sizer_.Rows(job.prefilled));
  const int rows = std::min(job.prefill_end - job.prefilled, budget);
  const int end = job.prefilled + rows;
  Entry entry = job.sequence.Chunk(job.slot, job.prefilled, end, job.scored_until);
  const int reach = entry.samples > 0 ? job.Reach(entry.samples + capacity_.Lookahead()) : end;
  Enter(job, std::move(entry), reach, step);
  job.prefilled = end;
  job.scored_until = std::max(job.scored_until, end);
  budget -= rows;
}

bool Scheduler::TryAdmit(Job& job, Step& step) {
  // A long prompt takes a while to look up, so that is not repeated while nothing changes.
  if (job.steps_in_flight > 0 || free_slots_.empty() || job.refused_at == pool_.FreeCount()) return false;
  if (job.sequence.IsMasked() && job.sequence.masks().Await().rows == 0) return false;
  const std::vector<PagePool::Hit> hits = FindPrefix(job);
  const int missing = capacity_.PagesFor(job.Reach(1 + capacity_.Lookahead())) - static_cast<int>(hits.size());
  const auto kept = std::ranges::count_if(hits, [this](const PagePool::Hit& hit) { return pool_.IsFree(hit.page); });
  job.refused_at = missing + kept > pool_.FreeCount() ? pool_.FreeCount() : -1;
  if (job.refused_at >= 0) return false;

  waiting_.pop_front();
  running_.push_back(&job);
  job.status = Status::kRunning;
  job.slot = free_slots_.back();
  free_slots_.pop_back();
  owners_[job.slot] = &job;
  for (const PagePool::Hit& hit : hits) {
    pool_.Share(hit.page);
    job.pages.push_back(hit.page);
  }
  job.published = job.PageCount();
  job.prefix = hits.empty() ? PagePool::kStart : hits.back().prefix;
  job.prefilled = job.published * capacity_.PageTokens();
  job.prefill_end = std::min(job.sequence.Length(), job.sequence.limit());
  if (!job.first_scheduled) {
    job.first_scheduled = std::chrono::steady_clock::now();
    job.cached_tokens = job.prefilled;
    if (capacity_.prefix_caching) stats_.OnPrefixLookup(job.sequence.prompt_length(), job.cached_tokens);
  }
  step.changes.admissions.push_back(job.sequence.Admit(job.slot, capacity_.LooksUpDrafts()));
  if (!hits.empty()) step.changes.grants.push_back({.slot = job.slot, .pages = job.pages});
  Grant(job, missing, step);
  return true;
}

// One row at least must run, and so must all that are still to give prompt logprobs.
std::vector<PagePool::Hit> Scheduler::FindPrefix(const Job& job) const {
  const Sequence& sequence = job.sequence;
  int usable = capacity_.prefix_caching ? std::min(sequence.Length(), sequence.limit()) - 1 : 0;
  if (job.scored_until < sequence.ScoredRows()) usable = std::min(usable, job.scored_until);
  std::vector<PagePool::Hit> hits;
  for (int page = 0; page < usable / capacity_.PageTokens(); ++page) {
    const PagePool::Prefix before = page == 0 ? PagePool::kStart : hits.back().prefix;
    const auto hit = pool_.Find(
        before,
        sequence.PageText(page, capacity_.PageTokens(), capacity_.Drafting().cache_depends_on_next_token).value());
    if (!hit) break;
    hits.push_back(*hit);
  }
  return hits;
}

// Dead rows and drafts lie at or past the newest token, which has no row yet.
void Scheduler::Publish(Job& job) {
  const bool decodes = job.prefilled == job.prefill_end;
  const int rows = std::max(job.prefilled, decodes ? job.sequence.Length() - 1 : 0);
  for (; capacity_.prefix_caching && job.published < rows / capacity_.PageTokens(); ++job.published) {
    const std::optional<std::string> text =
        job.sequence.PageText(job.published, capacity_.PageTokens(), capacity_.Drafting().cache_depends_on_next_token);
    if (!text) break;
    job.prefix = pool_.Publish(job.pages[job.published], job.prefix, *text);
  }
}

void Scheduler::Grant(Job& job, int pages, Step& step) {
  PageGrant grant{.slot = job.slot, .first = job.PageCount(), .pages = pool_.Take(pages)};
  job.pages.insert(job.pages.end(), grant.pages.begin(), grant.pages.end());
  step.changes.grants.push_back(std::move(grant));
}

void Scheduler::Enter(Job& job, Entry entry, int reach, Step& step) {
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
    failed ? pool_.Withdraw(job.pages) : Publish(job);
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
  stats_.OnPreemption();
  Leave(job, Status::kWaiting);
  waiting_.push_front(&job);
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
  if (job.status == Status::kRunning) draining_pages_ += job.PageCount();
  std::deque<Job*>& queue = job.status == Status::kRunning ? running_ : waiting_;
  queue.erase(std::ranges::find(queue, &job));
  job.status = status;
  ReleaseIfDrained(job);
}

void Scheduler::ReleaseIfDrained(Job& job) {
  if (job.status == Status::kRunning || job.steps_in_flight > 0) return;
  if (job.slot >= 0) {
    draining_pages_ -= job.PageCount();
    pool_.Return(std::exchange(job.pages, {}));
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
  const double usage = 1 - static_cast<double>(pool_.FreeCount()) / capacity_.pages;
  return stats_.Snapshot(static_cast<int>(running_.size()), static_cast<int>(waiting_.size()), usage);
}

void Scheduler::CheckIntegrity(const std::deque<Step>& in_flight) const {
  std::vector<int> steps(capacity_.slots);
  for (const Step& step : in_flight) {
    for (const Entry& entry : step.entries) ++steps[entry.slot];
  }
  if (held_chunks_) {
    for (const Entry& entry : held_chunks_->entries) ++steps[entry.slot];
  }

  std::vector<int> page_owners(capacity_.pages);
  std::vector<int> slot_owners(capacity_.slots);
  for (const int slot : free_slots_) {
    ++slot_owners[slot];
    WINNOW_CHECK(owners_[slot] == nullptr && steps[slot] == 0);
  }
  int draining_pages = 0;
  for (const auto& [id, job] : jobs_) {
    WINNOW_CHECK(std::ranges::count(running_, &job) == (job.status == Status::kRunning ? 1 : 0));
    WINNOW_CHECK(std::ranges::count(waiting_, &job) == (job.status == Status::kWaiting ? 1 : 0));
    if (job.status != Status::kRunning && job.steps_in_flight == 0) {
      WINNOW_CHECK(job.status == Status::kWaiting && job.slot < 0 && job.pages.empty());
      continue;
    }
    WINNOW_CHECK(job.slot >= 0 && owners_[job.slot] == &job && steps[job.slot] == job.steps_in_flight);
    ++slot_owners[job.slot];
    for (const int32_t page : job.pages) ++page_owners[page];
    if (job.status != Status::kRunning) draining_pages += job.PageCount();
  }
  const auto is_one = [](int owners) { return owners == 1; };
  WINNOW_CHECK(std::ranges::all_of(slot_owners, is_one));
  pool_.CheckIntegrity(page_owners);
  WINNOW_CHECK(draining_pages == draining_pages_);
}

}  // namespace winnow
