#pragma once

#include <functional>

#include "engine/executor/executor.h"

namespace winnow {

// Serves made-up requests, with ever larger steps up to the largest that `sizer` comes to allow. So whatever a library
// does at its first use is done, and a set-up that cannot run fails now. `await` waits until the executor has asked for
// Advance. Returns what the sizer has learnt, which is all that remains.
ChunkSizer WarmUp(Executor& executor, Capacity capacity, const EngineInfo& info, ChunkSizer sizer,
                  const std::function<void()>& await);

}  // namespace winnow
