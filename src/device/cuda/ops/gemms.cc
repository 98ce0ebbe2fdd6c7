#include "device/cuda/ops/gemms.h"

#include <algorithm>

namespace winnow::cuda {

Product Unsplit(const Matrix& matrix, int rows, const ProductInput& input, const ProductOutput& output) {
  const bool on_fp4_cores = matrix.shape.count == 1 && SuitsFp4Cores(matrix.shape, rows);
  return {.weights = Packed(matrix), .rows = rows, .input = input, .output = output, .on_fp4_cores = on_fp4_cores};
}

Product Linear(const Matrix& matrix, int rows, const ProductInput& input, const ProductOutput& output) {
  Product product = Unsplit(matrix, rows, input, output);
  product.splits = ChooseSplits(matrix.shape, 1);
  return product;
}

Product PerHead(const Matrix& matrices, int rows, const ProductInput& input, const ProductOutput& output) {
  Product product = Unsplit(matrices, rows, input, output);
  product.batches = matrices.shape.count;
  product.splits = ChooseSplits(matrices.shape, matrices.shape.count);
  return product;
}

ProductKernel Choose(const Gpu& gpu, const Workspace& space, const std::vector<Product>& products) {
  std::vector<ProductSize> sizes(products.size());
  std::ranges::transform(products, sizes.begin(), &Product::Size);
  return ChooseProduct(gpu, products.empty() ? 0 : products.front().rows, sizes, space.partial_floats);
}

void Launch(Queue& queue, const Workspace& space, const ProductKernel& kernel, std::vector<Product> products) {
  const auto on_fp4_cores = [&](const Product& product) {
    return product.on_fp4_cores && space.fp4_library != nullptr;
  };
  for (const Product& product : products) {
    if (on_fp4_cores(product)) LaunchFp4Product(queue, *space.fp4_library, space.fp4_memory, product);
  }
  std::erase_if(products, on_fp4_cores);
  LaunchProducts(queue, kernel, products, {space.row_scales, space.finished_blocks, space.partial_sums});
}

void Launch(Queue& queue, const Workspace& space, const std::vector<Product>& products) {
  Launch(queue, space, Choose(queue.gpu(), space, products), products);
}

}  // namespace winnow::cuda
