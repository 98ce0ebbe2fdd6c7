// Writes weights in their packed layout, from a checkpoint or at random.

#include <algorithm>

#include "base/random.h"
#include "device/cuda/kernels/packed_matrix.h"

namespace winnow::cuda {
namespace {

constexpr int kOctet = 8;  // A lane's run of columns.
constexpr float kFp8Deviation = 128;

template <typename Body>
struct Loop {
  int64_t count;
  Body body;
};

template <typename Body>
__global__ void LoopKernel(const Loop<Body> loop) {
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < loop.count; i += step) loop.body(i);
}

// Other kernels read weights before they wait, so these overlap with nothing.
template <typename Body>
void LaunchLoop(Queue& queue, int64_t count, const Body& body) {
  constexpr int kThreads = 256;
  const auto blocks = static_cast<unsigned>(std::min<int64_t>(CeilDiv<int64_t>(count, kThreads), 1 << 16));
  queue.Fence();
  queue.Launch(LoopKernel<Body>, {blocks, kThreads}, Loop<Body>{count, body});
  queue.Fence();
}

__device__ int PackedRow(int row, Placement placement) {
  if (placement != Placement::kGate && placement != Placement::kUp) return row;
  return row / kOctet * kTileRows + row % kOctet + (placement == Placement::kUp ? kOctet : 0);
}

// Stores code(0) to code(7) at `col` of a packed row.
template <typename Code>
__device__ void StoreOctet(const PackedMatrix& to, int matrix, int row, int col, float scale, Code code) {
  const int64_t unit = to.UnitIndex(matrix, row / kTileRows, col / kUnitCols);
  const int lower = row % kTileRows / kOctet;
  const int half = col % kUnitCols / 32;
  const int lane = row % kOctet * 4 + col % 32 / kOctet;
  auto* pieces = reinterpret_cast<uint4*>(to.codes + unit * UnitBytes(to.format)) + lane;
  if (to.format == WeightFormat::kBf16) {
    const auto word = [&](int i) { return code(i) | code(i + 1) << 16; };
    pieces[(2 * half + lower) * kWarpSize] = {word(0), word(2), word(4), word(6)};
    return;
  }
  const auto word = [&](int i) { return code(i) | code(i + 1) << 8 | code(i + 2) << 16 | code(i + 3) << 24; };
  reinterpret_cast<uint2*>(pieces + half * kWarpSize)[lower] = {word(0), word(4)};
  if (lane == 0 && half == 0) reinterpret_cast<float*>(to.scales + unit)[lower] = scale;
}

struct PackOctet {
  PackedMatrix to;
  int matrix;
  StagedRows from;
  Placement placement;

  __device__ void operator()(int64_t i) const {
    const bool transposed = placement == Placement::kTransposed;
    const int per_row = transposed ? from.cols : from.cols / kOctet;
    const auto row = static_cast<int>(i / per_row * (transposed ? kOctet : 1));
    const auto col = static_cast<int>(i % per_row * (transposed ? 1 : kOctet));
    const auto code = [&](int j) -> uint32_t {
      const int64_t at = int64_t{row} * from.cols + col + j * (transposed ? from.cols : 1);
      return to.format == WeightFormat::kBf16 ? reinterpret_cast<const uint16_t*>(from.codes)[at]
                                              : reinterpret_cast<const uint8_t*>(from.codes)[at];
    };
    const int block = row / kStagedBlock * CeilDiv(from.cols, int{kStagedBlock}) + col / kStagedBlock;
    const float scale = to.format == WeightFormat::kBf16 ? 1 : from.scales[block];
    if (transposed) {
      StoreOctet(to, matrix, col, from.first_row + row, scale, code);
    } else {
      StoreOctet(to, matrix, PackedRow(from.first_row + row, placement), col, scale, code);
    }
  }
};

struct RandomOctet {
  PackedMatrix to;
  bool gated;
  float deviation;
  uint64_t key;

  __device__ void operator()(int64_t i) const {
    const int per_row = to.units * kUnitCols / kOctet;
    const int64_t line = i / per_row;
    int row = static_cast<int>(line % to.rows);
    const int width = to.rows / 2;
    if (gated) row = PackedRow(row % width, row < width ? Placement::kGate : Placement::kUp);
    const auto code = [&](int j) -> uint32_t {
      const float normal = RandomNormal(key, i * kOctet + j);
      return to.format == WeightFormat::kBf16 ? ToBf16(normal * deviation).bits : ToFp8(normal * kFp8Deviation).bits;
    };
    StoreOctet(to, static_cast<int>(line / to.rows), row, static_cast<int>(i % per_row) * kOctet,
               deviation / kFp8Deviation, code);
  }
};

struct RandomValue {
  Bf16* values;
  float deviation;
  uint64_t key;

  __device__ void operator()(int64_t i) const { values[i] = ToBf16(RandomNormal(key, i) * deviation); }
};

struct RandomIndexValue {
  IndexPage* pages;
  uint64_t key;

  __device__ void operator()(int64_t i) const {
    IndexPage& page = pages[i / (kPageTokens * kIndexDim)];
    const int64_t token = i / kIndexDim % kPageTokens;
    page.keys[token][i % kIndexDim] = ToFp8(RandomNormal(key, i) * kFp8Deviation);
    if (i % kIndexDim == 0) page.scales[token] = 1 / kFp8Deviation;
  }
};

}  // namespace

void LaunchPack(Queue& queue, const Matrix& matrix, int index, const StagedRows& source, Placement placement) {
  LaunchLoop(queue, int64_t{source.rows} * source.cols / kOctet, PackOctet{Packed(matrix), index, source, placement});
}

void LaunchRandomize(Queue& queue, const Matrix& matrix, float deviation, uint64_t key) {
  const MatrixShape& shape = matrix.shape;
  LaunchLoop(queue, int64_t{shape.count} * shape.rows * shape.cols / kOctet,
             RandomOctet{Packed(matrix), shape.gated, deviation, key});
}

void LaunchRandomize(Queue& queue, Bf16* values, size_t count, float deviation, uint64_t key) {
  LaunchLoop(queue, static_cast<int64_t>(count), RandomValue{values, deviation, key});
}

void LaunchRandomize(Queue& queue, IndexPage* pages, size_t count, uint64_t key) {
  LaunchLoop(queue, static_cast<int64_t>(count) * kPageTokens * kIndexDim, RandomIndexValue{pages, key});
}

}  // namespace winnow::cuda
