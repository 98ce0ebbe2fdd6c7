#pragma once

#include <cstddef>

#include "device/cuda/stream.h"

// Finding out what a GPU can do.
namespace winnow::cuda {

bool HasKernelsForCurrentGpu();
bool HasWarpgroupKernelsForCurrentGpu();

// Reads `bytes`, a multiple of 16, as fast as it can. It may write over the first word.
void LaunchRead(Stream& stream, std::byte* memory, size_t bytes);

}  // namespace winnow::cuda
