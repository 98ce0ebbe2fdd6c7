#include "device/cuda/dispatch.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "checkpoint/scheme.h"
#include "device/cuda/gemm_library.h"

namespace winnow::cuda {
namespace {

constexpr GemmKernel Sm80(int rows) { return {GemmKind::kSm80, rows}; }

// Rows are dealt out evenly to as few jobs as hold them.
GemmKernel SmallM(int rows) {
  return {GemmKind::kSmallM, RoundUp(CeilDiv(rows, CeilDiv(rows, kSmallMRows)), kJobRowStep)};
}

// The skinny kernel starts sooner than the others. But each kMmaRows rows take all of the weights from L2, and each
// tile all of the rows.
bool SuitsSkinnyGroups(const Gpu& gpu, int rows, std::span<const GemmSize> sizes) {
  constexpr int kMostRows = 128;
  constexpr size_t kMostBytes = size_t{512} * 1024;  // For each multiprocessor.
  size_t bytes = 0;
  for (const GemmSize& size : sizes) {
    bytes += (size.unit_bytes + sizeof(Bf16) * kMmaRows * kUnitCols) * size.tiles * size.units * size.batches;
  }
  return rows <= kMostRows && bytes * CeilDiv(rows, kMmaRows) <= kMostBytes * gpu.multiprocessors;
}

// Whether each tile is just one turn of a skinny warp's ring.
bool FillsRing(const GemmSize& size) {
  return size.units == kMaxRingStages && RingStages(size.unit_bytes) == kMaxRingStages && size.splits == 1 &&
         !SplitsWeights(size.dequantizer);
}

}  // namespace

Gpu DispatchAs(const Gpu& real, std::optional<int> capability) {
  if (!capability) return real;
  if (*capability < 80 || *capability > real.capability) {
    throw Error("--cuda-capability must be from 8.0 to this GPU's {}.{}", real.capability / 10, real.capability % 10);
  }
  size_t shared_bytes = kPortableSharedBytes;
  if (*capability == 80 || *capability == 87) shared_bytes = size_t{163} * 1024;
  if (*capability >= 90 && *capability < 120) shared_bytes = size_t{227} * 1024;
  Gpu target = {*capability, real.multiprocessors, std::min(shared_bytes, real.shared_bytes)};
  target.library &= real.library && *capability / 10 == real.capability / 10;
  target.warpgroups &= real.warpgroups;
  return target;
}

size_t SpreadSharedBytes(const Gpu& gpu, int blocks, size_t needed) {
  if (!gpu.HasDependentLaunch()) return needed;
  // With a share of one, the neighbouring kernels would have no room.
  const int share = std::max(CeilDiv(blocks, gpu.multiprocessors), 2);
  return std::max(needed, gpu.shared_bytes / (share + 1));
}

Dequantizer ChooseDequantizer(const MatrixShape& shape) {
  const Encoding& encoding = shape.encoding;
  if (!encoding.IsQuantized()) return encoding.format == WeightFormat::kBf16 ? Dequantizer::kBf16 : Dequantizer::kF16;
  if (encoding.HasFp8Blocks(kUnitCols)) return Dequantizer::kFp8;
  // The others scale sums over runs of inputs, so a scale must be constant along one.
  if (shape.transposed) return Dequantizer::kTransposed;
  if (encoding.scattered) return Dequantizer::kTabled;

  const int group = encoding.group_cols;
  const bool whole_units =
      group >= shape.cols || (group >= kUnitCols && std::has_single_bit(static_cast<unsigned>(group)));
  if (ScaleBytes(encoding.scale_type) == 2) {
    if (encoding.format == WeightFormat::kInt8 && whole_units) return Dequantizer::kInt8;
    if (encoding.format == WeightFormat::kInt4 && whole_units) return Dequantizer::kInt4;
    if (encoding.format == WeightFormat::kInt4 && group == kUnitCols / 2) return Dequantizer::kInt4By32;
  }
  if (encoding == kNvfp4) return Dequantizer::kFp4;
  return encoding == kMxfp4 ? Dequantizer::kMxfp4 : Dequantizer::kTabled;
}

const char* DequantizerName(Dequantizer dequantizer) {
  constexpr const char* kNames[] = {"bf16", "f16",  "fp8",      "fp4",    "mxfp4",
                                    "int8", "int4", "int4-g32", "tabled", "transposed"};
  return kNames[static_cast<int>(dequantizer)];
}

int ChooseSplits(const MatrixShape& shape, int matrices) {
  constexpr int kEnoughWarps = 1500;               // To keep a large GPU's memory busy.
  const int longest_run = matrices == 1 ? 8 : 16;  // In units. Longer ones leave a tail, which other matrices hide.
  const int tiles = CeilDiv(shape.rows, kTileRows) * matrices;
  const int units = shape.cols / kUnitCols;
  int splits = 1;
  while (splits < kSkinnyWarps && units / splits >= 4 &&
         (tiles * splits < kEnoughWarps || units / splits > longest_run)) {
    splits *= 2;
  }
  return splits;
}

int ChooseRouterSlices(int cols) {
  const int units = cols / kUnitCols;
  int slices = std::clamp(units / (2 * kSkinnyWarps), 1, kMaxRouterSlices);
  while (units % slices != 0) --slices;
  return slices;
}

int GemmKernel::Tiles() const {
  if (kind == GemmKind::kSm80) return Sm80Warps(rows) * kSm80WarpTiles;
  if (kind == GemmKind::kSm80LargeM) return kSm80LargeMTiles;
  return kind == GemmKind::kSmallM ? kSmallMTiles : kLargeMTiles;
}

size_t PartialSumFloats(const GemmSize& size, int rows) {
  return size_t{kTileRows} * size.tiles * size.batches * size.splits * RoundUp(rows, kMmaRows);
}

GemmKernel ChooseGemm(const Gpu& gpu, int rows, std::span<const GemmSize> sizes, size_t room) {
  if (rows <= kMmaRows || SuitsSkinnyGroups(gpu, rows, sizes)) return {};
  if (SuitsWarpgroups(gpu, rows)) return {GemmKind::kLargeM};
  if (rows > kMaxExactRows) {
    int row_blocks = 0;
    for (const GemmSize& size : sizes) row_blocks += CeilDiv(size.tiles, kSm80LargeMTiles) * size.batches;
    return {GemmKind::kSm80LargeM, ChooseLargeMRows(gpu, rows, row_blocks)};
  }
  const bool half = rows <= kSm80Rows / 2 && std::ranges::none_of(sizes, SplitsWeights, &GemmSize::dequantizer);
  GemmKernel kernel = gpu.warpgroups ? SmallM(rows) : Sm80(half ? kSm80Rows / 2 : kSm80Rows);

  int64_t blocks = 0;
  size_t floats = 0;
  bool has_splits = false;
  for (const GemmSize& size : sizes) {
    blocks += int64_t{CeilDiv(size.tiles, kernel.Tiles())} * size.batches * CeilDiv(rows, kernel.rows);
    floats += PartialSumFloats(size, rows);
    has_splits |= size.splits > 1;
  }
  const int64_t places = int64_t{gpu.multiprocessors} * (gpu.warpgroups ? 1 : 2);
  kernel.split_k = 5 * blocks < 4 * places && has_splits && floats <= room;
  return kernel;
}

int ChooseWarpTiles(const Gpu& gpu, const GemmSize& size, int groups) {
  const int64_t blocks = int64_t{size.tiles} * size.batches * size.splits * groups / (2 * kSkinnyWarps);
  return blocks >= int64_t{3} * gpu.multiprocessors ? UnitsTogether(size.dequantizer) : 1;
}

int ChooseTilesInTurn(const Gpu& gpu, const GemmSize& size, int groups) {
  if (!FillsRing(size)) return 1;
  return std::clamp(size.tiles * groups / (4 * kSkinnyWarps * gpu.multiprocessors), 1, 3);
}

int ChooseEarlyPasses(const Gpu& gpu, int blocks, size_t ring_bytes) {
  const auto resident = [&](int passes) {
    const size_t block_bytes = kStaticSharedBytes + ring_bytes + kEpilogueBytes + passes * kEarlyPassBytes;
    const auto fitting = static_cast<int>((gpu.shared_bytes + kStaticSharedBytes) / block_bytes);
    return std::min({fitting, kSkinnyBlocks, CeilDiv(blocks, gpu.multiprocessors)});
  };
  int passes = blocks > 2 * kSkinnyBlocks * gpu.multiprocessors ? 1 : kMaxEarlyPasses;  // Other blocks hide the rest.
  while (resident(passes) < resident(0)) --passes;
  return passes;
}

bool FusesDown(int rows, const GemmSize& down) { return rows <= (FillsRing(down) ? 2 : kMmaRows) && down.splits == 1; }

GemmKernel ChooseExpertGemm(const Gpu& gpu, int rows, int choices, const MatrixShape& down, bool lean_codes) {
  const int experts = down.count;
  if (!gpu.warpgroups) {
    if (rows <= 64 || choices <= 4 * experts) return {};
    if (rows > kMaxExactRows && choices > 48 * experts) return {GemmKind::kSm80LargeM, kSm80LargeMRows};
    return Sm80(lean_codes && choices <= 24 * experts ? kSm80Rows / 2 : kSm80Rows);
  }
  // Small-M jobs take fewer instructions for a unit, which long sums of 4-bit codes repay soonest.
  const bool issue_bound = BitsPerWeight(down.encoding.format) == 4 && down.cols >= 2048;
  // Narrow experts make too few jobs to end together.
  const bool narrow = lean_codes && down.cols == kMaxRingStages * kUnitCols;
  if (rows <= (issue_bound ? kMmaRows : narrow ? 96 : 24)) return {};
  // Each has room for a popular expert. Any more would only shorten the ring.
  if (choices <= 16 * experts) return SmallM(kSmallMRows / 2);
  if (choices <= 80 * experts || !SuitsWarpgroups(gpu, rows)) return SmallM(kSmallMRows);
  return {GemmKind::kLargeM, kLargeMRows};
}

std::optional<GemmKernel> ChooseFp8ExpertGemm(int rows, int choices, int experts) {
  if (rows <= kMaxExactRows || choices <= 32 * experts) return std::nullopt;
  // Smaller jobs make a longer ring.
  return GemmKernel{GemmKind::kLargeM, choices <= 64 * experts ? kLargeMWholeRows / 2 : kLargeMRows};
}

GemmKernel SmallestTiledKernel(const Gpu& gpu) { return gpu.warpgroups ? SmallM(kSmallMRows / 2) : Sm80(kSm80Rows); }

bool SuitsWarpgroups(const Gpu& gpu, int rows) { return gpu.warpgroups && rows > kMaxExactRows; }

int ChooseLargeMRows(const Gpu& gpu, int rows, int row_jobs) {
  // Dequantising a job's weights takes about as long as multiplying so many more.
  const int decoding_rows = gpu.warpgroups ? 112 : 40;
  const int most_rows = gpu.warpgroups ? kLargeMWholeRows : kSm80LargeMRows;
  constexpr int kLeastRows = 64;
  // Smaller jobs may leave fewer multiprocessors idle in the last round.
  const auto time = [&](int size) {
    return CeilDiv(CeilDiv(rows, size) * row_jobs, gpu.multiprocessors) * (size + decoding_rows);
  };
  int best = most_rows;
  for (int size = most_rows; size >= kLeastRows; size -= kJobRowStep) best = time(size) < time(best) ? size : best;
  return best;
}

int ChooseRunJobs(const Gpu& gpu, int units, int jobs, int neighbours) {
  constexpr int kRunUnits = 24;  // Enough to hide the wait for the next run's rows.
  constexpr int kLeastRuns = 8;  // For each block, so that they end together.
  int run = std::max(std::min(kRunUnits / units, jobs / (kLeastRuns * gpu.multiprocessors)), 1);
  while (neighbours % run != 0) --run;
  return run;
}

JobRing ChooseLargeMRing(const Gpu& gpu, int job_rows, int unit_bytes) {
  const int input_bytes = RoundUp(job_rows, 2 * kJobRowStep) * kUnitCols * int{sizeof(Bf16)};
  const int stage_bytes = input_bytes + kLargeMTiles * unit_bytes;
  const size_t with_records = stage_bytes + kLargeMTiles * kMaxRecordBytes;
  const int stages = std::min(static_cast<int>((gpu.shared_bytes - kLargeMCommonBytes) / with_records), kMaxJobStages);
  return {input_bytes, unit_bytes, stage_bytes, stages, kLargeMCommonBytes + stages * with_records};
}

JobRing ChooseSmallMRing(const Gpu& gpu, const GemmKernel& kernel, std::span<const GemmSize> sizes) {
  int input_bytes = 0;
  int code_bytes = 0;
  bool has_totals = false;
  for (const GemmSize& size : sizes) {
    input_bytes = std::max(input_bytes, UnitsTogether(size.dequantizer) * kernel.rows * kUnitCols * int{sizeof(Bf16)});
    code_bytes = std::max(code_bytes, UnitsTogether(size.dequantizer) * size.unit_bytes);
    has_totals |= size.splits > 1 && !kernel.split_k;
  }
  const size_t beside = kSmallMCommonBytes + (has_totals ? sizeof(float) * kTileRows * kSmallMTiles * kernel.rows : 0);
  const int stage_bytes = input_bytes + kSmallMTiles * (code_bytes + 2 * kMaxRecordBytes);
  const int stages = std::min(static_cast<int>((gpu.shared_bytes - beside) / stage_bytes), kMaxJobStages);
  return {input_bytes, code_bytes, stage_bytes, stages, beside + static_cast<size_t>(stages) * stage_bytes};
}

WeightFormat InputFormat(const MatrixShape& shape) {
  const Encoding& encoding = shape.encoding;
  if (!shape.quantized_inputs || shape.transposed) return WeightFormat::kBf16;
  if (encoding == kNvfp4) return WeightFormat::kFp4;
  const bool by_channel = encoding.format == WeightFormat::kFp8 && encoding.group_cols >= shape.cols;
  const bool in_blocks = encoding.HasFp8Blocks(kUnitCols) && encoding.group_cols % kFp8StageCols == 0;
  return shape.cols % kFp8StageCols == 0 && (by_channel || in_blocks) ? WeightFormat::kFp8 : WeightFormat::kBf16;
}

std::optional<WeightFormat> LibraryFormats::For(WeightFormat input_format) const {
  if ((input_format == WeightFormat::kFp8 && fp8) || (input_format == WeightFormat::kFp4 && fp4)) return input_format;
  return bf16 ? std::optional(WeightFormat::kBf16) : std::nullopt;
}

LibraryFormats ChooseLibraryFormats(const Gpu& gpu, const Workload& workload) {
  if (!gpu.library || workload.rows < kLibraryGroupRows) return {};
  return {.bf16 = gpu.capability < 120, .fp8 = workload.fp8_activations, .fp4 = workload.fp4_activations};
}

// Workstation cards have a quarter of the others' bandwidth.
int LeastLibraryRows(const Gpu& gpu, WeightFormat format) {
  return BitsPerWeight(format) * (gpu.capability < 120 ? 16 : 64);
}

bool SuitsLibrary(const Gpu& gpu, WeightFormat format, const GemmSize& size, int rows, int matrices) {
  const LibraryMatrices weights = {format, size.tiles * kTileRows, size.units * kUnitCols};
  const size_t group_bytes = sizeof(Bf16) * kLibraryGroupRows * (weights.rows + weights.cols + kUnitCols);
  return size.batches == 1 && rows >= std::max(kLibraryGroupRows, LeastLibraryRows(gpu, format) * matrices) &&
         weights.Bytes() + group_bytes <= kLibraryStagingBytes;
}

int MaxSplitRows(int heads) { return std::clamp(1024 / heads, 1, 64); }

MlaConfig ChooseMla(const Gpu& gpu, int rows, int heads, int top_k) {
  const int split_keys = SplitKeys(heads);
  const bool split = top_k > split_keys && rows <= MaxSplitRows(heads);
  const int blocks_per_group = rows * (split ? CeilDiv(top_k, split_keys) : 1);
  // More heads in a block gather the keys fewer times, as long as enough blocks are left.
  for (const int head_tiles : {4, 2, 1}) {
    const int block_heads = head_tiles * kMmaRows;
    const int blocks = blocks_per_group * CeilDiv(heads, block_heads);
    if (head_tiles > 1 && (heads <= block_heads / 2 || blocks * 4 < gpu.multiprocessors * 3)) continue;
    int most_stages = split ? std::min(split_keys / kTileKeys, kMaxKeyStages) : kMaxKeyStages;
    // A split's block leaves room for the kernel before it, so that it can start early.
    if (split && gpu.HasDependentLaunch()) most_stages = std::min(most_stages, 3);
    // A second block on each multiprocessor hides more latency than a longer ring.
    const bool two_fit = 2 * (AttentionSharedBytes(1, 2, top_k) + kStaticSharedBytes) <= gpu.shared_bytes;
    if (!split && head_tiles == 1 && blocks > gpu.multiprocessors && two_fit) most_stages = 2;
    for (int stages = most_stages; stages >= 2; --stages) {
      const size_t shared_bytes = AttentionSharedBytes(head_tiles, stages, split ? split_keys : top_k);
      if (shared_bytes + kStaticSharedBytes <= gpu.shared_bytes) return {head_tiles, split, stages, shared_bytes};
    }
  }
  throw Error("index_topk {} needs more shared memory than this GPU has", top_k);
}

int ChooseQueryTileRows(const Gpu& gpu, int rows, int heads, int top_k) {
  if (rows <= kMaxExactRows || top_k > kMaxPrefillTopK || top_k % 4 != 0) return 0;
  // Without wgmma, the union of over two rows' keys may cost more than their gathers.
  if (!gpu.warpgroups && heads < kBlockQueries / 2) return 0;
  return static_cast<int>(std::bit_floor<unsigned>(std::clamp(kBlockQueries / heads, 1, kMaxQueryTileRows)));
}

bool ScoresInTiles(const Gpu& gpu, int pass_rows, int heads) { return SuitsWarpgroups(gpu, pass_rows) && heads > 16; }

std::optional<MlaDecodeConfig> ChooseMlaDecode(const Gpu& gpu, int rows, int heads, int top_k, int context_ranks) {
  const int splits = CeilDiv(top_k, kDecodeSplitKeys);
  if (!gpu.warpgroups || rows > kMaxExactRows || heads < 32 || splits > kMaxDecodeSplits) return std::nullopt;
  const auto blocks = [&](int block_heads, int partials) { return rows * CeilDiv(heads, block_heads) * partials; };
  const int most_heads = heads > 32 ? 64 : 32;
  const bool few_keys = context_ranks > 1 && splits < kSplitRuns * context_ranks;  // A run seldom has a second split.
  const bool whole_runs = few_keys ? blocks(32, kMaxDecodeSplits) > gpu.multiprocessors
                                   : blocks(most_heads, kMaxDecodeSplits) > 2 * gpu.multiprocessors;
  const int partials = MlaDecodePartials(whole_runs);
  int block_heads = whole_runs ? 32 : 16;
  while (block_heads < most_heads && blocks(block_heads, partials) > gpu.multiprocessors) block_heads *= 2;
  return MlaDecodeConfig{block_heads, whole_runs};
}

int MaxGqaSplitRows(int heads) { return std::clamp(4096 / heads, 1, 128); }

GqaKernel ChooseGqa(const Gpu& gpu, int rows, int heads, const KvCache& cache) {
  const int group = heads / cache.heads;
  // One page in use, as BF16, and one on its way.
  const size_t shared_bytes = cache.HeadValues() * sizeof(Bf16) + cache.HeadBytes();
  GqaKernel kernel{.query_tile_rows = std::max(kBlockQueries / group, 1),
                   .group_parts = CeilDiv(group, kBlockQueries),
                   .split = rows <= MaxGqaSplitRows(heads),
                   .shared_bytes = shared_bytes};
  const int jobs = std::max(rows, 1) * cache.heads * kernel.group_parts;  // If every row were a query tile.
  if (kernel.split) {
    // Blocks enough to fill the GPU even if only one row in four starts a query tile, as with three drafts.
    const auto wanted = static_cast<unsigned>(CeilDiv(8 * gpu.multiprocessors, jobs));
    kernel.blocks = std::min(static_cast<int>(std::bit_ceil(wanted)), kPageSplits);
  } else {
    kernel.blocks = std::min(jobs, 3 * gpu.multiprocessors);
  }
  return kernel;
}

}  // namespace winnow::cuda
