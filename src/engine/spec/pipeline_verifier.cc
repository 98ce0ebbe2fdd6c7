// The decoding sequences are spread over as many steps as there are stages. A sequence waits for its tokens to come
// back, unless it has drafts to send as waves. The last stage's side of this is in draft_tracker.h.

#include <algorithm>

#include "engine/executor/graph_sizes.h"
#include "engine/spec/verifier.h"

namespace winnow {
namespace {

class Pipelined final : public Verifier {
 public:
  // More steps than stages would only queue, and be smaller. Waves are few, and must not wait for stale ones.
  bool HasRoom(const StepsInFlight& in_flight, const DraftPlan& draft_plan, const Capacity& capacity) const override {
    return (draft_plan.waves ? in_flight.with_prefill : in_flight.all) < capacity.stages;
  }

  std::optional<DecodeRows> NextRows(Job& job, const DraftPlan& draft_plan, const Capacity& capacity) const override {
    const Sequence& sequence = job.sequence;
    const int rows = sequence.ReadyRows(draft_plan);
    if (rows == 0) return std::nullopt;
    return DecodeRows{&job, rows, std::min(sequence.NextPosition() + rows + capacity.Lookahead(), sequence.limit())};
  }

  void ChooseBatch(std::vector<DecodeRows>& ready, int decoding, const Capacity& capacity) const override {
    std::ranges::stable_sort(ready, {}, [](const DecodeRows& each) { return each.job->last_turn; });
    ready.resize(std::min<size_t>(ready.size(), CeilDiv(decoding, capacity.stages)));
  }

  Entry TakeRows(Job& job, int rows) const override { return job.sequence.SendRows(job.slot, rows); }

  // A row is not ready until its mask is.
  bool AwaitMasks(Job& /*job*/, const Entry& /*entry*/,
                  std::chrono::steady_clock::time_point /*start*/) const override {
    return true;
  }

  bool FillsRowsOnDevice() const override { return false; }
  int PassesInStep(int /*depth*/) const override { return 0; }

  std::vector<StepSize> FullGraphSizes(int rows, const Capacity& capacity) const override {
    std::vector<StepSize> sizes;
    for (const int count : CaptureSizes(rows)) sizes.push_back(StepSize::OfRows(count, capacity.slots));
    return sizes;
  }

  bool SuitsFullGraph(const StepSize& /*size*/, const DraftPlan& /*draft_plan*/,
                      const Capacity& /*capacity*/) const override {
    return true;
  }
};

}  // namespace

const Verifier& PipelineVerifier() {
  static const Pipelined kVerifier;
  return kVerifier;
}

}  // namespace winnow
