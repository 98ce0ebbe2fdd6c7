#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/diagnostics/layer_comparison.h"
#include "engine/engine.h"

// Runs the same requests under a given set-up and under the plainest one, and compares the answers.
namespace winnow {

struct Answer {
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;
  std::string error;
  int cached_tokens = 0;  // Of the prompt.
};

// What one set-up made of the requests, each by itself.
struct Trial {
  EngineOptions options;
  std::string device;
  std::vector<Answer> answers;
  double tokens_per_second = 0;  // After each first token.
  EngineStats stats;
};

struct Verdict {
  std::optional<int> first_difference;  // Of a token or its logprob, or where an answer failed.
  std::optional<double> mean_error;     // Of the logprobs, where they may differ and do.
  bool agrees = false;
};

struct Comparison {
  size_t request = 0;
  bool together = false;  // With the other requests.
  Answer answer;          // Under the given set-up.
  Verdict verdict;
};

struct Verification {
  Trial given;
  Trial plainest;
  std::vector<Comparison> comparisons;
  std::vector<LayerDifference> layers;  // Here `device` is the GPU's number.
};

// Without a tolerance, the answers must be the same, bit for bit. With one they may part ways, so `reference` scores
// the actual tokens, and its logprobs must be that close on average.
Verdict Accept(Engine& reference, const Request& request, const Answer& expected, const Answer& actual,
               std::optional<double> tolerance);

// The plainest set-up has no drafts, graphs or prefix cache, and its pipeline is shortened for as long as the model
// fits. The two are loaded one after the other. The requests must have seeds and max_tokens, and ask for logprobs.
// When they run together, only the last may find its prompt in the cache.
//
// Both share their kernels. So each GPU also runs the last prompt through the first `layers` layers, to be compared
// with the CPU. By default that goes up to the first layer that has experts, or takes two if none has.
Verification Verify(const EngineOptions& given, const std::vector<Request>& requests, std::optional<int> layers = 0);

}  // namespace winnow
