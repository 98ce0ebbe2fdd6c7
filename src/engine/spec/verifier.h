#pragma once

#include <chrono>
#include <optional>
#include <vector>

#include "engine/capacity.h"
#include "engine/executor/step_tables.h"
#include "engine/scheduler/job.h"
#include "engine/step.h"

namespace winnow {

struct StepsInFlight {
  int all = 0;
  int with_prefill = 0;
};

// The rows that a decoding sequence could have in the next step.
struct DecodeRows {
  Job* job;
  int rows;
  int reach;  // It needs pages for so many tokens.
};

// How drafts reach the target model to be verified. There are two ways, which give the same tokens:
//
// - AsyncVerifier, for one stage. The device keeps each sequence's position and drafts, and a step ends by making the
//   next drafts. So the host can launch a step before it has seen the tokens of the last.
// - PipelineVerifier, for several. Only the last stage learns the tokens, so they return to the host, which names every
//   row. Drafts are made after a step, and may follow their token through idle stages as waves. Lookup drafts need the
//   tokens on the host too, so with them even a single stage runs as a pipeline.
//
// It has no state of its own, so the scheduler and the workers of every host can each ask it.
class Verifier {
 public:
  virtual ~Verifier() = default;

  // For the scheduler.

  // Whether another step may be planned.
  virtual bool HasRoom(const StepsInFlight& in_flight, const DraftPlan& draft_plan, const Capacity& capacity) const = 0;
  // Nothing if this running job cannot decode now.
  virtual std::optional<DecodeRows> NextRows(Job& job, const DraftPlan& draft_plan, const Capacity& capacity) const = 0;
  // Leaves those of `ready` that go in this step. `decoding` counts the jobs that decode, ready or not.
  virtual void ChooseBatch(std::vector<DecodeRows>& ready, int decoding, const Capacity& capacity) const = 0;
  virtual Entry TakeRows(Job& job, int rows) const = 0;
  // Whether the token masks of those rows are there in time. The step has waited for masks since `start`.
  virtual bool AwaitMasks(Job& job, const Entry& entry, std::chrono::steady_clock::time_point start) const = 0;

  // For the workers.

  // Whether the device fills in the positions and tokens of decode rows.
  virtual bool FillsRowsOnDevice() const = 0;
  // How many of the draft passes for that depth are a part of the step.
  virtual int PassesInStep(int depth) const = 0;
  // The decode steps of up to `rows` rows that are recorded as one graph, and whether such a graph can run this one.
  virtual std::vector<StepSize> FullGraphSizes(int rows, const Capacity& capacity) const = 0;
  virtual bool SuitsFullGraph(const StepSize& size, const DraftPlan& draft_plan, const Capacity& capacity) const = 0;
};

const Verifier& AsyncVerifier();
const Verifier& PipelineVerifier();

inline const Verifier& VerifierFor(const Capacity& capacity) {
  return capacity.stages > 1 || capacity.LooksUpDrafts() ? PipelineVerifier() : AsyncVerifier();
}

}  // namespace winnow
