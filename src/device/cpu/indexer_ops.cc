#include <algorithm>
#include <array>
#include <numeric>

#include "device/cpu/gemm_kernels.h"
#include "device/cpu/ops.h"

namespace winnow::cpu {
namespace {

// How many positions a row chooses among.
int CandidateCount(const Rows& rows, int row) { return rows.slot[row] < 0 ? 0 : rows.position[row] + 1; }

int MostCandidates(const Rows& rows) {
  int most = 0;
  for (int row = 0; row < rows.count; ++row) most = std::max(most, CandidateCount(rows, row));
  return most;
}

void SpreadHeads(const IndexQueries& queries, int row, IndexHeads& out) {
  static const auto kValues = [] {
    std::array<float, 256> values{};
    for (size_t code = 0; code < values.size(); ++code) values[code] = ToFloat(Fp8{static_cast<uint8_t>(code)});
    return values;
  }();
  out = {.heads = queries.heads};
  for (int head = 0; head < queries.heads; ++head) {
    const int64_t at = int64_t{row} * queries.heads + head;
    const Fp8* codes = Line(queries.values, at, kIndexDim);
    for (int i = 0; i < kIndexDim; ++i) out.values[i][head] = kValues[codes[i].bits];
    out.weights[head] = queries.weights[at];
  }
}

}  // namespace

void Execute(Context& context, const ScoreKeysOp& op) {
  constexpr int kKeysPerTask = 16 * kPageTokens;
  const int most = MostCandidates(op.rows);
  if (most <= op.top_k) return;
  WINNOW_CHECK(most <= op.stride && op.queries.heads <= kMaxIndexHeads);

  const int parts = CeilDiv(most, kKeysPerTask);
  const int64_t cycles = int64_t{4} * op.queries.heads * std::min(most, kKeysPerTask);
  context.pool.For(op.rows.count * parts, cycles, [&](int task, int /*thread*/) {
    const int row = task / parts;
    const int first = task % parts * kKeysPerTask;
    const int count = CandidateCount(op.rows, row);
    if (count <= op.top_k || first >= count) return;
    IndexHeads queries;
    SpreadHeads(op.queries, row, queries);
    for (int s = first; s < std::min(count, first + kKeysPerTask); s += kPageTokens) {
      const IndexPage& page = op.cache[op.page_table.Locate(op.rows.slot[row], s) / kPageTokens];
      ScorePage(queries, page, std::min(kPageTokens, count - s), Line(op.scores, row, op.stride) + s);
    }
  });
}

void Execute(Context& context, const SelectKeysOp& op) {
  const auto list_of = context.CandidateLists(op.top_k);
  context.pool.For(op.rows.count, int64_t{2} * MostCandidates(op.rows), [&](int row, int thread) {
    int32_t* selection = Line(op.selection, row, op.top_k);
    int count = CandidateCount(op.rows, row);
    if (count <= op.top_k) {
      std::iota(selection, selection + count, 0);
    } else {
      Candidates best = list_of(thread);
      best.AssignLargest(Line(op.scores, row, op.stride), count, op.top_k);
      count = best.size();
      std::copy_n(best.ids(), count, selection);
    }
    std::fill(selection + count, selection + op.top_k, -1);
  });
}

}  // namespace winnow::cpu
