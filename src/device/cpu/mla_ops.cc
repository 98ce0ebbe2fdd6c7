#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "device/cpu/gemm.h"
#include "device/cpu/index_vectors.h"
#include "device/cpu/latent_cache.h"
#include "device/cpu/ops.h"
#include "device/cpu/search_kernels.h"

namespace winnow::cpu {
namespace {

Rotation RotationAt(const Rope& rope, int position) {
  Rotation rotation{.interleaved = rope.interleaved};
  for (int i = 0; i < kRopeDim / 2; ++i) {
    const double angle = position * rope.frequencies[i];
    rotation.cos[i] = static_cast<float>(std::cos(angle));
    rotation.sin[i] = static_cast<float>(std::sin(angle));
  }
  return rotation;
}

// PrepareMlaOp: the GEMMs for all live rows, and then what each row does with them.
class AttentionInputs {
 public:
  AttentionInputs(Context& context, const PrepareMlaOp& op)
      : pool_(context.pool), workspace_(context.workspace), op_(op), live_(context.LiveRows(op.rows)) {}

  void Run() {
    const NormedRows x(op_.x, live_, workspace_.inverse_rms);
    if (op_.queries != nullptr) ProjectQueries(x);
    if (op_.latent_cache.keys != nullptr) {
      keys_ = workspace_.keys.Take(op_.rows.count, kKeyDim);
      x.MultiplyInto(pool_, op_.attention.kv_a, keys_);
    }
    if (op_.index_cache != nullptr) {
      index_keys_ = workspace_.index_keys.Take(op_.rows.count, kIndexDim);
      x.MultiplyInto(pool_, op_.indexer.wk, index_keys_);
    }
    pool_.For(x.size(), 10'000, [&](int i, int /*thread*/) { FinishRow(live_[i]); });
  }

 private:
  Bf16* QueryHead(int row, int head) const {
    return Line(query_heads_, row, op_.attention.q_b.shape.rows) +
           ptrdiff_t{head} * (nope_dim() + op_.attention.RopeDim());
  }
  Bf16* Query(int row, int head) const { return Line(op_.queries, int64_t{row} * op_.attention.heads + head, kKeyDim); }
  int nope_dim() const { return op_.attention.key_up.shape.cols; }

  void ProjectQueries(const NormedRows& x) {
    const MlaWeights& weights = op_.attention;
    const int rows = op_.rows.count;
    const int rank = weights.q_a.shape.rows;
    const Normed latent{workspace_.query_latent.Take(rows, rank), workspace_.query_squares.Take(rows, rank / kNormTile),
                        rank, op_.x.epsilon};
    x.Multiply(pool_, weights.q_a, [&](int row, const Outputs& outputs) {
      WriteNormed(latent, row, outputs.first, outputs.sums, weights.q_a_norm);
    });

    const NormedRows normed_latent(latent, live_, workspace_.query_inverse_rms);
    query_heads_ = workspace_.query_heads.Take(rows, weights.q_b.shape.rows);
    normed_latent.Multiply(pool_, weights.q_b, [&](int row, const Outputs& outputs) {
      Narrow(outputs.sums, 1, outputs.count, QueryHead(row, 0) + outputs.first);
    });
    MultiplyAll(
        pool_, weights.key_up, x.size(), [&](int i, int head) { return QueryHead(live_[i], head); },
        [&](int i, const Outputs& outputs) {
          Narrow(outputs.sums, 1, outputs.count, Query(live_[i], outputs.matrix) + outputs.first);
        });

    if (op_.index_queries.values == nullptr) return;
    index_queries_ = workspace_.index_queries.Take(rows, op_.indexer.wq_b.shape.rows);
    normed_latent.MultiplyInto(pool_, op_.indexer.wq_b, index_queries_);
    x.MultiplyInto(pool_, op_.indexer.weights_proj, op_.index_queries.weights);
  }

  void FinishRow(int row) const {
    const int position = op_.rows.position[row];
    const bool caches = op_.shard.Holds(position);
    const auto locate = [&] { return op_.page_table.Locate(op_.rows.slot[row], op_.shard.Count(position)); };
    if (query_heads_ != nullptr || keys_ != nullptr) {
      const Rotation rotation = RotationAt(op_.rope, position);
      if (query_heads_ != nullptr) RotateQueries(row, rotation);
      if (keys_ != nullptr && caches) CacheKey(row, rotation, locate());
    }
    if (index_queries_ != nullptr || index_keys_ != nullptr) {
      const Rotation rotation = RotationAt(op_.index_rope, position);
      if (index_queries_ != nullptr) QuantizeIndexQueries(row, rotation);
      if (index_keys_ != nullptr && caches) CacheIndexKey(row, rotation, locate());
    }
  }

  void RotateQueries(int row, const Rotation& rotation) const {
    for (int head = 0; head < op_.attention.heads; ++head) {
      float turned[kRopeDim] = {};
      Widen(QueryHead(row, head) + nope_dim(), 1, op_.attention.RopeDim(), turned);
      Rotate(rotation, turned);
      Narrow(turned, 1, kRopeDim, Query(row, head) + kLatentDim);
    }
  }

  void CacheKey(int row, const Rotation& rotation, int64_t token) const {
    const int width = op_.attention.kv_a.shape.rows;
    float key[kKeyDim] = {};
    std::copy_n(Line(keys_, row, width), width, key);
    const float inverse_rms = InverseRms(SumOfSquares(key, kLatentDim), kLatentDim, op_.x.epsilon);
    Multiply(key, op_.attention.kv_a_norm, kLatentDim, key);
    Affine(key, inverse_rms, 0, kLatentDim, key);
    Rotate(rotation, key + kLatentDim);
    WriteKey(op_.latent_cache, token, key);
  }

  void QuantizeIndexQueries(int row, const Rotation& rotation) const {
    const IndexQueries& out = op_.index_queries;
    const float factor = 1 / std::sqrt(static_cast<float>(out.heads * kIndexDim));
    for (int head = 0; head < out.heads; ++head) {
      const int64_t at = int64_t{row} * out.heads + head;
      float* query = Line(index_queries_, at, kIndexDim);
      Rotate(rotation, query);
      out.weights[at] *= factor * QuantizeIndexVector(query, Line(out.values, at, kIndexDim));
    }
  }

  void CacheIndexKey(int row, const Rotation& rotation, int64_t token) const {
    float* key = Line(index_keys_, row, kIndexDim);
    NormIndexKey(op_.indexer.k_norm, op_.indexer.k_norm_bias, key);
    Rotate(rotation, key);
    WriteIndexKey(op_.index_cache, token, key);
  }

  ThreadPool& pool_;
  const Workspace& workspace_;
  const PrepareMlaOp& op_;
  std::span<const int32_t> live_;

  // The GEMMs, by row. Those that the operation does not need stay null.
  Bf16* query_heads_ = nullptr;
  float* index_queries_ = nullptr;
  float* keys_ = nullptr;
  float* index_keys_ = nullptr;
};

// Lists the cache rows that a row selects, and repeats the last to fill its group. Returns how many it selects.
int ListKeys(const MlaOp& op, int row, const std::byte** keys) {
  const int32_t* selection = Line(op.selection, row, op.top_k);
  int count = 0;
  for (; count < op.top_k && selection[count] >= 0; ++count) {
    keys[count] = op.cache.Key(op.page_table.Locate(op.rows.slot[row], selection[count]));
  }
  for (int s = count; s % kKeyGroup != 0; ++s) keys[s] = keys[count - 1];
  return count;
}

// Attends with up to kHeadsPerTask consecutive heads of one row, and writes their sums of latents.
void AttendHeads(const MlaOp& op, const Bf16* queries, int heads, const std::byte* const* cached, int count,
                 float* scores, Bf16* out, float* log_totals) {
  constexpr int kKeysAtOnce = 16;  // They stay in the first-level cache while the groups of heads take turns.
  const int stride = RoundUp(count, kKeyGroup);
  const int padded_heads = RoundUp(heads, kHeadGroup);

  alignas(64) Bf16 spare[kKeysAtOnce][kKeyDim];
  const Bf16* keys[kKeysAtOnce];
  const auto read_keys = [&](int first) {
    for (int s = 0; s < std::min(kKeysAtOnce, stride - first); ++s)
      keys[s] = ReadKey(op.cache, cached[first + s], spare[s]);
  };

  alignas(64) float wide[kHeadsPerTask * kKeyDim];
  Widen(queries, 1, heads * kKeyDim, wide);
  std::fill(Line(wide, heads, kKeyDim), Line(wide, padded_heads, kKeyDim), 0.0F);
  for (int s = 0; s < count; s += kKeysAtOnce) {
    read_keys(s);
    for (int h = 0; h < heads; h += kHeadGroup) {
      DotKeys(Line(wide, h, kKeyDim), keys, std::min(kKeysAtOnce, stride - s), Line(scores, h, stride) + s, stride);
    }
  }

  for (int h = 0; h < heads; ++h) {
    float* line = Line(scores, h, stride);
    const float peak = line[ArgMax(line, count)];
    Exponentiate(line, peak, op.scale, count, line);
    log_totals[h] = peak * op.scale * std::numbers::log2e_v<float>;
  }

  float* sums = wide;
  std::fill_n(sums, padded_heads * kLatentDim, 0.0F);
  for (int s = 0; s < count; s += kKeysAtOnce) {
    read_keys(s);
    for (int h = 0; h < heads; h += kHeadGroup) {
      MixLatents(Line(scores, h, stride) + s, stride, keys, std::min(kKeysAtOnce, count - s),
                 Line(sums, h, kLatentDim));
    }
  }
  for (int h = 0; h < heads; ++h) {
    const float total = Sum(Line(scores, h, stride), count);
    Narrow(Line(sums, h, kLatentDim), 1 / total, kLatentDim, Line(out, h, kLatentDim));
    log_totals[h] += std::log2(total);
  }
}

}  // namespace

void Execute(Context& context, const PrepareMlaOp& op) { AttentionInputs(context, op).Run(); }

void Execute(Context& context, const MlaOp& op) {
  ThreadPool& pool = context.pool;
  const int heads = op.heads;
  const bool has_value_up = op.value_up.data != nullptr;
  const std::span<const int32_t> live = context.LiveRows(op.rows);
  const int rows = static_cast<int>(live.size());
  const int64_t selected = RoundUp(op.top_k, kKeyGroup);
  const std::byte** all_keys = context.workspace.selected_keys.Take(pool.threads(), selected);
  float* all_scores = context.workspace.attention_scores.Take(pool.threads(), kHeadsPerTask * selected);
  Bf16* attended = has_value_up ? context.workspace.attended.Take(int64_t{op.rows.count} * heads, kLatentDim) : op.out;

  // A head's result does not depend on the heads beside it, so tasks can be as small as it takes to use every thread.
  const int step = rows * CeilDiv(heads, kHeadsPerTask) >= 2 * pool.threads() ? kHeadsPerTask : kHeadGroup;
  const int parts = CeilDiv(heads, step);
  pool.For(rows * parts, int64_t{64} * step * op.top_k, [&](int task, int thread) {
    const int row = live[task / parts];
    const int head = task % parts * step;
    const int64_t at = int64_t{row} * heads + head;
    const int task_heads = std::min(step, heads - head);
    const std::byte** keys = Line(all_keys, thread, selected);
    std::array<float, kHeadsPerTask> log_totals{};
    if (const int count = ListKeys(op, row, keys); count > 0) {
      AttendHeads(op, Line(op.queries, at, kKeyDim), task_heads, keys, count,
                  Line(all_scores, thread, kHeadsPerTask * selected), Line(attended, at, kLatentDim),
                  log_totals.data());
    } else {
      log_totals.fill(-INFINITY);
      std::fill_n(Line(attended, at, kLatentDim), task_heads * kLatentDim, Bf16{});
    }
    if (op.log_totals != nullptr) std::copy_n(log_totals.begin(), task_heads, op.log_totals + at);
  });
  if (has_value_up) Execute(context, ValueUpOp{op.rows, attended, op.value_up, op.out});
}

void Execute(Context& context, const ValueUpOp& op) {
  const int heads = op.value_up.shape.count;
  const int value_dim = op.value_up.shape.rows;
  const std::span<const int32_t> live = context.LiveRows(op.rows);
  const auto out = [&](int row, int head) { return Line(op.out, int64_t{row} * heads + head, value_dim); };
  MultiplyAll(
      context.pool, op.value_up, static_cast<int>(live.size()),
      [&](int i, int head) { return Line(op.sums, int64_t{live[i]} * heads + head, kLatentDim); },
      [&](int i, const Outputs& outputs) {
        Narrow(outputs.sums, 1, outputs.count, out(live[i], outputs.matrix) + outputs.first);
      });
}

}  // namespace winnow::cpu
