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

  // For a chunk and a decode step to pass through all the stages, which is the gap between a stream's tokens.
  static constexpr double kSharedMilliseconds = 240;
  // Reading the weights takes a step about as long as so many rows.
  static constexpr int kFixedRows = 1024;
  // With fewer, that would be over a fifth of its time. So a stage may always take as long as it has at best over
  // these.
  static constexpr int kEfficientRows = 4 * kFixedRows;
  static constexpr int kLeastSharedRows = kFixedRows / 2;

  // Chunks have `first_rows` until a stage has shown that it can take more.
  ChunkSizer(int stages, int most_rows, int first_rows, std::chrono::duration<double> stall_timeout);

  // For a chunk that starts there.
  int Rows(int position) const;
  // The same, while others wait for tokens.
  int SharedRows(int position) const;
  void Observe(const Timing& timing);

 private:
  // A row costs more the later it comes, so each doubling of the position has its own limit. Until one has been seen,
  // it has that of the nearest before it.
  using Limits = std::map<int, int>;

  struct Pace {
    int position = 0;  // Of a chunk's middle.
    double row_milliseconds = 0;
  };

  struct Stage {
    Limits limits;
    std::map<int, Pace> paces;  // The latest in each stretch of positions.
    double best_row_milliseconds = std::numeric_limits<double>::infinity();
    double decode_milliseconds = 0;  // Of the latest step without prefill.
  };

  double FittingRows(int middle) const;
  void ObservePace(const Timing& timing);

  int most_rows_;
  double budget_milliseconds_;
  std::vector<Stage> stages_;
};

}  // namespace winnow
