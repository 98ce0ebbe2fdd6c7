#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <optional>
#include <unordered_map>
#include <vector>

#include "engine/capacity.h"
#include "engine/engine.h"
#include "engine/scheduler/page_pool.h"
#include "engine/scheduler/sequence.h"
#include "engine/spec/draft_policy.h"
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
// On one rank, every decoding sequence is in every step. In a pipeline they are spread over as many steps as there are
// stages, and a sequence waits for its tokens to come back, unless it has drafts to send as waves.
//
// A few decode rows never share a step with so much prefill that they could be rounded differently: they go first, as
// a step of their own.
//
// A masked sequence's rows are planned once their masks are there. Only on one rank do they go ahead of them, for as
// long as those come in time.
class Scheduler {
 public:
  // With more decode rows, a step of their own would cost too much.
  static constexpr int kExactDecodeRows = 32;

  // For the rest, see SpeculationPolicy.
  explicit Scheduler(const Capacity& capacity, const SpeculationOptions& speculation = {}, int lanes = 1);

  void Add(RequestId id, Sequence sequence);
  // Does nothing if the request has ended.
  void Cancel(RequestId id);

  // There is no step if there is nothing to do until one is finished, a request is added or a mask is built.
  std::optional<Step> Plan();
  // For the newest step. On one rank, those before it must have been absorbed.
  Masks BuildMasks(const Step& step);

  // For the oldest step in flight. Finish is the other two, of which Absorb may be repeated as more drafts come.
  void Finish(const Step& step, std::vector<Outcome> outcomes);
  void Absorb(const Step& step, std::vector<Outcome> outcomes);
  void Retire(const Step& step);
  void Observe(const Timing& timing) { policy_.Observe(timing); }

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
  enum class Status : uint8_t { kWaiting, kRunning, kEnded };

  // A sequence and what it holds. One that stops running drains: it keeps its slot and pages while a step names them.
  struct Job {
    RequestId id;
    Sequence sequence;
    Status status = Status::kWaiting;
    int slot = -1;
    std::vector<int32_t> pages;

    int published = 0;                           // The pages before this one are, or have twins that are...
    PagePool::Prefix prefix = PagePool::kStart;  // ...and this stands for their text.
    int refused_at = -1;                         // The free pages with which it last could not start.

    int prefilled = 0;     // The positions before this one are in some chunk since the last admission...
    int prefill_end = 0;   // ...and this is where the chunks will end.
    int scored_until = 0;  // The furthest that any chunk has ever reached.

    int steps_in_flight = 0;
    int least_unseen = 0;  // Bounds on how many tokens those steps will bring.
    int most_unseen = 0;
    uint64_t last_turn = 0;  // Orders the jobs by when a pipeline last took their links.
    int drafts = 0;          // On one rank, those that the device's chain has after the steps in flight.
    bool slow_masks = false;

    int cached_tokens = 0;
    bool prompt_counted = false;
    std::optional<std::chrono::steady_clock::time_point> first_scheduled;

    int PageCount() const { return static_cast<int>(pages.size()); }
  };

  // These add the decoding sequences, for one rank and for a pipeline. They return whether one is left waiting for
  // pages.
  bool PlanChains(Step& step);
  bool PlanLinks(Step& step);
  int DecodingCount() const;
  // Gets the job pages for `reach` tokens, if need be from younger ones. Older ones are waiting for `owed` pages, and
  // if this one must wait too, it adds to them.
  bool TryGrow(Job& job, int reach, int& owed, Step& step);
  // Adds prefill, of at most `budget` rows.
  void PlanChunks(int budget, bool may_admit, Step& step);
  void PlanChunk(Job& job, int& budget, Step& step);
  bool TryAdmit(Job& job, Step& step);
  std::vector<PagePool::Hit> FindPrefix(const Job& job) const;
  // Offers others the job's pages that are full, or will be after the steps in flight.
  void Publish(Job& job);
  // How many tokens' cache rows the job may have written, at most, after one more step that makes `samples` samples.
  int Reach(const Job& job, int samples) const;
  void Grant(Job& job, int pages, Step& step);
  static void Enter(Job& job, Entry entry, int reach, Step& step);

  void Preempt(Job& job);
  void Deliver(Job& job, Update update);
  void Count(Job& job, const Update& update);
  // Takes the job out of its queue. The reference is void afterwards if the job has ended.
  void Leave(Job& job, Status status);
  void ReleaseIfDrained(Job& job);

  Capacity capacity_;
  SpeculationPolicy policy_;
  std::optional<Step> held_chunks_;  // The second half of a split step.
  int steps_in_flight_ = 0;          // The two halves count as one.
  int prefills_in_flight_ = 0;       // Those of them that have a chunk.
  uint64_t turns_ = 0;

  PagePool pool_;
  int draining_pages_ = 0;
  std::vector<int> free_slots_;
  std::vector<Job*> owners_;  // [slots]

  std::unordered_map<RequestId, Job> jobs_;
  std::deque<Job*> running_;  // Oldest first, and all older than those waiting.
  std::deque<Job*> waiting_;  // Oldest first.

  std::vector<Delivery> deliveries_;
  EngineStats counts_;
};

}  // namespace winnow
