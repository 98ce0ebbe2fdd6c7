#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/json.h"
#include "cli/client/http_client.h"

// The figures of `vllm bench serve`, by its definitions and under its names.
namespace winnow {

// One streamed request.
struct RequestTiming {
  explicit RequestTiming(const Exchange& exchange);

  double sent;
  double ended;
  std::vector<double> chunks;  // When each one with a choice came, in seconds after `sent`.
  int64_t input_tokens = 0;
  int64_t output_tokens = 0;
  std::string error;  // Empty if it succeeded.
};

// Of one run, by name. Those that no request gives a value for are absent.
Json ComputeFigures(std::span<const RequestTiming> requests);

// Between the two nearest values, as NumPy's. `values` must not be empty.
double Percentile(std::vector<double> values, double percent);

// How `name` reads in a table.
std::string FigureLabel(const std::string& name);

}  // namespace winnow
