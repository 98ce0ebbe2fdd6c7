// Every decoding sequence is in every step, with its newest token and all its drafts.

#include "engine/executor/graph_sizes.h"
#include "engine/spec/verifier.h"

namespace winnow {
namespace {

// A step waits so long for masks, which is about what its forward pass hides. A sequence that misses that deadline, or
// takes half of it to build its own, no longer keeps steps waiting: it joins those for which its masks are there.
constexpr auto kMaskPatience = std::chrono::milliseconds(5);

class Async final : public Verifier {
 public:
  bool HasRoom(const StepsInFlight& /*in_flight*/, const DraftPlan& /*draft_plan*/,
               const Capacity& /*capacity*/) const override {
    return true;
  }

  std::optional<DecodeRows> NextRows(Job& job, const DraftPlan& /*draft_plan*/,
                                     const Capacity& capacity) const override {
    const bool will_have_ended = job.sequence.Length() + job.least_unseen > job.sequence.limit();
    if (job.IsPrefilling() || will_have_ended) return std::nullopt;
    if (job.slow_masks && (job.steps_in_flight > 0 || !job.sequence.masks().Await().complete)) return std::nullopt;
    const int rows = 1 + job.drafts;
    return DecodeRows{&job, rows, job.Reach(rows + capacity.Lookahead())};
  }

  void ChooseBatch(std::vector<DecodeRows>& /*ready*/, int /*decoding*/, const Capacity& /*capacity*/) const override {}

  Entry TakeRows(Job& job, int rows) const override { return job.sequence.Chain(job.slot, rows); }

  bool AwaitMasks(Job& job, const Entry& entry, std::chrono::steady_clock::time_point start) const override {
    const MaskBuilder::Status status = job.sequence.masks().Await(start + kMaskPatience);
    job.slow_masks = !status.complete || status.cost > kMaskPatience / 2;
    if (!status.complete) job.drafts = entry.rows - 1;  // It is withdrawn, and keeps the drafts that it had.
    return status.complete;
  }

  bool FillsRowsOnDevice() const override { return true; }
  int PassesInStep(int depth) const override { return depth; }

  std::vector<StepSize> FullGraphSizes(int rows, const Capacity& capacity) const override {
    std::vector<StepSize> sizes;
    for (const int count : CaptureSizes(rows / capacity.chain, kMaxExactRows / capacity.chain)) {
      sizes.push_back(StepSize::OfChains(count, capacity.chain));
    }
    return sizes;
  }

  bool SuitsFullGraph(const StepSize& size, const DraftPlan& draft_plan, const Capacity& capacity) const override {
    return size.rows == size.runs * capacity.chain && draft_plan.depth == capacity.drafts;
  }
};

}  // namespace

const Verifier& AsyncVerifier() {
  static const Async kVerifier;
  return kVerifier;
}

}  // namespace winnow
