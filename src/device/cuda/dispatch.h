#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "device/cuda/config.h"
#include "device/device_spec.h"
#include "device/gqa_ops.h"
#include "device/tensors.h"

// Which kernel serves which shape on which GPU. These are pure functions, and need no GPU or CUDA toolkit.
//
// Up to kMaxExactRows rows, a summation order depends on the weights' shape alone. The number of rows and the GPU
// choose only how that same arithmetic is spread over blocks, which is why a row's result never depends on its
// neighbours.
namespace winnow::cuda {

struct Gpu {
  int capability = 0;  // 90 is 9.0.
  int multiprocessors = 0;
  size_t shared_bytes = 0;                                        // The most that one block may use.
  bool library = capability / 10 == 10 || capability / 10 == 12;  // It has a GemmLibrary.
  bool warpgroups = capability == 90;  // Hopper's own instructions, which only a build for sm_90a has.

  bool HasDependentLaunch() const { return capability >= 90; }
  // No such GPU has run the tests, so it must pass a check at start-up.
  bool IsUntried() const { return capability > 90; }
};

inline constexpr int kPortableCapability = 86;  // Every supported GPU has all that this one has.

// The GPU as the kernels are to see it, which may be as an older one. Throws Error for a capability that it lacks.
Gpu DispatchAs(const Gpu& real, std::optional<int> capability);

// A kernel that starts early gets whichever multiprocessors come free first, and its blocks would crowd onto those. So
// it asks for more shared memory than is `needed`: enough that none can hold more than its share of them.
size_t SpreadSharedBytes(const Gpu& gpu, int blocks, size_t needed);

// How a GEMM turns a matrix's codes into BF16 operands. All use only what Ampere has, and so serve every GPU.
enum class Dequantizer : uint8_t {
  kBf16,
  kF16,
  kFp8,       // In blocks whose sides are multiples of 64.
  kFp4,       // With an FP8 scale for 16 inputs.
  kMxfp4,     // With a power of two for 32 inputs.
  kInt8,      // With a 16-bit scale for a whole row, or for 64 inputs times a power of two.
  kInt4,      // The same.
  kInt4By32,  // With a 16-bit scale for 32 inputs.
  // Anything else. These look up each weight's scale, at several times the arithmetic.
  kTabled,
  kTransposed,  // Where scales vary from input to input because the source is transposed.
};

Dequantizer ChooseDequantizer(const MatrixShape& shape);
const char* DequantizerName(Dequantizer dequantizer);

// Some dequantizers split a weight into two terms. That takes more registers than the others have at full occupancy, so
// the skinny kernels have a variant for them.
WINNOW_PORTABLE constexpr bool SplitsWeights(Dequantizer dequantizer) {
  return dequantizer == Dequantizer::kF16 || dequantizer == Dequantizer::kTabled ||
         dequantizer == Dequantizer::kTransposed;
}

// Units of 4-bit codes are so small that kernels take two at a time.
WINNOW_PORTABLE constexpr int UnitsTogether(Dequantizer dequantizer) {
  return dequantizer == Dequantizer::kFp4 || dequantizer == Dequantizer::kMxfp4 || dequantizer == Dequantizer::kInt4 ||
                 dequantizer == Dequantizer::kInt4By32
             ? 2
             : 1;
}

// Into how many runs of columns a matrix's sums are split: 1, 2, 4 or 8. `matrices` of them are read at a time.
int ChooseSplits(const MatrixShape& shape, int matrices);

// The router's matrix is too small to fill a GPU, so it is cut into slices of columns that separate blocks sum.
int ChooseRouterSlices(int cols);

enum class GemmKind : uint8_t {
  kSkinny,
  kSm80,
  kSm80LargeM,  // It rounds scaled weights.
  kSmallM,      // On Hopper.
  kLargeM,      // On Hopper. It rounds them too.
};

struct GemmKernel {
  GemmKind kind = GemmKind::kSkinny;
  int rows = kMmaRows;   // That one block or job multiplies.
  bool split_k = false;  // Each split has its own blocks or jobs, and the next kernel adds their sums.

  bool IsSkinny() const { return kind == GemmKind::kSkinny; }
  int Tiles() const;  // That one block or job makes, unless it is skinny.
};

// One GEMM of a launch.
struct GemmSize {
  int tiles = 0;
  int units = 0;
  int unit_bytes = 0;
  int splits = 1;
  int batches = 1;
  Dequantizer dequantizer = Dequantizer::kBf16;
};

// What a GEMM's sums take, under split-K.
size_t PartialSumFloats(const GemmSize& size, int rows);

// For the GEMMs of one launch. `room` is for their sums.
GemmKernel ChooseGemm(const Gpu& gpu, int rows, std::span<const GemmSize> sizes, size_t room);

// The tiles that a warp of the skinny kernel holds. Two that fit into one's ring share the cost of their activations,
// but that must leave enough blocks.
int ChooseWarpTiles(const Gpu& gpu, const GemmSize& size, int groups);

// A narrow expert's down GEMM has tiles that just fill a warp's ring. A warp then takes so many of them one after
// another, with the same activations. 1 for any other GEMM.
int ChooseTilesInTurn(const Gpu& gpu, const GemmSize& size, int groups);

// How many passes of the skinny kernel's epilogue get ready early. Their shared memory must not cost a resident block.
int ChooseEarlyPasses(const Gpu& gpu, int blocks, size_t ring_bytes);

// Whether one kernel makes the experts' down GEMMs and their weighted sum. It gives each GEMM to a single warp,
// which suits those that are few and short. Others stream better as a GEMM of their own.
bool FusesDown(int rows, const GemmSize& down);

// For the routed experts' GEMMs, of `choices` rows in all. Its rows are the size of their groups. `lean_codes`: the
// routed experts are quantised, and no expert's dequantizer SplitsWeights.
GemmKernel ChooseExpertGemm(const Gpu& gpu, int rows, int choices, const MatrixShape& down, bool lean_codes);

// The same where the experts may take Hopper's FP8 tensor cores, if they should.
std::optional<GemmKernel> ChooseFp8ExpertGemm(int rows, int choices, int experts);

// The kernel for the fewest rows, other than the skinny one.
GemmKernel SmallestTiledKernel(const Gpu& gpu);

// Whether a pass of so many rows takes those kernels of Hopper's whose results may depend on the other rows.
bool SuitsWarpgroups(const Gpu& gpu, int rows);

// The rows in a job of this GPU's large-M kernel. The matrices make `row_jobs` jobs of any one run of rows.
int ChooseLargeMRows(const Gpu& gpu, int rows, int row_jobs);

// How many of a launch's `jobs` a block claims at a time: a divisor of `neighbours`, so many of which have the same
// rows.
int ChooseRunJobs(const Gpu& gpu, int units, int jobs, int neighbours);

// A stage holds one or two units' columns of a job's rows and weights.
struct JobRing {
  int input_bytes = 0;
  int code_bytes = 0;   // For each tile.
  int stage_bytes = 0;  // Without the records, for large-M jobs.
  int stages = 0;
  size_t shared_bytes = 0;
};

JobRing ChooseLargeMRing(const Gpu& gpu, int job_rows, int unit_bytes);
JobRing ChooseSmallMRing(const Gpu& gpu, const GemmKernel& kernel, std::span<const GemmSize> sizes);

// What tensor cores that have the format may round a large GEMM's inputs to: BF16, FP8 or FP4.
WeightFormat InputFormat(const MatrixShape& shape);

// Those of the three in which a GPU's library is to be used.
struct LibraryFormats {
  bool bf16 = false;
  bool fp8 = false;
  bool fp4 = false;

  bool Any() const { return bf16 || fp8 || fp4; }
  std::optional<WeightFormat> For(WeightFormat input_format) const;
};

LibraryFormats ChooseLibraryFormats(const Gpu& gpu, const Workload& workload);

// A library needs the weights copied into its own layout, which only so many rows for each matrix repay.
int LeastLibraryRows(const Gpu& gpu, WeightFormat format);

// `rows` is the total over the `matrices`.
bool SuitsLibrary(const Gpu& gpu, WeightFormat format, const GemmSize& size, int rows, int matrices);

struct MlaConfig {
  int head_tiles = 1;  // Of kMmaRows heads, in one block.
  bool split = false;  // Each split has its own block, and the next kernel combines them.
  int stages = 2;      // Tiles of keys in shared memory.
  size_t shared_bytes = 0;
};

// The most rows that attention will split. It bounds the workspace.
int MaxSplitRows(int heads);

// Throws Error if the selection is too long for this GPU.
MlaConfig ChooseMla(const Gpu& gpu, int rows, int heads, int top_k);

// Many rows are attended to in query tiles, of at most so many. 0 where another kernel serves. The order of a row's
// sums depends on its query tile, so the width is a power of two that all such passes share: chunks of a prompt then
// agree.
int ChooseQueryTileRows(const Gpu& gpu, int rows, int heads, int top_k);

// Whether the indexer scores tiles of rows on FP8 tensor cores, in a pass of so many rows. A tile has room for
// 32 heads at least, so it would be mostly wasted on few.
bool ScoresInTiles(const Gpu& gpu, int pass_rows, int heads);

struct MlaDecodeConfig {
  int block_heads = 0;
  bool whole_runs = false;  // A block combines a run of splits, or else takes one.
};

// Hopper's kernel for many heads. It serves all passes of up to kMaxExactRows rows, or none.
std::optional<MlaDecodeConfig> ChooseMlaDecode(const Gpu& gpu, int rows, int heads, int top_k, int context_ranks = 1);

struct GqaKernel {
  int query_tile_rows = 1;  // The most in one block.
  int group_parts = 1;      // The blocks that it takes to hold a group of query heads.
  bool split = false;       // Blocks share out a query tile's splits, and the next kernel combines them.
  int blocks = 1;           // If split, those that share them. Otherwise, in all.
  size_t shared_bytes = 0;
};

// The most rows that GQA will split. It bounds the workspace.
int MaxGqaSplitRows(int heads);

GqaKernel ChooseGqa(const Gpu& gpu, int rows, int heads, const KvCache& cache);

}  // namespace winnow::cuda
