#pragma once

#include <cstddef>
#include <cstdint>

#include "device/cuda/stream.h"
#include "device/device.h"
#include "device/offload/sliced_matrix.h"

namespace winnow::cuda {

// `rows` is a copy in GPU memory of a source's rows from `first_row` on, which is a multiple of kUnitCols.
void LaunchPack(Stream& stream, const Matrix& matrix, int index, const HostMatrix& rows, int first_row,
                Placement placement);

// From the CPU's panels, in GPU memory. See offload::Repacked.
void LaunchRepack(Stream& stream, const Matrix& matrix, const offload::SlicedMatrix& from);

void LaunchRandomize(Stream& stream, const Matrix& matrix, float deviation, uint64_t key);
void LaunchRandomize(Stream& stream, Bf16* values, size_t count, float deviation, uint64_t key);
void LaunchRandomize(Stream& stream, const LatentCache& cache, size_t pages, uint64_t key);
void LaunchRandomize(Stream& stream, IndexPage* pages, size_t count, uint64_t key);

}  // namespace winnow::cuda
