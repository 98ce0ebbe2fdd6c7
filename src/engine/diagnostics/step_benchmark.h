#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "device/sequence_ops.h"
#include "engine/options.h"

namespace winnow {

// The step to time. With EngineOptions::num_speculative_tokens, it is a whole speculative round.
struct TimedStep {
  // From the first up to the second, as one pipeline stage. By default, all.
  std::optional<std::pair<int, int>> layers;
  int context = 8192;        // Cached tokens in each sequence.
  int batch = 1;             // Sequences.
  int rows = 1;              // Rows of each sequence. A speculative round has 1 + its drafts instead.
  bool prefill = false;      // Times the prefill of `context` tokens instead.
  std::optional<int> steps;  // In each repeat.
  Sampling sampling;
};

// Of offloaded experts.
struct HostTiming {
  int threads = 0;
  int64_t bytes = 0;  // That a step reads from host memory, on average.
  double hit_rate = 0;
  double bus_share = 0;     // Of those bytes.
  double gb_per_s = 0;      // Of the CPU and the bus together.
  double bus_gb_per_s = 0;  // Of the bus alone.
};

struct StepTiming {
  std::string device;
  double ms_per_step = 0;          // The median of `repeats_ms`.
  std::vector<double> repeats_ms;  // Each repeat's median step.
  double spread_ms = 0;            // The slowest repeat less the fastest.
  int steps = 0;                   // In each repeat.
  size_t floor_bytes = 0;          // Each weight that the step needs, once, and the cache rows that it reads.
  double read_gb_per_s = 0;
  double distinct_experts = 0;              // The mean over sparse layers.
  std::optional<double> kernels_per_layer;  // All of the graph's kernels over the layers, if the step is a graph.
  std::optional<HostTiming> host;
};

// Times a step on the worker and graphs that serve requests, over random caches, allocating only what it uses. Of the
// options' sizes, max_num_batched_tokens cuts a prefill into chunks, and max_model_len is what the graph must allow
// for: by default the model's limit, as in serving. Throws Error, naming the flag, if the step is invalid or does not
// fit.
StepTiming BenchmarkStep(const EngineOptions& options, const TimedStep& step);

}  // namespace winnow
