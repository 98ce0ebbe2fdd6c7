#include "device/cuda/kernels/gqa/gqa.h"

#include <vector>

#include "device/cuda/ops/gemms.h"
#include "device/cuda/ops/ops.h"

namespace winnow::cuda {

void Launch(Stream& stream, const Workspace& space, const PrepareGqaOp& op) {
  const int query_width = op.weights.q.matrix.shape.rows;
  const int kv_width = op.cache.heads * op.cache.head_dim;
  std::vector<Gemm> gemms;
  const auto add = [&](const BiasedMatrix& weights, int first_col) {
    const GemmOutput to = To(space.gqa_projections + first_col, query_width + 2 * kv_width);
    gemms.push_back(Linear(weights.matrix, op.rows.count, From(op.x), to));
  };
  if (op.queries != nullptr) add(op.weights.q, 0);
  if (op.writes_cache) {
    add(op.weights.k, query_width);
    add(op.weights.v, query_width + kv_width);
  }
  Launch(stream, space, gemms);
  LaunchFinishGqaProjections(stream, op, space.gqa_projections);
}

void Launch(Stream& stream, const Workspace& space, const GqaOp& op) {
  const GqaKernel kernel = ChooseGqa(stream.gpu(), op.rows.count, op.heads, op.cache);
  auto* const norms = reinterpret_cast<float2*>(space.gqa_norms);
  LaunchGqa(stream, {op, kernel, space.gqa_sums, norms, space.query_tiles, space.query_tile_counters});
}

}  // namespace winnow::cuda
