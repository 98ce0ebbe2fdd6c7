#include <algorithm>
#include <utility>

#include "device/cuda/kernels/gemm/skinny.cuh"

namespace winnow::cuda {
namespace {

// The code for Gemm::tiles_in_turn would slow the other GEMMs, so it has a kernel of its own.
template <Dequantizers kSet, bool kMayTakeTurns = false>
__global__ __launch_bounds__(kSkinnyWarps* kWarpSize,
                             kSet == Dequantizers::kLean
                                 ? kSkinnyBlocks
                                 : 2) void SkinnyGemmKernel(const __grid_constant__ GemmList list) {
  RunSkinnyBlock<kSet, kMayTakeTurns>(list, blockIdx.x);
}

bool IsLean(const Gemm& gemm) { return !SplitsWeights(gemm.weights.dequantizer); }

void LaunchSkinnyGemms(Stream& stream, const GemmList& list) {
  const std::span entries(list.entries, list.count);
  auto kernel = SkinnyGemmKernel<Dequantizers::kAll>;
  if (std::ranges::all_of(entries, IsLean, &GemmList::Entry::gemm)) kernel = SkinnyGemmKernel<Dequantizers::kLean>;
  if (std::ranges::any_of(entries, &Gemm::tiles_in_turn, &GemmList::Entry::gemm)) {
    kernel = SkinnyGemmKernel<Dequantizers::kLean, true>;
  }
  const size_t shared_bytes = SpreadSharedBytes(stream.gpu(), list.blocks, list.SharedBytes());
  stream.Launch(kernel, {dim3(list.blocks), kSkinnyWarps * kWarpSize, shared_bytes}, list);
}

// An expert's GEMM that only stores its sums, and whose records end with each tile.
bool MayTakeTurns(const Gemm& gemm) {
  return gemm.groups.expert != nullptr && gemm.output.epilogue == Epilogue::kBf16 && gemm.input.x.squares == nullptr &&
         gemm.weights.units >> gemm.weights.record_shift > 0;
}

GemmList::Opening OpeningOf(const Gemm& gemm) {
  const PackedMatrix& weights = gemm.weights;
  const bool routed = gemm.groups.expert != nullptr;
  const int turns = gemm.tiles_in_turn ? gemm.warp_tiles : 1;
  const unsigned runs = weights.tiles * gemm.splits / turns;
  const bool in_order = (routed || gemm.rows <= kMmaRows) && gemm.warp_tiles == turns &&
                        weights.units == weights.tile_stride && weights.units % gemm.splits == 0 &&
                        weights.tiles * gemm.splits % (kSkinnyWarps * turns) == 0;
  const unsigned unit_chunks = UnitBytes(weights.format) / sizeof(uint4);
  if (!in_order || (weights.HasTable() && BitsPerWeight(weights.format) < 8)) return {};
  return {reinterpret_cast<const uint4*>(weights.codes), turns * gemm.RunUnits() * unit_chunks,
          std::min(gemm.RunUnits(), RingStages(UnitBytes(weights.format))) * unit_chunks, routed ? runs : 0};
}

GemmList ListSkinnyGemms(const Gpu& gpu, std::span<const Gemm> gemms) {
  GemmList list;
  const auto is_dense = [](const Gemm& gemm) { return gemm.groups.expert == nullptr; };
  const auto is_long = [](const Gemm& gemm) { return gemm.RunUnits() > kMaxRingStages; };
  if (gpu.HasDependentLaunch() && std::ranges::all_of(gemms, is_dense) && std::ranges::any_of(gemms, is_long))
    list.paced_blocks = kSkinnyBlocks * gpu.multiprocessors;
  int extra_bytes = 0;
  for (Gemm gemm : gemms) {
    gemm.warp_tiles = ChooseWarpTiles(gpu, gemm.Size(), gemm.Groups(kMmaRows));
    if (MayTakeTurns(gemm) && std::ranges::all_of(gemms, IsLean)) {
      const int tiles = ChooseTilesInTurn(gpu, gemm.Size(), gemm.groups.capacity);
      gemm.tiles_in_turn = tiles > 1;
      if (gemm.tiles_in_turn) gemm.warp_tiles = tiles;
    }
    // A kernel that starts early has time enough, unless it must wait for the router.
    if (!is_dense(gemm) || !gpu.HasDependentLaunch()) list.openings[list.count] = OpeningOf(gemm);
    list.Add(gemm, CeilDiv(gemm.weights.tiles, kSkinnyWarps / gemm.splits * gemm.warp_tiles), kMmaRows);
    list.staged_rows = std::clamp(gemm.rows, list.staged_rows, kMmaRows);
    if (gemm.warp_tiles > 1 && !gemm.tiles_in_turn) extra_bytes = kSecondRecordsBytes;
    list.ring_bytes = (SkinnyWarpBytes(list.staged_rows) + extra_bytes) * kSkinnyWarps;
  }
  list.early_passes = ChooseEarlyPasses(gpu, list.blocks, list.ring_bytes);
  return list;
}

// Redescribes a GEMM of FP8 inputs and codes as one of half as many in BF16, which is how they are fetched.
void PairUnits(Gemm& gemm, Fp8* inputs, const float* scales) {
  PackedMatrix& weights = gemm.weights;
  weights.format = WeightFormat::kBf16;
  for (int* count : {&weights.units, &weights.tile_stride, &weights.matrix_stride, &weights.tile_records}) *count /= 2;
  weights.record_bytes *= 2;
  gemm.input = {.x = {.values = reinterpret_cast<Bf16*>(inputs)}, .row_stride = weights.units * kUnitCols};
  gemm.row_scales = scales;
}

// Runs the small kernels that go before the GEMMs, once for each input.
void PrepareInputs(Stream& stream, std::span<Gemm> gemms, const GemmSpace& space) {
  bool has_row_scales = false;
  const Bf16* quantized = nullptr;
  Fp8* codes = space.fp8_inputs;
  float* scales = space.fp8_scales;
  ptrdiff_t lines = 0;
  int cols = 0;
  for (Gemm& gemm : gemms) {
    if (gemm.OnFp8Cores()) {
      if (std::exchange(quantized, gemm.input.x.values) != gemm.input.x.values) {
        codes += lines * cols;
        scales += lines;
        lines = ptrdiff_t{gemm.rows} * gemm.input.lines_per_row;
        cols = gemm.weights.units * kUnitCols;
        LaunchQuantizeInput(stream, gemm, codes, scales);
      }
      PairUnits(gemm, codes, scales);
    } else if (gemm.input.x.squares != nullptr) {
      if (!std::exchange(has_row_scales, true)) LaunchRowScales(stream, gemm, space.row_scales);
      gemm.row_scales = space.row_scales;
    }
  }
}

}  // namespace

GemmList ListGemms(const Gpu& gpu, const GemmKernel& kernel, std::span<const Gemm> gemms, float* partial_sums) {
  if (kernel.IsSkinny()) return ListSkinnyGemms(gpu, gemms);
  GemmList list;
  for (Gemm gemm : gemms) {
    // A large pass need not keep the order of sums, and the totals would take room from the ring.
    if (kernel.kind == GemmKind::kSmallM && gemm.rows > kMaxExactRows) gemm.splits = 1;
    if (kernel.split_k) {
      gemm.parts = CeilDiv(gemm.weights.units, gemm.RunUnits());
      gemm.partial_sums = partial_sums;
      partial_sums += PartialSumFloats(gemm.Size(), gemm.rows);
    }
    const int tile_blocks = CeilDiv(gemm.weights.tiles, kernel.Tiles());
    if (kernel.kind == GemmKind::kSmallM) {
      const int jobs = tile_blocks * gemm.batches * gemm.Groups(kernel.rows);
      gemm.run_jobs = ChooseRunJobs(gpu, gemm.weights.units, jobs, tile_blocks);
    }
    list.Add(gemm, tile_blocks / gemm.run_jobs * gemm.parts, kernel.rows);
  }
  return list;
}

void LaunchGemms(Stream& stream, const GemmKernel& kernel, std::vector<Gemm> gemms, const GemmSpace& space) {
  if (gemms.empty()) return;
  if (kernel.kind != GemmKind::kLargeM || space.fp8_inputs == nullptr) {
    for (Gemm& gemm : gemms) gemm.input_format = WeightFormat::kBf16;
  }
  if (!kernel.IsSkinny() && !kernel.split_k) PrepareInputs(stream, gemms, space);
  if (kernel.kind == GemmKind::kLargeM) {
    for (const bool fp8 : {false, true}) {
      std::vector<Gemm> alike = gemms;
      std::erase_if(alike, [&](const Gemm& gemm) { return gemm.OnFp8Cores() != fp8; });
      if (!alike.empty()) LaunchLargeMGemms(stream, alike, space.claimed_jobs);
    }
    return;
  }
  const GemmList list = ListGemms(stream.gpu(), kernel, gemms, space.partial_sums);
  if (kernel.IsSkinny()) return LaunchSkinnyGemms(stream, list);
  if (kernel.kind == GemmKind::kSm80) LaunchSm80Gemms(stream, kernel, list);
  if (kernel.kind == GemmKind::kSm80LargeM) LaunchSm80LargeMGemms(stream, kernel, list);
  if (kernel.kind == GemmKind::kSmallM) LaunchSmallMGemms(stream, kernel, list, space.claimed_jobs);
  if (kernel.split_k) LaunchSplitKReduce(stream, list);
}

}  // namespace winnow::cuda
