#include <algorithm>

#include "device/cuda/kernels/narrow_product.cuh"

namespace winnow::cuda {
namespace {

template <Decoders kSet, int kRowTiles>
__global__ __launch_bounds__(kNarrowWarps* kWarpSize,
                             kSet == Decoders::kLean
                                 ? (kRowTiles == 1 ? 4 : 2)
                                 : 2) void NarrowProductKernel(const __grid_constant__ ProductList list) {
  RunNarrowBlock<kSet, kRowTiles>(list, blockIdx.x);
}

}  // namespace

ProductList ListProducts(const ProductKernel& kernel, std::span<const Product> products) {
  ProductList list;
  int extra_bytes = 0;
  for (const Product& product : products) {
    const int block_tiles = kernel.wide
                                ? kernel.warps * kernel.tiles
                                : kNarrowWarps / product.splits * WarpTiles(product.weights, kernel.rows / kMmaRows);
    const int tile_blocks = CeilDiv(product.weights.tiles, block_tiles);
    const int groups = product.groups.expert != nullptr ? product.groups.capacity : CeilDiv(product.rows, kernel.rows);
    list.entries[list.count++] = {product, list.blocks, tile_blocks, groups};
    list.blocks += tile_blocks * product.batches * groups;
    if (kernel.rows != kMmaRows) continue;
    list.staged_rows = std::clamp(product.rows, list.staged_rows, kMmaRows);
    if (WarpTiles(product.weights, 1) > 1) extra_bytes = kSecondRecordsBytes;
  }
  list.shared_bytes =
      list.count > 0 ? (NarrowWarpBytes(kernel.tiles, list.staged_rows) + extra_bytes) * kNarrowWarps : 0;
  return list;
}

void LaunchProducts(Queue& queue, const ProductKernel& kernel, std::span<const Product> products) {
  if (kernel.wide) return LaunchWideProducts(queue, kernel, ListProducts(kernel, products));
  const bool lean =
      std::ranges::none_of(products, [](const Product& product) { return SplitsWeights(product.weights.decoder); });
  const ProductList list = ListProducts(lean ? kernel : kNarrowest, products);
  const auto narrow = !lean               ? NarrowProductKernel<Decoders::kAll, 1>
                      : kernel.rows == 8  ? NarrowProductKernel<Decoders::kLean, 1>
                      : kernel.rows == 16 ? NarrowProductKernel<Decoders::kLean, 2>
                                          : NarrowProductKernel<Decoders::kLean, 4>;
  queue.Launch(
      narrow,
      {dim3(list.blocks), kNarrowWarps * kWarpSize, SpreadSharedBytes(queue.gpu(), list.blocks, list.shared_bytes)},
      list);
}

}  // namespace winnow::cuda
