#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>

#include "device/cpu/gemm_kernels.h"
#include "device/cpu/ops.h"

namespace winnow::cpu {
namespace {

// How many positions a row chooses among.
int KeyCount(const Rows& rows, int row) { return rows.slot[row] < 0 ? 0 : rows.position[row] + 1; }

int MostKeys(const Rows& rows) {
  int most = 0;
  for (int row = 0; row < rows.count; ++row) most = std::max(most, KeyCount(rows, row));
  return most;
}

void ListCandidates(const SelectKeysOp& op, int row, std::span<const int32_t> selected) {
  const bool is_scored = KeyCount(op.rows, row) > op.top_k;
  float* scores = op.candidates.Scores(row, op.shard.rank);
  int32_t* positions = op.candidates.Positions(row, op.shard.rank);
  std::fill_n(scores, op.candidates.Stride(), -INFINITY);
  std::fill_n(positions, op.candidates.Stride(), -1);
  for (const int32_t number : selected) {
    *scores++ = is_scored ? Line(op.scores, row, op.stride)[number] : 0;
    *positions++ = op.shard.Position(number);
  }
}

// Larger is better: first by score, and then by the lower position.
uint64_t Merit(float score, int32_t position) {
  return uint64_t{OrderedKey(score)} << 32 | ~static_cast<uint32_t>(position);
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
  if (MostKeys(op.rows) <= op.top_k) return;
  const int most = op.shard.Count(MostKeys(op.rows));
  WINNOW_CHECK(most <= op.stride && op.queries.heads <= kMaxIndexHeads);

  const int parts = CeilDiv(most, kKeysPerTask);
  const int64_t cycles = int64_t{4} * op.queries.heads * std::min(most, kKeysPerTask);
  context.pool.For(op.rows.count * parts, cycles, [&](int task, int /*thread*/) {
    const int row = task / parts;
    const int first = task % parts * kKeysPerTask;
    const int count = op.shard.Count(KeyCount(op.rows, row));
    if (KeyCount(op.rows, row) <= op.top_k || first >= count) return;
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
  context.pool.For(op.rows.count, int64_t{2} * MostKeys(op.rows), [&](int row, int thread) {
    int32_t* selection = Line(op.selection, row, op.Width());
    int count = op.Contenders(KeyCount(op.rows, row));
    if (count <= op.top_k) {
      std::iota(selection, selection + count, 0);
    } else {
      Candidates best = list_of(thread);
      best.AssignLargest(Line(op.scores, row, op.stride), count, op.top_k);
      count = best.size();
      std::copy_n(best.ids(), count, selection);
    }
    for (int i = count; i < op.Width(); ++i) selection[i] = op.Tail(KeyCount(op.rows, row), i - count);
    if (op.candidates.words != nullptr) ListCandidates(op, row, {selection, selection + count});
  });
}

void Execute(Context& context, const MergeCandidatesOp& op) {
  const KeyCandidates& candidates = op.candidates;
  const int top_k = candidates.top_k;
  const int count = candidates.ranks * top_k;
  uint64_t* const all_merits = context.workspace.candidate_merits.Take(context.pool.threads(), count);
  context.pool.For(op.rows.count, int64_t{20} * count, [&](int row, int thread) {
    const auto position = [&](int i) { return candidates.Positions(row, i / top_k)[i % top_k]; };
    const auto merit = [&](int i) { return Merit(candidates.Scores(row, i / top_k)[i % top_k], position(i)); };
    uint64_t* const merits = Line(all_merits, thread, count);
    for (int i = 0; i < count; ++i) merits[i] = merit(i);
    std::nth_element(merits, merits + top_k - 1, merits + count, std::greater());

    const auto list = [&](int32_t* lines, int begin, int end, auto name) {
      int32_t* const line = Line(lines, row, top_k);
      int listed = 0;
      for (int i = begin; i < end && listed < top_k; ++i) {
        if (position(i) >= 0 && merit(i) >= merits[top_k - 1]) line[listed++] = name(position(i));
      }
      std::fill(line + listed, line + top_k, -1);
    };
    list(op.selection, op.shard.rank * top_k, (op.shard.rank + 1) * top_k, [&](int at) { return op.shard.Count(at); });
    if (op.whole != nullptr) list(op.whole, 0, count, std::identity());
  });
}

void Execute(Context& /*context*/, const ShardSelectionOp& op) {
  for (int row = 0; row < op.rows; ++row) {
    int32_t* const selection = Line(op.selection, row, op.top_k);
    int count = 0;
    for (const int32_t position : std::span(Line(op.whole, row, op.top_k), op.top_k)) {
      if (position >= 0 && op.shard.Holds(position)) selection[count++] = op.shard.Count(position);
    }
    std::fill(selection + count, selection + op.top_k, -1);
  }
}

}  // namespace winnow::cpu
