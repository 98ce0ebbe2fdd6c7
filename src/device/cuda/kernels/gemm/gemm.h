#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "device/cuda/dispatch.h"
#include "device/cuda/gemm_library.h"
#include "device/cuda/matrix_layout.h"
#include "device/cuda/stream.h"
#include "device/tensors.h"

// GEMMs, described as data. One launch runs several, of any formats, each with its own epilogue.
namespace winnow::cuda {

// Divides by a multiplication. That is exact for a number below 2^24 whose product with the divisor is below 2^40.
class Divisor {
 public:
  Divisor(int value = 1) : value_(value), reciprocal_((uint64_t{1} << 40) / std::max(value, 1) + 1) {}

  WINNOW_PORTABLE int value() const { return value_; }
  WINNOW_PORTABLE int Quotient(unsigned n) const { return static_cast<int>(n * reciprocal_ >> 40); }

 private:
  int value_;
  uint64_t reciprocal_;
};

struct GemmInput {
  Normed x;  // Without `squares`, the values are used as they are.
  int row_stride = 0;
  int batch_stride = 0;
  const int32_t* index = nullptr;  // [rows] Null means 0, 1, 2...
  int lines_per_row = 1;           // More where each pair of an expert's GEMM has its own.
};

// Another size would leave padding in TileStore, which kernels would copy byte by byte.
enum class Epilogue : int16_t {  // NOLINT(performance-enum-size)
  kFloat,
  kBf16,
  kGated,   // silu(gate) * up, as BF16.
  kHidden,  // See HiddenStore.
};

struct GemmOutput {
  Epilogue epilogue = Epilogue::kFloat;
  float limit = 0;  // For kGated. See MlpWeights.
  void* values = nullptr;
  int row_stride = 0;
  int batch_stride = 0;

  // For kHidden, in place of the above.
  Hidden hidden;
  const float* norm = nullptr;
  bool add = false;
};

// Rows grouped by expert, on the device. A pair is row * pairs_per_row + which of the row's choices it is.
struct ExpertGroups {
  int capacity = 0;
  int size = 0;               // The rows that the kernel takes at once.
  int32_t* expert = nullptr;  // [capacity] -1 after the last group.
  int32_t* pairs = nullptr;   // [capacity, size] Padded with -1.
  int32_t* count = nullptr;   // Of the groups. Only LaunchPermute writes it.
};

struct Gemm {
  PackedMatrix weights;
  int splits = 1;
  int rows = 0;
  int batches = 1;  // Batch b takes matrix b, and its own part of each row.
  GemmInput input;
  GemmOutput output;

  // With groups, each takes its expert's matrix. Pair p reads row p / pairs_per_input_row, and writes row p.
  ExpertGroups groups;
  Divisor pairs_per_input_row;

  // It neither reads what the kernel before it writes, nor writes what that one reads, so it need not wait.
  bool independent = false;
  bool follows_routing = false;  // The kernel before it writes the groups.
  bool releases_early = false;   // The kernel after it reads only weights until it has waited. See Stream.
  WeightFormat input_format = WeightFormat::kBf16;  // See InputFormat. Launching may fall back to BF16.

  // In a skinny launch, a GEMM may take the outputs of an earlier one that has the same groups.
  unsigned* made_tiles = nullptr;         // [groups] It counts its own here, from zero.
  const unsigned* input_tiles = nullptr;  // It waits until that one's count has come to `all_input_tiles`.
  unsigned all_input_tiles = 0;

  // Launching fills these in.
  const float* row_scales = nullptr;  // [input rows] 1 / RMS, and the scale of FP8 inputs. Skinny kernels have none.
  bool tiles_in_turn = false;         // See ChooseTilesInTurn.
  int warp_tiles = 1;                 // See ChooseWarpTiles.
  int run_jobs = 1;                   // Small-M jobs that make one block of the list. See ChooseRunJobs.
  int parts = 1;                      // The splits of split-K. Those without a unit do not count.
  float* partial_sums = nullptr;      // Their sums. Null if the GEMM's own kernel ends it.

  bool OnFp8Cores() const { return input_format == WeightFormat::kFp8; }
  WINNOW_PORTABLE int RunUnits() const { return CeilDiv(weights.units, splits); }  // In each split.

  int Groups(int group_rows) const { return groups.expert != nullptr ? groups.capacity : CeilDiv(rows, group_rows); }

  GemmSize Size() const {
    return {weights.tiles, weights.units, UnitBytes(weights.format), splits, batches, weights.dequantizer};
  }
};

// The workspace of GEMMs.
struct GemmSpace {
  float* row_scales = nullptr;       // [rows]
  unsigned* claimed_jobs = nullptr;  // Zero before and after.
  float* partial_sums = nullptr;
  Fp8* fp8_inputs = nullptr;  // For all the different inputs of a launch, with a scale for each of their rows.
  float* fp8_scales = nullptr;
};

// For GEMMs of the same rows. Unless the kernel is skinny, only the last may have groups, and all have the same
// input if it is normed.
void LaunchGemms(Stream& stream, const GemmKernel& kernel, std::vector<Gemm> gemms, const GemmSpace& space);

// Rounds the activations to `format`, with a scale of their own for each row. `memory` is Workspace::library_memory.
void LaunchLibraryGemm(Stream& stream, const GemmLibrary& library, WeightFormat format, std::byte* memory,
                       const Gemm& gemm);

// What a kernel gets: the GEMMs, and the blocks that belong to each.
struct GemmList {
  static constexpr int kCapacity = 4;

  struct Entry {
    Gemm gemm;
    Divisor tile_blocks;  // Blocks for one group of rows and one batch.
    Divisor groups;
    Divisor group_blocks;
  };

  // The warps of most skinny GEMMs take equal runs of codes, one after another. See OpenRing.
  struct Opening {
    const uint4* codes = nullptr;
    unsigned run_chunks = 0;
    unsigned chunks = 0;       // That fill a ring. 0 for other GEMMs.
    unsigned expert_runs = 0;  // Of each matrix, if routing chooses it.
  };

  int first_blocks[kCapacity] = {0, INT32_MAX, INT32_MAX, INT32_MAX};
  int count = 0;
  int blocks = 0;

  // For skinny GEMMs.
  int staged_rows = 0;      // In each warp's ring.
  unsigned ring_bytes = 0;  // Of all the warps.
  int early_passes = 0;
  int paced_blocks = 0;  // So many start early, and fill their rings gently. See StartWeights.
  Opening openings[kCapacity];

  Entry entries[kCapacity];

  size_t SharedBytes() const { return ring_bytes + kEpilogueBytes + early_passes * kEarlyPassBytes; }

  void Add(const Gemm& gemm, int tile_blocks, int block_rows) {
    const int groups = gemm.Groups(block_rows);
    first_blocks[count] = blocks;
    entries[count++] = {gemm, tile_blocks, groups, tile_blocks * gemm.batches};
    blocks += tile_blocks * gemm.batches * groups;
  }
};

// `partial_sums` is for a kernel that sums splits apart.
GemmList ListGemms(const Gpu& gpu, const GemmKernel& kernel, std::span<const Gemm> gemms,
                   float* partial_sums = nullptr);

// The parts of LaunchGemms.
void LaunchSm80Gemms(Stream& stream, const GemmKernel& kernel, const GemmList& list);
void LaunchSm80LargeMGemms(Stream& stream, const GemmKernel& kernel, const GemmList& list);
void LaunchSmallMGemms(Stream& stream, const GemmKernel& kernel, const GemmList& list, unsigned* claimed_jobs);
void LaunchLargeMGemms(Stream& stream, std::vector<Gemm> gemms, unsigned* claimed_jobs);
// Rounds the input to FP8, in the order of the weights' codes. `scales` gets each row's, times its 1 / RMS.
void LaunchQuantizeInput(Stream& stream, const Gemm& gemm, Fp8* codes, float* scales);
void LaunchRowScales(Stream& stream, const Gemm& gemm, float* scales);
void LaunchSplitKReduce(Stream& stream, const GemmList& parts);

}  // namespace winnow::cuda
