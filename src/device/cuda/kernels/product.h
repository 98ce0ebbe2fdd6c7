#pragma once

#include <cstdint>
#include <span>

#include "device/cuda/fp4_library.h"
#include "device/cuda/matrix_layout.h"
#include "device/cuda/queue.h"
#include "device/cuda/routing.h"
#include "device/tensors.h"

// Matrix products, described as data. One launch runs several, of any formats, each with its own ending.
namespace winnow::cuda {

struct ProductInput {
  Normed x;  // Without `squares`, the values are used as they are.
  int row_stride = 0;
  int batch_stride = 0;
  const int32_t* index = nullptr;  // [rows] Null means 0, 1, 2...
};

enum class Epilogue : uint8_t {
  kFloat,
  kBf16,
  kGated,   // silu(gate) * up, as BF16.
  kHidden,  // See StoreHidden.
};

struct ProductOutput {
  Epilogue epilogue = Epilogue::kFloat;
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
  int32_t* count = nullptr;   // Of the groups. Only LaunchGroupPairs writes it.
};

struct Product {
  PackedMatrix weights;
  int splits = 1;
  int rows = 0;
  int batches = 1;  // Batch b takes matrix b, and its own part of each row.
  ProductInput input;
  ProductOutput output;

  // With groups, each takes its expert's matrix. Pair p reads row p / pairs_per_input_row, and writes row p.
  ExpertGroups groups;
  int pairs_per_input_row = 1;

  // It neither reads what the kernel before it writes, nor writes what that one reads, so it need not wait.
  bool independent = false;
  bool follows_routing = false;  // The kernel before it writes the groups.
  bool releases_early = false;   // The kernel after it reads only weights until it has waited. See Queue.
  bool on_fp4_cores = false;
};

void LaunchProducts(Queue& queue, const ProductKernel& kernel, std::span<const Product> products);

// For products of the same rows, of which only one may have groups and only one input may be normed. `row_scales` has
// room for a float a row, and `claimed_jobs` is zero before and after.
void LaunchWarpgroupProducts(Queue& queue, std::span<const Product> products, float* row_scales,
                             unsigned* claimed_jobs);

// Rounds the activations to NVFP4, with a scale of their own for each row. `memory` is Workspace::fp4_memory.
void LaunchFp4Product(Queue& queue, const Fp4Library& library, std::byte* memory, const Product& product);

// The tiles that a warp of a narrow kernel holds. Those of 4-bit codes are so small that two fit into one's ring, where
// they share the cost of their activations.
WINNOW_PORTABLE int WarpTiles(const PackedMatrix& weights, int row_tiles) {
  return row_tiles > 1 || (BitsPerWeight(weights.format) == 4 && !weights.HasTable()) ? 2 : 1;
}

// What a kernel gets: the products, and the blocks that belong to each.
struct ProductList {
  static constexpr int kCapacity = 4;

  struct Entry {
    Product product;
    int first_block = 0;
    int tile_blocks = 0;  // Blocks for one group of rows and one batch.
    int groups = 0;
  };

  Entry entries[kCapacity];
  int count = 0;
  int blocks = 0;

  // For narrow products.
  int staged_rows = 0;  // In each warp's ring.
  unsigned shared_bytes = 0;
};

ProductList ListProducts(const ProductKernel& kernel, std::span<const Product> products);

void LaunchWideProducts(Queue& queue, const ProductKernel& kernel, const ProductList& list);

}  // namespace winnow::cuda
