#include <algorithm>

#include "device/cuda/kernels/narrow_product.cuh"

namespace winnow::cuda {
namespace {

template <int kTiles, int kRowTiles>
__global__ __launch_bounds__(kNarrowWarps* kWarpSize,
                             4 / kTiles) void NarrowProductKernel(const __grid_constant__ ProductList list) {
  RunNarrowBlock<kTiles, kRowTiles>(list, blockIdx.x);
}

}  // namespace

ProductList ListProducts(const ProductKernel& kernel, std::span<const Product> products) {
  ProductList list;
  for (const Product& product : products) {
    const int block_tiles = kernel.wide ? kWideTiles : kNarrowWarps / product.splits * kernel.tiles;
    const int tile_blocks = CeilDiv(product.weights.tiles, block_tiles);
    const int groups = product.groups.expert != nullptr ? product.groups.capacity : CeilDiv(product.rows, kernel.rows);
    list.entries[list.count++] = {product, list.blocks, tile_blocks, groups};
    list.blocks += tile_blocks * product.batches * groups;
    if (kernel.rows == kMmaRows) list.staged_rows = std::clamp(product.rows, list.staged_rows, kMmaRows);
  }
  list.shared_bytes = list.count > 0 ? NarrowWarpBytes(kernel.tiles, list.staged_rows) * kNarrowWarps : 0;
  return list;
}

void LaunchProducts(Queue& queue, const ProductKernel& kernel, std::span<const Product> products) {
  const ProductList list = ListProducts(kernel, products);
  if (kernel.wide) return LaunchWideProducts(queue, list);
  const auto narrow = kernel.rows == 8    ? NarrowProductKernel<1, 1>
                      : kernel.rows == 16 ? NarrowProductKernel<2, 2>
                                          : NarrowProductKernel<2, 4>;
  queue.Launch(
      narrow,
      {dim3(list.blocks), kNarrowWarps * kWarpSize, SpreadSharedBytes(queue.gpu(), list.blocks, list.shared_bytes)},
      list);
}

}  // namespace winnow::cuda
