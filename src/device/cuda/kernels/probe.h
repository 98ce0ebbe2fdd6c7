#pragma once

#include <cstddef>

#include "device/cuda/stream.h"

// Finding out what a GPU can do.
namespace winnow::cuda {

bool HasKernelsForCurrentGpu();
bool HasWarpgroupKernelsForCurrentGpu();

// Reads `bytes`, a multiple of 16, as fast as it can. It may write a word to `sink`.
void LaunchRead(Stream& stream, const std::byte* memory, size_t bytes, std::byte* sink);

}  // namespace winnow::cuda
