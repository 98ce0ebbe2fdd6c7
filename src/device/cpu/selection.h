#pragma once

#include <cstddef>
#include <cstdint>

// Exact selection among floats, in linear time and without sorting.
namespace winnow::cpu {

// A list of values with their places, in order of place, that is narrowed down in arrays which it does not own.
class Candidates {
 public:
  // The length that each array needs for choosing `k` of any number of values, or for listing all of `k` values.
  static size_t Capacity(int k);

  Candidates(float* values, int32_t* ids, float* spare) : values_(values), ids_(ids), spare_(spare) {}

  int size() const { return size_; }
  float* values() const { return values_; }
  const int32_t* ids() const { return ids_; }

  // Lists the values that are at least `low`. They may be in this list's own array.
  void AssignFrom(const float* values, int count, float low);

  // Lists exactly the `k` largest values, the lower place winning a tie. NaNs are left out.
  void AssignLargest(const float* values, int count, int k);

  // Keeps a value if fewer than `k` are larger.
  void KeepTopK(int k);

  // Keeps a value if the larger ones hold less than `share` of the list's softmax. `peak` is the largest.
  void KeepTopP(float share, float peak);

 private:
  template <typename Weigh>
  float Cutoff(double budget, const Weigh& weigh);
  void KeepFrom(float low);
  float KeepExactly(int k);

  float* values_;
  int32_t* ids_;
  float* spare_;
  int size_ = 0;
};

}  // namespace winnow::cpu
