#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "engine/capacity.h"
#include "engine/engine.h"
#include "engine/scheduler/chunk_sizer.h"
#include "engine/scheduler/job.h"
#include "engine/scheduler/page_pool.h"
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
// Requests start in the order of their arrival, once there are pages for all their tokens. When decoding needs a page
// and there is none, the youngest sequence is preempted: it keeps its tokens, and is prefilled again later.
//
// With prefix caching, a sequence starts on the longest run of full pages that others have left or still hold. Every
// stage takes steps in order, so a page can be shared as soon as the step that fills it has been planned.
//
// Any number of steps may be in flight, that is planned and not yet finished. They must be finished in order.
//
// Its Verifier says which sequences decode in a step, and with which rows.
//
// A few decode rows never share a step with so much prefill that they could be rounded differently: they go first, as
// a step of their own.
class Scheduler {
 public:
  // With more decode rows, a step of their own would cost too much.
  static constexpr int kExactDecodeRows = 32;

  // For the rest, see DraftPolicy.
  explicit Scheduler(const Capacity& capacity, const SpeculationOptions& speculation = {}, int lanes = 1);

  void Add(RequestId id, Sequence sequence);
  // Does nothing if the request has ended.
  void Cancel(RequestId id);

  // There is no step if there is nothing to do until one is finished, a request is added or a mask is built.
  std::optional<Step> Plan();

  const Verifier& verifier() const { return verifier_; }
  // Of a slot that a step in flight names.
  Job& JobIn(int slot) { return *owners_[slot]; }
  // Ends its request with an error.
  void Fail(Job& job, std::string error);

  // For the oldest step in flight. Finish is the other two, of which Absorb may be repeated as more drafts come.
  void Finish(const Step& step, std::vector<Outcome> outcomes);
  void Absorb(const Step& step, std::vector<Outcome> outcomes);
  void Retire(const Step& step);
  void Observe(const Timing& timing) {
    timing.prefill_position >= 0 ? chunk_sizer_.Observe(timing) : policy_.Observe(timing);
  }
  // Unless it is replaced, it cuts no chunk.
  ChunkSizer& chunk_sizer() { return chunk_sizer_; }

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
  int DecodingCount() const;
  // Gets the job pages for `reach` tokens, if need be from younger ones. Older ones are waiting for `owed` pages, and
  // if this one must wait too, it adds to them.
  bool TryGrow(Job& job, int reach, int& owed, Step& step);
  int PrefillBudget(int decode_rows) const;
  // Adds prefill, of at most `budget` rows.
  void PlanChunks(int budget, bool may_admit, Step& step);
  void PlanChunk(Job& job, int& budget, Step& step);
  bool TryAdmit(Job& job, Step& step);
  std::vector<PagePool::Hit> FindPrefix(const Job& job) const;
  // Offers others the job's pages that are full, or will be after the steps in flight.
  void Publish(Job& job);
  void Grant(Job& job, int pages, Step& step);
  static void Enter(Job& job, Entry entry, int reach, Step& step);

  void Preempt(Job& job);
  void Deliver(Job& job, Update update);
  // Takes the job out of its queue. The reference is void afterwards if the job has ended.
  void Leave(Job& job, Status status);
  void ReleaseIfDrained(Job& job);

  Capacity capacity_;
  const Verifier& verifier_;
  DraftPolicy policy_;
  ChunkSizer chunk_sizer_;
  std::optional<Step> held_chunks_;  // The second half of a split step.
  StepsInFlight in_flight_;          // The two halves count as one.
  uint64_t turns_ = 0;

  PagePool pool_;
  int draining_pages_ = 0;
  std::vector<int> free_slots_;
  std::vector<Job*> owners_;  // [slots]

  std::unordered_map<RequestId, Job> jobs_;
  std::deque<Job*> running_;  // Oldest first, and all older than those waiting.
  std::deque<Job*> waiting_;  // Oldest first.

  std::vector<Delivery> deliveries_;
  StatsCounter stats_;
};

}  // namespace winnow
