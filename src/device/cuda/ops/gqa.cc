#include "device/cuda/kernels/gqa/gqa.h"

#include <vector>

#include "device/cuda/ops/gemms.h"
#include "device/cuda/ops/ops.h"

namespace winnow::cuda {

void Launch(Queue& queue, const Workspace& space, const PrepareGroupedOp& op) {
  const int query_width = op.weights.q.matrix.shape.rows;
  const int kv_width = op.cache.heads * op.cache.head_dim;
  std::vector<Product> products;
  const auto add = [&](const BiasedMatrix& weights, int first_col) {
    const ProductOutput to = To(space.grouped_projections + first_col, query_width + 2 * kv_width);
    products.push_back(Linear(weights.matrix, op.rows.count, From(op.x), to));
  };
  if (op.queries != nullptr) add(op.weights.q, 0);
  if (op.writes_cache) {
    add(op.weights.k, query_width);
    add(op.weights.v, query_width + kv_width);
  }
  Launch(queue, space, products);
  LaunchFinishGrouped(queue, op, space.grouped_projections);
}

void Launch(Queue& queue, const Workspace& space, const AttendGroupedOp& op) {
  const GroupedKernel kernel = ChooseGroupedAttention(queue.gpu(), op.rows.count, op.heads, op.cache);
  auto* const norms = reinterpret_cast<float2*>(space.grouped_norms);
  LaunchGroupedAttention(queue, {op, kernel, space.grouped_sums, norms, space.bands, space.band_counters});
}

}  // namespace winnow::cuda
