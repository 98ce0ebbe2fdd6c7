#pragma once

#include <vector>

#include "engine/plan/memory_plan.h"
#include "engine/plan/planner.h"

namespace winnow {

// The least change of each kind that makes `setup` fit, whose plan is `failed`. If no one flag is enough, it also tries
// several together. Each remedy has been planned.
std::vector<Remedy> FindRemedies(Planner& planner, Setup setup, const MemoryPlan& failed);

}  // namespace winnow
