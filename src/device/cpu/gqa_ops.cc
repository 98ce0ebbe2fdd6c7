#include <algorithm>
#include <cmath>

#include "device/cpu/gemm.h"
#include "device/cpu/gqa_kernels.h"
#include "device/cpu/ops.h"

namespace winnow::cpu {
namespace {

// RoPE at one position.
class HeadRotation {
 public:
  HeadRotation(const double* frequencies, int head_dim, int position) : pairs_(head_dim / 2) {
    for (int i = 0; i < pairs_; ++i) {
      const double angle = position * frequencies[i];
      cos_[i] = static_cast<float>(std::cos(angle));
      sin_[i] = static_cast<float>(std::sin(angle));
    }
  }

  void operator()(float* head) const { RotateHalves(cos_, sin_, pairs_, head); }

 private:
  int pairs_;
  float cos_[kMaxGqaHeadDim / 2];
  float sin_[kMaxGqaHeadDim / 2];
};

// These return the scale.
Bf16 Encode(const float* x, int count, Bf16* out) {
  Narrow(x, 1, count, out);
  return ToBf16(1);
}

Bf16 Encode(const float* x, int count, Fp8* out) {
  const float scale = Fp8Scale(MaxMagnitude(x, count));
  Quantize(x, 1 / scale, count, out);
  return ToBf16(scale);
}

template <typename Element>
void CacheHead(const KvCache& cache, int64_t token, int head, const float* key, const float* value) {
  auto* const blocks = cache.Head<Element>(token / kPageTokens, head);
  const auto offset = static_cast<int>(token % kPageTokens);
  Element codes[kMaxGqaHeadDim];
  const Bf16 key_scale = Encode(key, cache.head_dim, codes);
  for (int dim = 0; dim < cache.head_dim; ++dim) blocks[KvCache::KeyIndex(offset, dim)] = codes[dim];
  const Bf16 value_scale = Encode(value, cache.head_dim, codes);
  for (int dim = 0; dim < cache.head_dim; dim += kBlockSide) {
    std::copy_n(codes + dim, kBlockSide, blocks + cache.ValueIndex(offset, dim));
  }
  if (cache.format == CacheFormat::kBf16) return;
  KvScales& scales = *cache.Scales(token / kPageTokens, head);
  scales.keys[offset] = key_scale;
  scales.values[offset] = value_scale;
}

constexpr int kTaskQueries = 32;  // The most that pass through the cache together.

// Heads `first_head` on, `heads` of them, in each row of a query tile. They share one head of the cache.
struct Task {
  int first_row;
  int rows;
  int first_head;
  int heads;
};

void Attend(const GqaOp& op, const Task& task) {
  const KvCache& cache = op.cache;
  const int count = task.rows * task.heads;
  const auto line = [&](auto* array, int i) {
    const int64_t row = task.first_row + i / task.heads;
    return Line(array, row * op.heads + task.first_head + i % task.heads, cache.head_dim);
  };
  const auto page = [&](int position, int keys) {
    const int64_t id = op.page_table.Locate(op.rows.slot[task.first_row], position) / kPageTokens;
    const int head = task.first_head / op.GroupSize();
    const KvScales* scales = cache.format == CacheFormat::kFp8 ? cache.Scales(id, head) : nullptr;
    return HeadPage{cache.Head<std::byte>(id, head), scales, cache.head_dim, keys};
  };

  Attender attenders[kTaskQueries];
  for (int i = 0; i < count; ++i) Widen(line(op.queries, i), 1, cache.head_dim, attenders[i].query);
  const int position = op.rows.position[task.first_row];
  for (int start = 0; start + kPageTokens <= position; start += kPageTokens) {
    AttendToPage(page(start, kPageTokens), op.scale, attenders, count);
  }
  for (int row = 0; row < task.rows; ++row) {
    AttendToPage(page(position, position % kPageTokens + row + 1), op.scale, Line(attenders, row, task.heads),
                 task.heads);
  }
  for (int i = 0; i < count; ++i) {
    Narrow(attenders[i].sums, 1 / attenders[i].total, cache.head_dim, line(op.out, i));
  }
}

}  // namespace

void Execute(Context& context, const PrepareGqaOp& op) {
  const KvCache& cache = op.cache;
  const std::span<const int32_t> live = context.LiveRows(op.rows);
  const NormedRows x(op.x, live, context.workspace.inverse_rms);
  const int query_width = op.weights.q.matrix.shape.rows;
  const int kv_width = cache.heads * cache.head_dim;
  const int width = query_width + 2 * kv_width;
  float* const projections = context.workspace.gqa_projections.Take(op.rows.count, width);

  const auto project = [&](const BiasedMatrix& weights, int first_col) {
    x.Multiply(context.pool, weights.matrix, [&](int row, const Outputs& outputs) {
      if (weights.bias != nullptr) AddScaled(weights.bias + outputs.first, 1, outputs.count, outputs.sums);
      std::copy_n(outputs.sums, outputs.count, Line(projections, row, width) + first_col + outputs.first);
    });
  };
  if (op.queries != nullptr) project(op.weights.q, 0);
  if (op.writes_cache) {
    project(op.weights.k, query_width);
    project(op.weights.v, query_width + kv_width);
  }

  const auto cache_head = cache.format == CacheFormat::kBf16 ? CacheHead<Bf16> : CacheHead<Fp8>;
  context.pool.For(x.size(), 5'000 + width, [&](int i, int /*thread*/) {
    const int row = live[i];
    const HeadRotation rotate(op.frequencies, cache.head_dim, op.rows.position[row]);
    float* const queries = Line(projections, row, width);
    if (op.queries != nullptr) {
      for (int col = 0; col < query_width; col += cache.head_dim) rotate(queries + col);
      Narrow(queries, 1, query_width, Line(op.queries, row, query_width));
    }
    if (!op.writes_cache) return;
    const int64_t token = op.page_table.Locate(op.rows.slot[row], op.rows.position[row]);
    for (int head = 0; head < cache.heads; ++head) {
      float* const key = Line(queries + query_width, head, cache.head_dim);
      rotate(key);
      cache_head(cache, token, head, key, key + kv_width);
    }
  });
}

// A query's result does not depend on the queries beside it, so tasks can be as small as it takes to use every thread.
void Execute(Context& context, const GqaOp& op) {
  const int group = op.GroupSize();
  int64_t keys = 0;
  const std::span<const int32_t> live = context.LiveRows(op.rows);
  for (const int row : live) keys += op.rows.position[row] + 1;
  const auto share = static_cast<int>(std::ssize(live) * op.heads / context.pool.threads());
  const int task_queries = std::clamp(share, 1, kTaskQueries);
  const int task_heads = std::min(group, task_queries);
  const int parts = CeilDiv(group, task_heads);
  const int row_tasks = op.cache.heads * parts;

  const int64_t cycles = keys / std::max(op.rows.count, 1) * task_heads * op.cache.head_dim / 4;
  context.pool.For(op.rows.count * row_tasks, cycles, [&](int task, int /*thread*/) {
    // Neighbouring tasks read the same head of the cache.
    const int row = task / parts % op.rows.count;
    const int rows = QueryTileRows(op.rows, row, task_queries / task_heads);
    const int member = task % parts * task_heads;
    const int first_head = task / parts / op.rows.count * group + member;
    if (rows > 0) Attend(op, {row, rows, first_head, std::min(task_heads, group - member)});
  });
}

}  // namespace winnow::cpu
