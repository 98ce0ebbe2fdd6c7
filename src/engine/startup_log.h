#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "engine/plan/memory_plan.h"
#include "model/loading.h"

// What an engine tells its user while it starts.
namespace winnow {

// The plan's warnings, and what this host is about to load.
void LogPlan(const EngineOptions& options, const MemoryPlan& plan);

// One bar for all of this host's ranks.
std::function<LoadProgress(int rank)> ShowLoading(const EngineOptions& options, const MemoryPlan& plan);

// What the GPUs have left for us. They report only what is free, so what other programs take or give back counts too.
size_t AvailableBytes(std::span<const DeviceSpec* const> hardware, bool with_driver);
// Sets the fall in that figure beside the plan.
void LogUse(const EngineOptions& options, const MemoryPlan& plan, size_t before, size_t after);

}  // namespace winnow
