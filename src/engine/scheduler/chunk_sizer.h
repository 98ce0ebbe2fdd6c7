#pragma once

#include <chrono>
#include <limits>
#include <map>
#include <vector>

#include "engine/step.h"

namespace winnow {

// Sizes prefill chunks by what earlier ones took. It keeps them so small that no stage comes near --stall-timeout, for
// which on most machines it never cuts one, and so changes no rounding. While others wait for tokens, it keeps them
// short.
class ChunkSizer {
 public:
  static constexpr int kLeastRows = 64;  // Fewer would take about as long.

  // For a chunk's way through all the stages, which is what it adds to the gaps between a stream's tokens.
  static constexpr double kSharedMilliseconds = 200;
  // On a GPU, a step of fewer rows spends over a fifth of its time on reading the weights. So a stage may always take
  // as long as it has at best over so many.
  static constexpr int kEfficientRows = 2048;

  // Chunks have `first_rows` until a stage has shown that it can take more.
  ChunkSizer(int stages, int most_rows, int first_rows, std::chrono::duration<double> stall_timeout);

  // For a chunk that starts there.
  int Rows(int position) const;
  // The same, while others wait for tokens.
  int SharedRows(int position) const;
  // Of a step with prefill.
  void Observe(const Timing& timing);

 private:
  // A row costs more the later it comes, so each doubling of the position has its own limit. Until one has been seen,
  // it has that of the nearest before it.
  using Limits = std::map<int, int>;

  struct Pace {
    int position = 0;
    double row_milliseconds = 0;
  };

  struct Stage {
    double RowMilliseconds(int position) const;  // It must have some pace.

    Limits limits;
    std::map<int, Pace> paces;  // The latest in each stretch of positions.
    double best_row_milliseconds = std::numeric_limits<double>::infinity();
  };

  double SharedMilliseconds(const Stage& stage) const;
  void ObservePace(const Timing& timing);

  int most_rows_;
  double budget_milliseconds_;
  std::vector<Stage> stages_;
};

}  // namespace winnow
