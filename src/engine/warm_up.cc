#include "engine/warm_up.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/random.h"

namespace winnow {
namespace {

// Adds prompts of `rows` tokens in all, as far as they can run at once. Returns how many tokens they have.
int AddPrompts(Scheduler& scheduler, const Capacity& capacity, const EngineInfo& info, int rows) {
  // Then the first one decodes. A stage reports a step's time with the second step after it.
  int answer = std::min(capacity.stages > 1 ? 2 * capacity.chain + 1 : 2, capacity.context / 2);
  int added = 0;
  for (int id = 1; id <= capacity.slots && added < rows; ++id, answer = std::min(answer, 1)) {
    Request request{.max_tokens = answer, .ignore_eos = true};
    request.prompt.resize(std::min(rows - added, capacity.context - answer));
    for (int32_t& token : request.prompt) token = static_cast<int32_t>(RandomBits(0, added++) % info.vocabulary);
    if (answer > 0) scheduler.Add(id, Sequence(std::move(request), info, /*fresh_seed=*/0));
  }
  return added;
}

}  // namespace

ChunkSizer WarmUp(Executor& executor, Capacity capacity, const EngineInfo& info, ChunkSizer sizer,
                  const std::function<void()>& await) {
  capacity.prefix_caching = false;
  capacity.host_pages = capacity.snapshots = capacity.host_snapshots = 0;
  Scheduler scheduler(capacity, {.adaptive = false, .waves = false, .warns = false});
  scheduler.chunk_sizer() = std::move(sizer);
  int rows = 0;
  bool filled = true;
  while (filled && rows < scheduler.chunk_sizer().Rows(0)) {
    rows = scheduler.chunk_sizer().Rows(0);
    filled = AddPrompts(scheduler, capacity, info, rows) == rows;
    while (!scheduler.IsIdle()) {
      if (!executor.Advance(scheduler) && !scheduler.IsIdle()) await();
    }
  }
  if (filled && rows < capacity.rows) {
    LogWarning("Steps are slow on this machine. To stay within --stall-timeout, prefill chunks have {} rows, not {}",
               rows, capacity.rows);
  }
  return scheduler.chunk_sizer();
}

}  // namespace winnow
