// The kernels around a library's GEMM. They put its two sides into the library's layout, and give its results their
// epilogue. Groups of rows are taken a few at a time, so the host need not know how the rows were routed.

#include <algorithm>

#include "device/cuda/kernels/gemm/common.cuh"
#include "device/cuda/kernels/quant/rounded_weights.cuh"

namespace winnow::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr float kFp4Max = 6;

// As many groups as there is room for.
struct Pass {
  Gemm gemm;
  LibraryGemm staged;
  EpilogueRow* epilogue_rows;  // [groups, rows of a group]
  int first_group;

  __device__ GemmBlock Group(int index) const { return {gemm, 0, 0, first_group + index}; }
  __device__ int OutputRow(int group, int i) const { return Group(group).OutputRow(staged.inputs.rows, i); }

  // An expert's groups are neighbours, and share the first one's copy of its weights.
  __device__ int CopyOf(int group) const {
    while (group > 0 && Group(group - 1).MatrixIndex() == Group(group).MatrixIndex()) --group;
    return group;
  }
};

// A lane's codes of a unit, as pairs of neighbouring columns by octet, and their scales.
template <WeightFormat kFormat>
class UnitCopy {
 public:
  using Pair = std::conditional_t<kFormat == WeightFormat::kBf16, uint32_t,
                                  std::conditional_t<kFormat == WeightFormat::kFp8, uint16_t, uint8_t>>;

  __device__ UnitCopy(const PackedMatrix& weights, int matrix, int tile, int unit)
      : weights_(weights), matrix_(matrix), tile_(tile), unit_(unit) {}

  __device__ __forceinline__ void ReadPairs(Pair (&pairs)[kLaneOctets][4]) const {
    const uint4* first = reinterpret_cast<const uint4*>(weights_.Codes(matrix_, tile_, unit_)) + Lane();
    if constexpr (kFormat == WeightFormat::kBf16) {
      WithDequantizer<Dequantizers::kAll>(weights_, [&]<typename Format>(std::type_identity<Format>) {
        const Format dequantizer(weights_, matrix_);
        const Operands rounded = RoundedWeights(dequantizer, weights_.scale_type == ScaleType::kBf16,
                                                {first, Record(), tile_, unit_, dequantizer.Pieces()});
#pragma unroll
        for (int i = 0; i < kLaneOctets; ++i) {
          const uint4 octet = rounded.Get(i);
          memcpy(pairs[i], &octet, sizeof octet);
        }
      });
    } else {
      StagedUnit<sizeof(Pair)> codes(first, nullptr, tile_, unit_);
      if constexpr (kFormat == WeightFormat::kFp4) {
#pragma unroll
        for (uint32_t& word : codes.words) word = UnpackFp4(word);
      }
      memcpy(pairs, codes.words, sizeof pairs);
    }
  }

  __device__ void CopyScales(std::byte* to, int cols) const {
    const int own = Lane() % kTileRows;
    const int row = tile_ * kTileRows + own;
    if (kFormat == WeightFormat::kFp8 && unit_ % 2 == 0 && Lane() < kTileRows) {
      const ScaleTable& table = weights_.table;
      reinterpret_cast<float*>(to)[unit_ / 2 * weights_.tiles * kTileRows + row] =
          weights_.HasTable() ? table.scales[table.Entry(matrix_, 0, row)]
                              : reinterpret_cast<const Fp8Record*>(Record())->scales[own / kOctet];
    }
    if (kFormat == WeightFormat::kFp4) {
      const int half = Lane() / kTileRows;
      const Fp8* two = reinterpret_cast<const Fp4Record*>(Record())->scales[own % kOctet][2 * half + own / kOctet];
      *reinterpret_cast<uint16_t*>(to + Fp4ScaleIndex(row, 4 * unit_ + 2 * half, cols)) =
          *reinterpret_cast<const uint16_t*>(two);
    }
  }

 private:
  __device__ const std::byte* Record() const { return weights_.Record(matrix_, tile_, unit_); }

  const PackedMatrix& weights_;
  int matrix_;
  int tile_;
  int unit_;
};

// The grid is [tiles, copies]. A warp takes a unit at a time, and turns it in shared memory.
template <WeightFormat kFormat>
__global__ __launch_bounds__(kThreads) void UnpackWeightsKernel(const __grid_constant__ Pass pass) {
  using Pair = UnitCopy<kFormat>::Pair;
  constexpr int kLineChunks = kUnitCols / 2 * sizeof(Pair) / sizeof(uint4);
  __shared__ uint4 turned[kWarps][kTileRows][kLineChunks + 1];  // Padded against bank conflicts.
  AwaitPredecessor();
  const PackedMatrix& from = pass.gemm.weights;
  const LibraryMatrices& to = pass.staged.weights;
  const int tile = blockIdx.x;
  const int copy = blockIdx.y;
  const int matrix = pass.Group(copy).MatrixIndex();
  if (matrix < 0 || pass.CopyOf(copy) != copy) return;
  uint4* const lines = reinterpret_cast<uint4*>(to.Codes(copy)) + int64_t{tile} * kTileRows * from.units * kLineChunks;
  std::byte* const scales = to.Scales(copy);
  for (int unit = Warp(); unit < from.units; unit += kWarps) {
    const UnitCopy<kFormat> source(from, matrix, tile, unit);
    Pair pairs[kLaneOctets][4];
    source.ReadPairs(pairs);
    source.CopyScales(scales, to.cols);
#pragma unroll
    for (int i = 0; i < kLaneOctets; ++i) {
      auto* const line = reinterpret_cast<Pair*>(turned[Warp()][i % 2 * kOctet + Lane() / 4]);
#pragma unroll
      for (int j = 0; j < 4; ++j) line[i / 2 * 16 + 4 * j + Lane() % 4] = pairs[i][j];
    }
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kTileRows; first += kWarpSize / kLineChunks) {
      const int row = first + Lane() / kLineChunks;
      const int chunk = Lane() % kLineChunks;
      lines[(row * from.units + unit) * kLineChunks + chunk] = turned[Warp()][row][chunk];
    }
    __syncwarp();
  }
}

// The nearest code, and of two the even one.
__device__ uint32_t ToFp4(float value) {
  const float size = fabsf(value);
  const int code =
      (size > 0.25F) + (size >= 0.75F) + (size > 1.25F) + (size >= 1.75F) + (size > 2.5F) + (size >= 3.5F) + (size > 5);
  return code | (value < 0 ? 8 : 0);
}

__device__ uint32_t PackFp4(float4 values) {
  return ToFp4(values.x) | ToFp4(values.y) << 4 | ToFp4(values.z) << 8 | ToFp4(values.w) << 12;
}

// A warp copies a row, or rounds it and returns its scale. Two neighbouring lanes have a group of NVFP4.
template <WeightFormat kFormat>
__device__ float StageRow(const uint4* from, const LibraryMatrices& to, int group, int row) {
  const int octets = to.cols / kOctet;
  const int64_t first = int64_t{row} * octets;
  std::byte* const codes = to.Codes(group);
  const auto load = [&](int i) { return from[min(i, octets - 1)]; };
  if constexpr (kFormat == WeightFormat::kBf16) {
    Sweep(Lane(), octets, kWarpSize, load,
          [&](int i, uint4 octet) { reinterpret_cast<uint4*>(codes)[first + i] = octet; });
    return 1;
  }
  int peak = 0;
  Sweep(Lane(), octets, kWarpSize, load, [&](int, uint4 octet) { peak = max(peak, PeakBits(octet)); });
  const float row_peak = __int_as_float(__reduce_max_sync(kAllLanes, peak));
  const float row_scale = Fp8Scale(kFormat == WeightFormat::kFp8 ? row_peak : row_peak / kFp4Max);
  Sweep(Lane(), RoundUp(octets, int{kWarpSize}), kWarpSize, load, [&](int i, uint4 octet) {
    const float4 low = UnpackBf16(uint2{octet.x, octet.y}) * (1 / row_scale);
    const float4 high = UnpackBf16(uint2{octet.z, octet.w}) * (1 / row_scale);
    if constexpr (kFormat == WeightFormat::kFp8) {
      if (i < octets) reinterpret_cast<uint2*>(codes)[first + i] = {PackFp8(low), PackFp8(high)};
    } else {
      const float own_peak = fmaxf(MaxMagnitude(low), MaxMagnitude(high));
      const Fp8 scale = ToFp8(WarpReduce<2>(own_peak, Max{}) / kFp4Max);
      const float inverse = scale.bits == 0 ? 0 : 1 / ToFloat(scale);
      if (i >= octets) return;
      reinterpret_cast<uint32_t*>(codes)[first + i] = PackFp4(low * inverse) | PackFp4(high * inverse) << 16;
      reinterpret_cast<Fp8*>(to.Scales(group))[Fp4ScaleIndex(row, i / 2, to.cols)] = scale;
    }
  });
  return row_scale;
}

// The grid is [runs of kWarps rows, groups]. A group's rows come first, so the last of them tells how many there are.
template <WeightFormat kFormat>
__global__ __launch_bounds__(kThreads) void StageInputsKernel(const __grid_constant__ Pass pass) {
  AwaitPredecessor();
  const LibraryMatrices& to = pass.staged.inputs;
  const int row = blockIdx.x * kWarps + Warp();
  const int group = blockIdx.y;
  const GemmBlock block = pass.Group(group);
  const int output_row = pass.OutputRow(group, row);
  const bool is_last = output_row < 0 ? row == 0 : row + 1 == to.rows || pass.OutputRow(group, row + 1) < 0;
  if (is_last && Lane() == 0) pass.staged.groups[group] = {output_row < 0 ? 0 : row + 1, pass.CopyOf(group)};

  EpilogueRow epilogue_args = EpilogueRowOf(block, output_row);
  if (output_row >= 0) {
    const auto* x = reinterpret_cast<const uint4*>(block.Input(block.InputRow(output_row), 0));
    epilogue_args.scale *= StageRow<kFormat>(x, to, group, row);
  }
  if (Lane() == 0) pass.epilogue_rows[group * to.rows + row] = epilogue_args;
}

// The grid is the same, and a warp takes eight tiles of its row at a time.
__global__ __launch_bounds__(kThreads) void LibraryEpilogueKernel(const __grid_constant__ Pass pass) {
  AwaitPredecessor();
  const int line = blockIdx.y * pass.staged.inputs.rows + blockIdx.x * kWarps + Warp();
  const GemmBlock block = pass.Group(blockIdx.y);
  const PackedMatrix& weights = pass.gemm.weights;
  EpilogueRow epilogue_args = pass.epilogue_rows[line];
  if (epilogue_args.row < 0) return;
  if (pass.staged.weights.format == WeightFormat::kFp4) {
    epilogue_args.scale *= weights.factors[block.MatrixIndex()].scales[Lane() % 4 / 2];
  }
  const int quads = weights.tiles * kTileRows / 4;
  const auto* sums = reinterpret_cast<const uint2*>(pass.staged.out) + int64_t{line} * quads;
  Sweep(
      Lane(), RoundUp(quads, int{kWarpSize}), kWarpSize, [&](int i) { return sums[min(i, quads - 1)]; },
      [&](int i, uint2 four) { StoreTile(block, i / 4, epilogue_args, UnpackBf16(four)); });
}

// Returns how many bytes its arrays take.
size_t LayOut(Pass& pass, int groups, int group_rows, std::byte* memory) {
  size_t next = 0;
  const auto take = [&]<typename T>(T*& array, size_t count) {
    array = reinterpret_cast<T*>(memory + next);
    next += RoundUp<size_t>(count * sizeof(T), 256);
  };
  LibraryGemm& staged = pass.staged;
  staged.count = groups;
  staged.inputs.rows = group_rows;
  take(staged.weights.first, groups * staged.weights.Bytes());
  take(staged.inputs.first, groups * staged.inputs.Bytes());
  take(staged.groups, groups);
  take(pass.epilogue_rows, static_cast<size_t>(groups) * group_rows);
  take(staged.out, static_cast<size_t>(groups) * group_rows * staged.weights.rows);
  return next;
}

template <WeightFormat kFormat>
void Launch(Stream& stream, const GemmLibrary& library, std::byte* memory, const Gemm& gemm) {
  const int cols = gemm.weights.units * kUnitCols;
  Pass pass = {gemm,
               {.weights = {kFormat, gemm.weights.tiles * kTileRows, cols},
                .inputs = {kFormat, 0, cols},
                .scratch = memory,
                .stream = stream.handle(),
                .multiprocessors = stream.gpu().multiprocessors}};
  std::byte* const staging = memory + kLibraryScratchBytes;
  // A dense GEMM has one group at a time, as large as it can be. Its weights stay from each pass to the next.
  const bool dense = gemm.groups.expert == nullptr;
  int group_rows = kLibraryGroupRows;
  for (int passes = 1; dense; ++passes) {
    group_rows = RoundUp(CeilDiv(gemm.rows, passes), kFp4ScaleRows);
    if (LayOut(pass, 1, group_rows, staging) <= kLibraryStagingBytes) break;
  }
  const auto fitting = static_cast<int>(kLibraryStagingBytes / LayOut(pass, 1, group_rows, staging));
  const int most = dense ? 1 : std::min(fitting, kMaxLibraryGroups);
  const int all = gemm.Groups(group_rows);
  for (pass.first_group = 0; pass.first_group < all; pass.first_group += most) {
    const int groups = std::min(most, all - pass.first_group);
    LayOut(pass, groups, group_rows, staging);
    if (!dense || pass.first_group == 0) {
      stream.Launch(UnpackWeightsKernel<kFormat>, {dim3(gemm.weights.tiles, groups), kThreads}, pass);
    }
    const Grid rows = {dim3(group_rows / kWarps, groups), kThreads};
    stream.Launch(StageInputsKernel<kFormat>, rows, pass);
    library(pass.staged);
    stream.Fence();
    stream.Launch(LibraryEpilogueKernel, rows, pass);
  }
}

}  // namespace

void LaunchLibraryGemm(Stream& stream, const GemmLibrary& library, WeightFormat format, std::byte* memory,
                       const Gemm& gemm) {
  const auto launch = format == WeightFormat::kFp4   ? Launch<WeightFormat::kFp4>
                      : format == WeightFormat::kFp8 ? Launch<WeightFormat::kFp8>
                                                     : Launch<WeightFormat::kBf16>;
  launch(stream, library, memory, gemm);
}

}  // namespace winnow::cuda
