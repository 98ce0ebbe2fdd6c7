#pragma once

#include <cstddef>
#include <cstdint>

#include "device/cuda/stream.h"
#include "device/device.h"

namespace winnow::cuda {

// `rows` is a copy in GPU memory of a source's rows from `first_row` on, which is a multiple of kUnitCols.
void LaunchPack(Stream& stream, const Matrix& matrix, int index, const HostMatrix& rows, int first_row,
                Placement placement);

void LaunchRandomize(Stream& stream, const Matrix& matrix, float deviation, uint64_t key);
void LaunchRandomize(Stream& stream, Bf16* values, size_t count, float deviation, uint64_t key);
void LaunchRandomize(Stream& stream, const LatentCache& cache, size_t pages, uint64_t key);
void LaunchRandomize(Stream& stream, IndexPage* pages, size_t count, uint64_t key);

}  // namespace winnow::cuda
