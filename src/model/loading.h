#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>

#include "checkpoint/checkpoint.h"
#include "device/device.h"

namespace winnow {

// Writes one weight, or one part of it, from the checkpoint, or makes it up.
struct WeightWriter {
  std::optional<Module> source;  // The matrix that `write` is given, if it needs one.
  std::function<void(Device&, const HostMatrix&)> write;
  size_t bytes = 0;  // About how much it writes.
};

using LoadProgress = std::function<void(size_t done, size_t total)>;

// Runs the writers, in any order. Meanwhile other threads bring the next ones' sources into memory, and convert them.
// `progress` may be empty. It is called on this thread at first and after each writer, and may throw to stop the load.
void LoadWeights(const Checkpoint& checkpoint, std::span<const WeightWriter> writers, Device& device,
                 const LoadProgress& progress);

}  // namespace winnow
