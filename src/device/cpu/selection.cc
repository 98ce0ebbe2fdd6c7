#include "device/cpu/selection.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/random.h"
#include "device/cpu/search_kernels.h"

namespace winnow::cpu {
namespace {

constexpr int kChunk = 4096;  // How many values AssignLargest takes in before it looks for room.

// The median of three values from scattered places, so that ordered input is no worse than any other.
float ChoosePivot(const float* values, int count) {
  const auto pick = [&](uint32_t draw) { return values[RandomBits(count, draw) % count]; };
  const float a = pick(0);
  const float b = pick(1);
  return std::clamp(pick(2), std::min(a, b), std::max(a, b));
}

}  // namespace

size_t Candidates::Capacity(int k) { return 2 * static_cast<size_t>(k) + kChunk + kFilterSlack; }

// Quickselect for the least value whose larger values weigh less than `budget`, or infinity if there is none.
template <typename Weigh>
float Candidates::Cutoff(double budget, const Weigh& weigh) {
  float cutoff = kInfinity;
  const float* open = values_;
  for (int count = size_; count > 0 && budget > 0; open = spare_) {
    const float pivot = ChoosePivot(open, count);
    const Tally tally = weigh(open, count, pivot);
    if (tally.above < budget) {
      cutoff = pivot;
      if (pivot == -kInfinity) break;
      budget -= tally.above + tally.equal;
      count = Filter(open, count, -kInfinity, std::nextafter(pivot, -kInfinity), spare_, nullptr);
    } else {
      count = Filter(open, count, std::nextafter(pivot, kInfinity), kInfinity, spare_, nullptr);
    }
  }
  return cutoff;
}

void Candidates::KeepFrom(float low) { size_ = Filter(values_, size_, low, kInfinity, values_, ids_); }

// Returns the least value kept.
float Candidates::KeepExactly(int k) {
  const float cutoff = Cutoff(k, CountAround);
  KeepFrom(cutoff);
  if (size_ > k) {  // The last ties are struck out.
    for (int i = size_ - 1, surplus = size_ - k; surplus > 0; --i) {
      if (values_[i] != cutoff) continue;
      values_[i] = std::numeric_limits<float>::quiet_NaN();
      --surplus;
    }
    KeepFrom(cutoff);
  }
  return cutoff;
}

void Candidates::AssignFrom(const float* values, int count, float low) {
  size_ = Collect(values, count, 0, low, values_, ids_);
}

// Once k values are known, a later one matters only if it beats the least of them. Most of a long row is read once.
void Candidates::AssignLargest(const float* values, int count, int k) {
  size_ = 0;
  if (k == 0) return;
  float low = -kInfinity;
  for (int first = 0; first < count; first += kChunk) {
    if (size_ > 2 * k) low = std::nextafter(KeepExactly(k), kInfinity);
    size_ += Collect(values + first, std::min(kChunk, count - first), first, low, values_ + size_, ids_ + size_);
  }
  if (size_ > k) KeepExactly(k);
}

void Candidates::KeepTopK(int k) {
  if (size_ > k) KeepFrom(Cutoff(k, CountAround));
}

void Candidates::KeepTopP(float share, float peak) {
  const auto mass = [peak](const float* values, int count, float pivot) {
    return MassAround(values, count, pivot, peak);
  };
  KeepFrom(std::min(peak, Cutoff(share * mass(values_, size_, -kInfinity).above, mass)));
}

}  // namespace winnow::cpu
