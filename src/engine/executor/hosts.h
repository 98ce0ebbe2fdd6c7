#pragma once

#include "checkpoint/checkpoint.h"
#include "engine/executor/ranks.h"
#include "engine/options.h"
#include "engine/plan/memory_plan.h"

// How the hosts of options.cluster start together. All of them call each of these, in this order.
namespace winnow {

// Throws Error naming each flag, or whatever else, in which another host differs from host 0.
void CompareHosts(const EngineOptions& options, const Checkpoint& checkpoint, const Ranks& ranks);

// Opens the links to the hosts before and after this one.
void LinkHosts(const EngineOptions& options, Ranks& ranks);

// Host 0 plans for all, by the memory that each reports, and counts their lanes among its own.
MemoryPlan PlanHosts(const EngineOptions& options, const Checkpoint& checkpoint, Ranks& ranks);

// On host 0, it returns once all have called it.
void AwaitHosts(const EngineOptions& options);

}  // namespace winnow
