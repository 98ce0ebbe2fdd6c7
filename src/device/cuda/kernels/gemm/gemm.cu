#include <algorithm>

#include "device/cuda/kernels/gemm/skinny.cuh"

namespace winnow::cuda {
namespace {

template <Dequantizers kSet>
__global__ __launch_bounds__(kSkinnyWarps* kWarpSize, kSet == Dequantizers::kLean ? 4 : 2) void SkinnyGemmKernel(
    const __grid_constant__ GemmList list) {
  RunSkinnyBlock<kSet>(list, blockIdx.x);
}

void LaunchSkinnyGemms(Stream& stream, const GemmList& list) {
  const bool lean = std::all_of(list.entries, list.entries + list.count, [](const GemmList::Entry& entry) {
    return !SplitsWeights(entry.gemm.weights.dequantizer);
  });
  const size_t shared_bytes = SpreadSharedBytes(stream.gpu(), list.blocks, list.shared_bytes);
  stream.Launch(lean ? SkinnyGemmKernel<Dequantizers::kLean> : SkinnyGemmKernel<Dequantizers::kAll>,
                {dim3(list.blocks), kSkinnyWarps * kWarpSize, shared_bytes}, list);
}

GemmList::Opening OpeningOf(const Gemm& gemm) {
  const PackedMatrix& weights = gemm.weights;
  const bool in_order = gemm.groups.expert == nullptr && gemm.rows <= kMmaRows && gemm.warp_tiles == 1 &&
                        weights.units == weights.tile_stride && weights.units % gemm.splits == 0 &&
                        weights.tiles * gemm.splits % kSkinnyWarps == 0;
  const unsigned unit_chunks = UnitBytes(weights.format) / sizeof(uint4);
  if (!in_order || (weights.HasTable() && BitsPerWeight(weights.format) < 8)) return {};
  return {reinterpret_cast<const uint4*>(weights.codes), gemm.RunUnits() * unit_chunks,
          std::min(gemm.RunUnits(), RingStages(UnitBytes(weights.format))) * unit_chunks};
}

GemmList ListSkinnyGemms(const Gpu& gpu, std::span<const Gemm> gemms) {
  GemmList list;
  int extra_bytes = 0;
  for (Gemm gemm : gemms) {
    gemm.warp_tiles = ChooseWarpTiles(gpu, gemm.Size(), gemm.Groups(kMmaRows));
    // A kernel that starts early has time enough.
    if (!gpu.HasDependentLaunch()) list.openings[list.count] = OpeningOf(gemm);
    list.Add(gemm, CeilDiv(gemm.weights.tiles, kSkinnyWarps / gemm.splits * gemm.warp_tiles), kMmaRows);
    list.staged_rows = std::clamp(gemm.rows, list.staged_rows, kMmaRows);
    if (gemm.warp_tiles > 1) extra_bytes = kSecondRecordsBytes;
    list.shared_bytes = (SkinnyWarpBytes(list.staged_rows) + extra_bytes) * kSkinnyWarps;
  }
  return list;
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
  if (!kernel.IsSkinny() && !kernel.split_k && gemms.front().input.x.squares != nullptr) {
    LaunchRowScales(stream, gemms.front(), space.row_scales);
    for (Gemm& gemm : gemms) gemm.row_scales = space.row_scales;
  }
  if (kernel.kind == GemmKind::kLargeM) return LaunchLargeMGemms(stream, gemms, space.claimed_jobs);
  const GemmList list = ListGemms(stream.gpu(), kernel, gemms, space.partial_sums);
  if (kernel.IsSkinny()) return LaunchSkinnyGemms(stream, list);
  if (kernel.kind == GemmKind::kSm80) LaunchSm80Gemms(stream, kernel, list);
  if (kernel.kind == GemmKind::kSm80LargeM) LaunchSm80LargeMGemms(stream, kernel, list);
  if (kernel.kind == GemmKind::kSmallM) LaunchSmallMGemms(stream, kernel, list, space.claimed_jobs);
  if (kernel.split_k) LaunchSplitKReduce(stream, list);
}

}  // namespace winnow::cuda
