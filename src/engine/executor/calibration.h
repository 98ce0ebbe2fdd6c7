#pragma once

#include "engine/executor/ranks.h"

namespace winnow {

// Has each rank that offloads experts time the CPU and its bus, and logs what they found. The devices must be idle.
void CalibrateOffloading(const EngineOptions& options, const Ranks& ranks);

// Of all this host's ranks.
ExpertTraffic ExpertTrafficOf(const Ranks& ranks);

}  // namespace winnow
