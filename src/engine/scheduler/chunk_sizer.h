#pragma once

#include <chrono>
#include <map>
#include <vector>

#include "engine/step.h"

namespace winnow {

// Keeps prefill chunks so small that no stage comes near --stall-timeout, by what earlier chunks took. On most machines
// it never cuts one, and so changes no rounding.
class ChunkSizer {
 public:
  static constexpr int kLeastRows = 64;  // Fewer would take about as long.

  // Chunks have `first_rows` until a stage has shown that it can take more.
  ChunkSizer(int stages, int most_rows, int first_rows, std::chrono::duration<double> stall_timeout);

  // For a chunk that starts there.
  int Rows(int position) const;
  // Of a step with prefill.
  void Observe(const Timing& timing);

 private:
  // A row costs more the later it comes, so each doubling of the position has its own limit. Until one has been seen,
  // it has that of the nearest before it.
  using Limits = std::map<int, int>;

  int most_rows_;
  double budget_milliseconds_;
  std::vector<Limits> stages_;
};

}  // namespace winnow
