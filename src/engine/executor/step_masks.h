#pragma once

#include "engine/scheduler/scheduler.h"
#include "engine/step.h"

namespace winnow {

// The token masks of the scheduler's newest step. It may wait a few milliseconds for them, and fails a request whose
// mask could not be built. With one stage, the steps before it must have been absorbed.
Masks CollectMasks(const Step& step, Scheduler& scheduler);

}  // namespace winnow
