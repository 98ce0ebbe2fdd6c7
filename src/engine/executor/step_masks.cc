#include "engine/executor/step_masks.h"

#include <algorithm>
#include <exception>

namespace winnow {

Masks CollectMasks(const Step& step, Scheduler& scheduler) {
  const auto start = MaskBuilder::Clock::now();
  Masks masks;
  for (const Entry& entry : step.entries) {
    const auto first_sample = static_cast<int>(masks.index.size());
    masks.index.resize(first_sample + entry.samples, -1);
    Job& job = scheduler.JobIn(entry.slot);
    if (!entry.masked || job.status == Job::Status::kEnded) continue;
    if (entry.IsChain() && !scheduler.verifier().AwaitMasks(job, entry, start)) {
      std::fill(masks.index.begin() + first_sample, masks.index.end(), Masks::kLate);
      continue;
    }
    try {
      job.sequence.AddMasks(entry, first_sample, masks);
    } catch (const std::exception& error) {
      scheduler.Fail(job, error.what());
    }
  }
  return masks;
}

}  // namespace winnow
