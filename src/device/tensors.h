#pragma once

#include <cstddef>
#include <cstdint>

#include "base/numeric.h"
#include "checkpoint/encoding.h"

// What operations read and write. These are views: pointers are device addresses, aligned to 16 bytes where they point
// to activations or caches, and arrays are dense and row-major.
namespace winnow {

// Sizes that all DSA models share.
inline constexpr int kLatentDim = 512;
inline constexpr int kRopeDim = 64;
inline constexpr int kKeyDim = kLatentDim + kRopeDim;
inline constexpr int kIndexDim = 128;

// Limits on the sizes that vary.
inline constexpr int kMaxIndexHeads = 64;
inline constexpr int kMaxExperts = 512;
inline constexpr int kMaxExpertsPerToken = 15;
inline constexpr int kMaxExpertGroups = 32;
inline constexpr int kColumnStep = 64;  // Every matrix has a multiple of this many columns.

inline constexpr int kPageTokens = 64;
inline constexpr int kNormTile = 16;

// An operation on at most this many rows gives each the same bits, whatever the other rows are and however many. In a
// larger one a GPU may use kernels that round differently, though always in the same way for the same rows. The CPU
// has no such limit.
inline constexpr int kMaxExactRows = 256;

// Rows are sliced at multiples of this, so that every slice of every array stays aligned to 16 bytes.
inline constexpr int kRowStep = 4;

// The rows in each of so many shares, of which the last may be short.
constexpr int RowShare(int rows, int shares) { return RoundUp(CeilDiv(rows, shares), kRowStep); }

// `count` matrices of one shape: one for each head or expert, or just one.
struct MatrixShape {
  Encoding encoding;
  int rows = 0;  // Outputs. A gated matrix counts its gate rows and its up rows.
  int cols = 0;  // Inputs.
  int count = 1;
  bool gated = false;
  bool transposed = false;        // Its source is W[input, output], and the encoding describes that.
  bool quantized_inputs = false;  // Large GEMMs may round their inputs to its format, if the Workload has that.

  bool operator==(const MatrixShape&) const = default;
};

// Weights in the layout of the device that wrote them.
struct Matrix {
  MatrixShape shape;
  std::byte* data = nullptr;  // Device::MatrixBytes(shape) bytes, aligned to 256.
  int offloaded = -1;         // For experts that are in host memory instead, their index there. See OffloadSetup.

  bool IsAbsent() const { return data == nullptr && offloaded < 0; }
};

// The tokens of one pass. A row whose slot is negative is dead: it writes no cache and reaches no routed expert, and
// its other inputs and outputs may hold anything, NaN included. A sequence's rows have consecutive positions.
struct Rows {
  int count = 0;
  int32_t* slot = nullptr;      // [count] The sequence.
  int32_t* position = nullptr;  // [count]
  int32_t* token = nullptr;     // [count]
};

// RMSNorm's output with the division left to the reader, so that the kernel that makes x can write it tile by tile:
//   RMS(x; w) = values / sqrt(sum(squares) / width + epsilon)
struct Normed {
  Bf16* values = nullptr;    // [rows, width] x * w
  float* squares = nullptr;  // [rows, width / kNormTile] The sum of x^2 over each tile.
  int width = 0;
  float epsilon = 0;
};

// The residual stream. Whatever changes it rounds it to BF16, then norms the rounded values for its next reader.
struct Hidden {
  Bf16* residual = nullptr;  // [rows, normed.width]
  Normed normed;             // Without `values`, nothing is added or normed.

  // Where one rank leaves its part of a sum.
  static Hidden Partial(Bf16* values, int width) { return {.residual = values, .normed = {.width = width}}; }
};

// One table serves the latent and indexer caches of every layer.
struct PageTable {
  const int32_t* pages = nullptr;  // [slots, stride] Entries past a sequence's rows are stale.
  int stride = 0;

  WINNOW_PORTABLE int Page(int slot, int index) const { return pages[int64_t{slot} * stride + index]; }

  // The token's index in a cache: page * kPageTokens + offset.
  WINNOW_PORTABLE int64_t Locate(int slot, int position) const {
    return int64_t{Page(slot, position / kPageTokens)} * kPageTokens + position % kPageTokens;
  }
};

// Under decode context parallelism, so many ranks take turns to hold kPageTokens of a sequence. A rank numbers the keys
// that it holds from 0, and to its page table and its kernels those numbers are the positions.
struct ContextShard {
  int rank = 0;
  int ranks = 1;

  WINNOW_PORTABLE bool Holds(int position) const { return ranks == 1 || position / kPageTokens % ranks == rank; }

  // How many of the positions below `end` it holds. For one that it holds, that is its number.
  WINNOW_PORTABLE int Count(int end) const {
    if (ranks == 1) return end;
    const int rounds = end / (ranks * kPageTokens);
    const int rest = end - (rounds * ranks + rank) * kPageTokens;
    return rounds * kPageTokens + (rest < 0 ? 0 : rest < kPageTokens ? rest : kPageTokens);
  }

  WINNOW_PORTABLE int Position(int number) const {
    return (number / kPageTokens * ranks + rank) * kPageTokens + number % kPageTokens;
  }
};

// A part of a layer's KV cache.
struct CacheArray {
  std::byte* pages = nullptr;  // [pages, page_bytes]
  size_t page_bytes = 0;       // A multiple of 16.
};

// How a cache holds its values. In FP8 each token brings its own scales, so that no range of values is lost, and
// readers take a value as code * scale, which is exact in BF16. They take the NaN code for a number, so a value that is
// not finite shows in its scale instead.
enum class CacheFormat : uint8_t { kBf16, kFp8 };

inline constexpr int kKeyScaleDims = 128;

// The layout of vLLM's and FlashMLA's fp8_ds_mla. Each scale is an Fp8Scale.
struct Fp8Key {
  Fp8 latent[kLatentDim];
  float scales[kLatentDim / kKeyScaleDims];
  Bf16 rope[kRopeDim];
};

// The least power of two that brings `peak`, the largest magnitude among some values, within FP8. Such a scale costs a
// float format no precision, and a reader multiplies by it exactly. NaN if the peak is not finite.
WINNOW_PORTABLE float Fp8Scale(float peak) {
  const auto bits = std::bit_cast<uint32_t>(peak / kFp8Max) & 0x7FFFFFFFU;
  if (bits >= 0x7F800000U) return std::bit_cast<float>(0x7FC00000U);
  return bits == 0 ? 0x1p-126F : std::bit_cast<float>((bits + 0x7FFFFFU) & 0x7F800000U);
}

WINNOW_PORTABLE constexpr size_t LatentKeyBytes(CacheFormat format) {
  return format == CacheFormat::kFp8 ? sizeof(Fp8Key) : kKeyDim * sizeof(Bf16);
}

// For each token, the normed latent and then the rotated key.
struct LatentCache {
  std::byte* keys = nullptr;  // [pages * kPageTokens, LatentKeyBytes(format)]
  CacheFormat format = CacheFormat::kBf16;

  WINNOW_PORTABLE std::byte* Key(int64_t token) const { return keys + token * LatentKeyBytes(format); }
};

struct IndexPage {
  Fp8 keys[kPageTokens][kIndexDim];
  float scales[kPageTokens];
};

// The scale of an indexer vector whose largest magnitude is `peak`.
WINNOW_PORTABLE float IndexScale(float peak) { return Fp8Scale(peak < 1e-4F ? 1e-4F : peak); }

struct IndexQueries {
  int heads = 0;
  Fp8* values = nullptr;     // [rows, heads, kIndexDim]
  float* weights = nullptr;  // [rows, heads] weights_proj(x) * heads^-0.5 * kIndexDim^-0.5 * the query's scale
};

// Pair i of a vector at position p rotates by the angle p * frequencies[i], which is formed in double precision.
struct Rope {
  const double* frequencies = nullptr;  // [kRopeDim / 2] In radians.
  bool interleaved = true;              // Pairs are (2i, 2i + 1), or else (i, i + 32). Each stays in its places.
};

}  // namespace winnow
