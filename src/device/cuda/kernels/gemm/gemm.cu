#include <algorithm>

#include "device/cuda/kernels/gemm/skinny.cuh"

namespace winnow::cuda {
namespace {

template <Decoders kSet>
__global__ __launch_bounds__(kNarrowWarps* kWarpSize, kSet == Decoders::kLean ? 4 : 2) void NarrowProductKernel(
    const __grid_constant__ ProductList list) {
  RunNarrowBlock<kSet>(list, blockIdx.x);
}

void LaunchNarrowProducts(Queue& queue, const ProductList& list) {
  const bool lean = std::all_of(list.entries, list.entries + list.count, [](const ProductList::Entry& entry) {
    return !SplitsWeights(entry.product.weights.decoder);
  });
  const size_t shared_bytes = SpreadSharedBytes(queue.gpu(), list.blocks, list.shared_bytes);
  queue.Launch(lean ? NarrowProductKernel<Decoders::kLean> : NarrowProductKernel<Decoders::kAll>,
               {dim3(list.blocks), kNarrowWarps * kWarpSize, shared_bytes}, list);
}

ProductList::Opening OpeningOf(const Product& product) {
  const PackedMatrix& weights = product.weights;
  const bool in_order = product.groups.expert == nullptr && product.rows <= kMmaRows && product.warp_tiles == 1 &&
                        weights.units == weights.tile_stride && weights.units % product.splits == 0 &&
                        weights.tiles * product.splits % kNarrowWarps == 0;
  const unsigned unit_chunks = UnitBytes(weights.format) / sizeof(uint4);
  if (!in_order || (weights.HasTable() && BitsPerWeight(weights.format) < 8)) return {};
  return {reinterpret_cast<const uint4*>(weights.codes), product.RunUnits() * unit_chunks,
          std::min(product.RunUnits(), RingStages(UnitBytes(weights.format))) * unit_chunks};
}

ProductList ListNarrowProducts(const Gpu& gpu, std::span<const Product> products) {
  ProductList list;
  int extra_bytes = 0;
  for (Product product : products) {
    product.warp_tiles = ChooseWarpTiles(gpu, product.Size(), product.Groups(kMmaRows));
    // A kernel that starts early has time enough.
    if (!gpu.HasDependentLaunch()) list.openings[list.count] = OpeningOf(product);
    list.Add(product, CeilDiv(product.weights.tiles, kNarrowWarps / product.splits * product.warp_tiles), kMmaRows);
    list.staged_rows = std::clamp(product.rows, list.staged_rows, kMmaRows);
    if (product.warp_tiles > 1) extra_bytes = kSecondRecordsBytes;
    list.shared_bytes = (NarrowWarpBytes(list.staged_rows) + extra_bytes) * kNarrowWarps;
  }
  return list;
}

}  // namespace

ProductList ListProducts(const Gpu& gpu, const ProductKernel& kernel, std::span<const Product> products,
                         float* partial_sums) {
  if (kernel.IsNarrow()) return ListNarrowProducts(gpu, products);
  ProductList list;
  for (Product product : products) {
    // A large pass need not keep the order of sums, and the totals would take room from the ring.
    if (kernel.kind == ProductKind::kShortJobs && product.rows > kMaxExactRows) product.splits = 1;
    if (kernel.apart) {
      product.parts = CeilDiv(product.weights.units, product.RunUnits());
      product.partial_sums = partial_sums;
      partial_sums += PartialSumFloats(product.Size(), product.rows);
    }
    const int tile_blocks = CeilDiv(product.weights.tiles, kernel.Tiles());
    if (kernel.kind == ProductKind::kShortJobs) {
      const int jobs = tile_blocks * product.batches * product.Groups(kernel.rows);
      product.run_jobs = ChooseRunJobs(gpu, product.weights.units, jobs, tile_blocks);
    }
    list.Add(product, tile_blocks / product.run_jobs * product.parts, kernel.rows);
  }
  return list;
}

void LaunchProducts(Queue& queue, const ProductKernel& kernel, std::vector<Product> products,
                    const ProductSpace& space) {
  if (products.empty()) return;
  if (!kernel.IsNarrow() && !kernel.apart && products.front().input.x.squares != nullptr) {
    LaunchRowScales(queue, products.front(), space.row_scales);
    for (Product& product : products) product.row_scales = space.row_scales;
  }
  if (kernel.kind == ProductKind::kLongJobs) return LaunchLongJobs(queue, products, space.claimed_jobs);
  const ProductList list = ListProducts(queue.gpu(), kernel, products, space.partial_sums);
  if (kernel.IsNarrow()) return LaunchNarrowProducts(queue, list);
  if (kernel.kind == ProductKind::kWide) LaunchWideProducts(queue, kernel, list);
  if (kernel.kind == ProductKind::kShortJobs) LaunchShortJobs(queue, kernel, list, space.claimed_jobs);
  if (kernel.apart) LaunchAddParts(queue, list);
}

}  // namespace winnow::cuda
