#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "engine/capacity.h"
#include "engine/engine.h"
#include "engine/scheduler/chunk_sizer.h"
#include "engine/scheduler/job.h"
#include "engine/scheduler/kv_cache_manager.h"
#include "engine/scheduler/prefill_shares.h"
#include "engine/spec/draft_policy.h"
#include "engine/spec/verifier.h"
#include "engine/stats.h"
#include "engine/step.h"

namespace winnow {

struct Delivery {
  RequestId id;
  Update update;
};

// Decides which rows each step runs, and owns the slots and pages. It never touches a device.
//
// Requests are admitted in order, of priority and then of arrival, once there are pages for all their tokens. When
// decoding needs a page and there is none, the last in that order is preempted: it keeps its tokens, and is prefilled
// again later. SharePrefill says which of the admitted prompts get a step's rows.
//
// Any number of steps may be in flight, that is planned and not yet finished. They must be finished in order.
//
// Its Verifier says which sequences decode in a step, and with which rows.
//
// A few decode rows never share a step with so much prefill that they could be rounded differently: they go first, as
// a step of their own. So do short prompts, if nothing decodes.
class Scheduler {
 public:
  // With more decode rows, a step of their own would cost too much.
  static constexpr int kExactDecodeRows = 32;

  // For the rest, see DraftPolicy.
  explicit Scheduler(const Capacity& capacity, const SpeculationOptions& speculation = {}, int lanes = 1,
                     const SchedulingOptions& scheduling = {});

  void Add(RequestId id, Sequence sequence);
  // Does nothing if the request has ended.
  void Cancel(RequestId id);

  // There is no step if there is nothing to do until one is finished, a request is added or a mask is built.
  std::optional<Step> Plan();

  const Verifier& verifier() const { return verifier_; }
  // Each slot that a step in flight names has one.
  bool HasJobIn(int slot) const { return owners_[slot] != nullptr; }
  Job& JobIn(int slot) { return *owners_[slot]; }
  // Ends its request with an error.
  void Fail(Job& job, std::string error);

  // For the oldest step in flight. Finish is the other two, of which Absorb may be repeated as more drafts come.
  void Finish(const Step& step, std::vector<Outcome> outcomes);
  void Absorb(const Step& step, std::vector<Outcome> outcomes);
  void Retire(const Step& step);
  void Observe(const Timing& timing) {
    stats_.OnTiming(timing);
    if (!timing.is_typical) return;
    chunk_sizer_.Observe(timing);
    if (timing.prefill_position < 0) policy_.Observe(timing);
  }
  // Unless it is replaced, it cuts no chunk.
  ChunkSizer& chunk_sizer() { return chunk_sizer_; }

  PagePool& pool() { return cache_.pool(); }

  // The updates since the last call, in order.
  std::vector<Delivery> TakeDeliveries();

  bool IsIdle() const { return jobs_.empty(); }
  // Whether it is in order for there to be no step, planned or in flight.
  bool MayRest() const;
  EngineStats Stats() const;
  // Checks that each slot has one owner, that only published pages have more, and that the counts agree with the steps
  // in flight.
  void CheckIntegrity(const std::deque<Step>& in_flight) const;

 private:
  using Status = Job::Status;

  // Adds the decoding sequences. Returns whether one is left waiting for pages.
  bool PlanDecode(Step& step);
  int DecodingCount() const { return static_cast<int>(running_.size() - prefilling_.size()); }
  // Gets the job pages for `reach` tokens, if need be from later ones. Earlier ones are waiting for `owed` pages, and
  // if this one must wait too, it adds to them.
  bool TryGrow(Job& job, int reach, int& owed);

  // `starved` means that decoding is waiting for pages.
  void Admit(bool starved);
  bool TryAdmit(Job& job, bool starved);
  // Preempts jobs of a lower priority until those that drain will leave it a slot and so many pages, if they can.
  void MakeRoom(const Job& job, int pages);

  // Adds chunks to `step`, which has the decode rows, and returns those that may have to be a step of their own.
  Step PlanPrefill(Step& step);
  // The running jobs that can have a chunk.
  std::vector<Job*> ReadyPrompts(bool others_run);
  std::vector<PendingPrefill> Describe(std::span<Job* const> jobs, int decode_rows) const;
  void PlanChunk(Job& job, int rows, Step& step);
  void Start(Job& job, Step& step);
  bool Splits(const Step& first, int decode_rows, int other_rows) const;
  void PlanBackgroundSwaps(Step& step);
  void Enter(Job& job, Entry entry, int reach, Step& step);

  void Preempt(Job& job);
  void Deliver(Job& job, Update update);
  // Takes the job out of its queue. The reference is void afterwards if the job has ended.
  void Leave(Job& job, Status status);
  void ReleaseIfDrained(Job& job);

  Capacity capacity_;
  SchedulingOptions scheduling_;
  const Verifier& verifier_;
  DraftPolicy policy_;
  ChunkSizer chunk_sizer_;
  std::optional<Step> held_chunks_;  // The second half of a split step.
  StepsInFlight in_flight_;          // The two halves count as one.
  uint64_t turns_ = 0;

  KvCacheManager cache_;
  std::vector<int> free_slots_;
  std::vector<Job*> owners_;  // [slots]

  std::unordered_map<RequestId, Job> jobs_;
  uint64_t arrivals_ = 0;
  // These are by Job::order.
  std::deque<Job*> waiting_;
  std::deque<Job*> running_;
  std::deque<Job*> prefilling_;  // Those of the running jobs that do not decode yet.

  std::vector<Delivery> deliveries_;
  StatsCounter stats_;
};

}  // namespace winnow
