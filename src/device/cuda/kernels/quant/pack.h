#pragma once

#include <cstddef>
#include <cstdint>

#include "device/cuda/stream.h"
#include "device/device.h"

namespace winnow::cuda {

// `rows` is a copy in GPU memory of a source's rows from `first_row` on, which is a multiple of kUnitCols.
void LaunchPack(Queue& queue, const Matrix& matrix, int index, const HostMatrix& rows, int first_row,
                Placement placement);

void LaunchRandomize(Queue& queue, const Matrix& matrix, float deviation, uint64_t key);
void LaunchRandomize(Queue& queue, Bf16* values, size_t count, float deviation, uint64_t key);
void LaunchRandomize(Queue& queue, const LatentCache& cache, size_t pages, uint64_t key);
void LaunchRandomize(Queue& queue, IndexPage* pages, size_t count, uint64_t key);

}  // namespace winnow::cuda
