// Writes weights in their packed layout, from a checkpoint, from the CPU's panels or at random.

#include <algorithm>

#include "base/random.h"
#include "device/cuda/kernels/quant/convert.cuh"
#include "device/cuda/kernels/quant/pack.h"
#include "device/cuda/matrix_layout.h"
#include "device/dummy.h"

namespace winnow::cuda {
namespace {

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
void LaunchLoop(Stream& stream, int64_t count, const Body& body) {
  constexpr int kThreads = 256;
  const auto blocks = static_cast<unsigned>(std::min<int64_t>(CeilDiv<int64_t>(count, kThreads), 1 << 16));
  stream.Fence();
  stream.Launch(LoopKernel<Body>, {blocks, kThreads}, Loop<Body>{count, body});
  stream.Fence();
}

__device__ int PackedRow(int row, Placement placement) {
  if (placement == Placement::kWhole) return row;
  return row / kOctet * kTileRows + row % kOctet + (placement == Placement::kUp ? kOctet : 0);
}

// What a weight's group gives it.
struct Scaling {
  int group;
  uint32_t scale_bits;
  int zero_point;
  float factor;
};

// The octet at `col` of a packed row.
struct OctetPlace {
  const PackedMatrix& to;
  int matrix;
  int row;
  int col;

  __device__ int Lower() const { return row % kTileRows / kOctet; }
  __device__ int Half() const { return col % kUnitCols / 32; }

  __device__ void StoreCodes(const uint32_t (&codes)[kOctet]) const {
    auto* pieces = reinterpret_cast<uint4*>(to.Codes(matrix, row / kTileRows, col / kUnitCols));
    const int lane = row % kOctet * 4 + col % 32 / kOctet;
    const int words = BitsPerWeight(to.format) / 4;
    const int first = (2 * Half() + Lower()) * words;
    auto* octet = reinterpret_cast<uint32_t*>(pieces + first / 4 * kWarpSize + lane) + first % 4;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      if (word < words) octet[word] = PackWord(to.format, codes, word);
    }
  }

  // The first octet of each group stores its scaling. An octet of FP4 has weights of two groups.
  template <typename ScalingOf>
  __device__ void StoreScaling(ScalingOf scaling_of) const {
    if (to.HasTable()) {
      for (int j = 0; j < kOctet; ++j) StoreInTable(col + j, scaling_of(j));
      return;
    }
    const bool by_halves = to.dequantizer == Dequantizer::kFp4 || to.dequantizer == Dequantizer::kMxfp4 ||
                           to.dequantizer == Dequantizer::kInt4By32;
    const int span = by_halves ? kUnitCols / 2 : kUnitCols << to.record_shift;
    if (to.record_bytes == 0 || col % span != 0) return;
    const Scaling scaling = scaling_of(0);
    std::byte* record = to.Record(matrix, row / kTileRows, col / kUnitCols);
    if (to.dequantizer == Dequantizer::kFp8) {
      if (row % kOctet == 0) reinterpret_cast<Fp8Record*>(record)->scales[Lower()] = Scale(scaling);
    } else if (to.dequantizer == Dequantizer::kFp4) {
      Fp8* scales = reinterpret_cast<Fp4Record*>(record)->scales[row % kOctet][2 * Half() + Lower()];
      for (int i = 0; i < 2; ++i) scales[i] = {static_cast<uint8_t>(scaling_of(i * kOctet / 2).scale_bits)};
      if (StartsAHalf() && col == 0) to.factors[matrix].scales[Lower()] = scaling.factor;
    } else if (to.dequantizer == Dequantizer::kMxfp4) {
      E8m0* scales = reinterpret_cast<Mxfp4Record*>(record)->scales[row % kOctet];
      scales[2 * Half() + Lower()] = {static_cast<uint8_t>(scaling.scale_bits)};
    } else {
      auto& group = *reinterpret_cast<IntegerRecord*>(record + Half() * to.record_bytes / 2);
      group.scales[row % kOctet][Lower()] = scaling.scale_bits;
      if (to.zero_points) group.zero_points[row % kOctet][Lower()] = scaling.zero_point;
    }
  }

  // Every weight of a group writes the same entry.
  __device__ void StoreInTable(int input, const Scaling& scaling) const {
    const ScaleTable& table = to.table;
    const int64_t entry = table.Entry(matrix, scaling.group, to.transposed ? input : row);
    table.scales[entry] = Scale(scaling) / (Encoding{to.format}.DefaultZeroPoint() != 0 ? kIntegerStep : 1);
    if (to.zero_points) table.zero_points[entry] = scaling.zero_point;
    if (to.transposed && input == 0) table.GroupsOf(matrix, false)[row] = scaling.group;
    if (!to.transposed && StartsAHalf()) table.GroupsOf(matrix, Lower())[input] = scaling.group;
  }

  __device__ bool StartsAHalf() const { return row == 0 || row == kOctet; }
  __device__ float Scale(const Scaling& scaling) const {
    return ScaleValue(to.scale_type, scaling.scale_bits) * scaling.factor;
  }
};

struct PackOctet {
  PackedMatrix to;
  int matrix;
  HostMatrix from;
  int first_row;
  Placement placement;

  __device__ void operator()(int64_t i) const {
    const int per_row = to.transposed ? from.cols : from.cols / kOctet;
    const auto row = static_cast<int>(i / per_row * (to.transposed ? kOctet : 1));
    const auto col = static_cast<int>(i % per_row * (to.transposed ? 1 : kOctet));
    const OctetPlace place = {to, matrix, to.transposed ? col : PackedRow(first_row + row, placement),
                              to.transposed ? first_row + row : col};
    const auto row_of = [&](int j) { return to.transposed ? SourceColumn(row + j) : row; };
    const auto col_of = [&](int j) { return to.transposed ? col : SourceColumn(col + j); };
    uint32_t codes[kOctet];
#pragma unroll
    for (int j = 0; j < kOctet; ++j) codes[j] = from.Code(row_of(j), col_of(j));
    place.StoreCodes(codes);
    place.StoreScaling([&](int j) {
      const int group = from.Group(col_of(j));
      return Scaling{group, from.ScaleBits(row_of(j), group), from.ZeroPoint(row_of(j), group), from.factor};
    });
  }
};

// A warp takes 8 outputs by 32 inputs, which lie close together on both sides, and its neighbours the panel's others.
struct RepackOctet {
  PackedMatrix to;
  offload::SlicedMatrix from;

  __device__ void operator()(int64_t i) const {
    constexpr int kStripOctets = cpu::kPanelRows * 32 / kOctet;
    const auto strip = static_cast<unsigned>(i / kStripOctets);
    const unsigned strips = from.first.cols / 32;
    const auto expert = static_cast<int>(strip / strips / from.Panels());
    const auto index = static_cast<int>(strip / strips % from.Panels());
    const cpu::Panel panel = from.PanelOf(expert, index);
    const auto output = static_cast<int>(i % kStripOctets / 4);

    int row = index * cpu::kPanelRows + output;
    const int width = to.rows / 2;
    if (to.gated) row = row < width ? PackedRow(row, Placement::kGate) : PackedRow(row - width, Placement::kUp);
    const OctetPlace place = {to, expert, row, static_cast<int>(strip % strips * 32 + i % 4 * kOctet)};
    const auto col_of = [&](int j) { return SourceColumn(place.col + j); };
    uint32_t codes[kOctet];
#pragma unroll
    for (int j = 0; j < kOctet; ++j) codes[j] = panel.Code(output, col_of(j));
    place.StoreCodes(codes);
    place.StoreScaling([&](int j) {
      const cpu::PanelTable& table = panel.table;
      const int line = table.Line(col_of(j));
      if (panel.block_scaled) return Scaling{line, table.ScaleBits(line), 0, 1};
      const int entry = line * cpu::kPanelRows + output;
      return Scaling{line, table.ScaleBits(entry), panel.ZeroPoint(entry), *table.factor};
    });
  }
};

struct RandomOctet {
  PackedMatrix to;
  DummyWeights dummy;
  uint64_t key;

  __device__ void operator()(int64_t i) const {
    const int per_row = to.units * kUnitCols / kOctet;
    const int64_t line = i / per_row;
    int row = static_cast<int>(line % to.rows);
    const int width = to.rows / 2;
    if (to.gated) row = PackedRow(row % width, row < width ? Placement::kGate : Placement::kUp);
    const OctetPlace place = {to, static_cast<int>(line / to.rows), row, static_cast<int>(i % per_row) * kOctet};
    const auto col_of = [&](int j) { return SourceColumn(place.col + j); };
    uint32_t codes[kOctet];
#pragma unroll
    for (int j = 0; j < kOctet; ++j) codes[j] = dummy.Code(RandomNormal(key, line * per_row * kOctet + col_of(j)));
    place.StoreCodes(codes);
    place.StoreScaling([&](int j) {
      return Scaling{(to.transposed ? row : col_of(j)) / dummy.encoding.group_cols, dummy.ScaleBits(),
                     dummy.encoding.DefaultZeroPoint(), dummy.Factor()};
    });
  }
};

struct RandomKeyValue {
  LatentCache cache;
  uint64_t key;

  __device__ void operator()(int64_t i) const {
    std::byte* to = cache.Key(i / kKeyDim);
    const auto dim = static_cast<int>(i % kKeyDim);
    const float normal = RandomNormal(key, i);
    auto* scaled = reinterpret_cast<Fp8Key*>(to);
    if (cache.format == CacheFormat::kBf16) {
      reinterpret_cast<Bf16*>(to)[dim] = ToBf16(normal);
    } else if (dim < kLatentDim) {
      scaled->latent[dim] = ToFp8(normal * kDummyFp8Deviation);
      if (dim % kKeyScaleDims == 0) scaled->scales[dim / kKeyScaleDims] = 1 / kDummyFp8Deviation;
    } else {
      scaled->rope[dim - kLatentDim] = ToBf16(normal);
    }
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
    page.keys[token][i % kIndexDim] = ToFp8(RandomNormal(key, i) * kDummyFp8Deviation);
    if (i % kIndexDim == 0) page.scales[token] = 1 / kDummyFp8Deviation;
  }
};

}  // namespace

void LaunchPack(Stream& stream, const Matrix& matrix, int index, const HostMatrix& rows, int first_row,
                Placement placement) {
  LaunchLoop(stream, int64_t{rows.rows} * rows.cols / kOctet,
             PackOctet{Packed(matrix), index, rows, first_row, placement});
}

void LaunchRepack(Stream& stream, const Matrix& matrix, const offload::SlicedMatrix& from) {
  const MatrixShape& shape = matrix.shape;
  LaunchLoop(stream, int64_t{shape.count} * shape.rows * shape.cols / kOctet, RepackOctet{Packed(matrix), from});
}

void LaunchRandomize(Stream& stream, const Matrix& matrix, float deviation, uint64_t key) {
  const MatrixShape& shape = matrix.shape;
  LaunchLoop(stream, int64_t{shape.count} * shape.rows * shape.cols / kOctet,
             RandomOctet{Packed(matrix), {shape.encoding, deviation}, key});
}

void LaunchRandomize(Stream& stream, Bf16* values, size_t count, float deviation, uint64_t key) {
  LaunchLoop(stream, static_cast<int64_t>(count), RandomValue{values, deviation, key});
}

void LaunchRandomize(Stream& stream, const LatentCache& cache, size_t pages, uint64_t key) {
  LaunchLoop(stream, static_cast<int64_t>(pages) * kPageTokens * kKeyDim, RandomKeyValue{cache, key});
}

void LaunchRandomize(Stream& stream, IndexPage* pages, size_t count, uint64_t key) {
  LaunchLoop(stream, static_cast<int64_t>(count) * kPageTokens * kIndexDim, RandomIndexValue{pages, key});
}

}  // namespace winnow::cuda
