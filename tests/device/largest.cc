#include "device/largest.h"

#include <algorithm>
#include <numeric>

namespace winnow::test {

std::vector<int32_t> Largest(const std::vector<double>& values, size_t k) {
  std::vector<int32_t> places(values.size());
  std::iota(places.begin(), places.end(), 0);
  std::stable_sort(places.begin(), places.end(), [&](int a, int b) { return values[a] > values[b]; });
  places.resize(std::min(k, places.size()));
  std::sort(places.begin(), places.end());
  return places;
}

}  // namespace winnow::test
