#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/error.h"
#include "device/cpu/selection.h"
#include "device/cpu/thread_pool.h"
#include "device/device.h"

namespace winnow::cpu {

// An array of the workspace. Its contents last for one operation, or for the three of a mixture of experts.
template <typename T>
struct Scratch {
  T* data = nullptr;
  size_t capacity = 0;

  // Checks that the operation is within the Workload.
  T* Take(size_t lines, size_t width = 1) const {
    WINNOW_CHECK(lines * width <= capacity);
    return data;
  }
};

// A row's place in the work of one expert.
struct Assignment {
  int32_t input;   // Among the live rows.
  int32_t output;  // A line of MoeBuffers::outputs.
};

inline constexpr int kHeadsPerTask = 16;  // The most heads that attend together, sharing their reads of the cache.

struct Workspace {
  // Lays the arrays out from `base`, which is null to learn only their size.
  Workspace(const Workload& workload, int threads, std::byte* base);
  Workspace() = default;

  size_t bytes = 0;

  // For each row.
  Scratch<int32_t> live_rows;
  Scratch<float> inverse_rms;
  Scratch<float> wide_sums;  // A residual before it is rounded.

  Scratch<Bf16> query_latent;
  Scratch<float> query_squares;
  Scratch<float> query_inverse_rms;
  Scratch<Bf16> query_heads;
  Scratch<float> keys;
  Scratch<float> index_keys;
  Scratch<float> index_queries;
  Scratch<Bf16> attended;
  Scratch<float> gqa_projections;

  Scratch<float> router_logits;
  Scratch<float> chosen_weights;
  Scratch<Assignment> shared_members;
  Scratch<Assignment> expert_members;
  Scratch<Bf16> shared_inner;
  Scratch<Bf16> expert_inner;
  Scratch<Bf16> expert_outputs;

  // For each thread.
  Scratch<const std::byte*> selected_keys;
  Scratch<float> attention_scores;
  Scratch<float> candidate_values;
  Scratch<int32_t> candidate_ids;
  Scratch<float> candidate_spare;
  Scratch<uint64_t> candidate_merits;
};

// What every operation runs on.
struct Context {
  explicit Context(int threads) : pool(threads) {}

  // The indices of the rows that are not dead.
  std::span<const int32_t> LiveRows(const Rows& rows) const;

  // Returns a function that gives a thread its list, of Candidates::Capacity(k).
  auto CandidateLists(int k) const {
    const size_t capacity = Candidates::Capacity(k);
    return [capacity, values = workspace.candidate_values.Take(pool.threads(), capacity),
            ids = workspace.candidate_ids.Take(pool.threads(), capacity),
            spare = workspace.candidate_spare.Take(pool.threads(), capacity)](int thread) {
      return Candidates(values + thread * capacity, ids + thread * capacity, spare + thread * capacity);
    };
  }

  ThreadPool pool;
  Workspace workspace;
};

// Line `index` of a row-major array.
template <typename T>
T* Line(T* array, int64_t index, int64_t width) {
  return array + index * width;
}

}  // namespace winnow::cpu
