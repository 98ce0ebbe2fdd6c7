#include "model/shard.h"

#include <algorithm>

#include "device/tensors.h"

namespace winnow {

Range Shard::Slice(int total) const {
  const int part = RoundUp(CeilDiv(total, ranks), kColumnStep);
  return {rank * part, std::min(part, total - rank * part)};
}

Range Shard::Heads(int heads) const { return {rank * heads / ranks, CeilDiv(heads, ranks)}; }

std::optional<Range> Shard::SliceByHeads(int total, int heads) const {
  if (ranks == 1) return std::nullopt;
  const Range held = Heads(heads);
  return Range{held.first * (total / heads), held.count * (total / heads)};
}

void Shard::SliceWidth(MlpModules& mlp) const {
  if (ranks > 1) mlp.gate.row_slice = mlp.up.row_slice = mlp.down.col_slice = Slice(mlp.gate.rows);
}

OuterModules Shard::Outer(const Architecture& config) const {
  OuterModules modules = DescribeOuter(config);
  if (ranks > 1) modules.head.row_slice = Slice(config.vocabulary);
  return modules;
}

DraftModules Shard::Draft(const Architecture& config) const {
  DraftModules modules = DescribeDraft(config);
  if (ranks > 1) modules.join.col_slice = Slice(modules.join.cols);
  return modules;
}

}  // namespace winnow
