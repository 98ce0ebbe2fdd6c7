#include "checkpoint/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace winnow {

double Yarn::Magnitude(double mscale) const { return factor > 1 ? 0.1 * mscale * std::log(factor) + 1 : 1; }

std::vector<double> RopeFrequencies(int width, double theta, const std::optional<Yarn>& yarn) {
  std::vector<double> frequencies(width / 2);
  for (int i = 0; i < width / 2; ++i) frequencies[i] = std::pow(theta, -2.0 * i / width);
  if (!yarn) return frequencies;

  const auto pair_that_turns = [&](double times) {
    return width * std::log(yarn->original_positions / (2 * std::numbers::pi * times)) / (2 * std::log(theta));
  };
  const double fast = pair_that_turns(yarn->beta_fast);
  const double slow = pair_that_turns(yarn->beta_slow);
  const double first = std::max(yarn->truncate ? std::floor(fast) : fast, 0.0);
  const double last = std::min(yarn->truncate ? std::ceil(slow) : slow, width - 1.0);
  for (int i = 0; i < width / 2; ++i) {
    const double slowed = std::clamp((i - first) / (last == first ? 0.001 : last - first), 0.0, 1.0);
    frequencies[i] *= 1 - slowed + slowed / yarn->factor;
  }
  return frequencies;
}

float SoftmaxScale(int head_dim, const std::optional<Yarn>& yarn) {
  const double magnitude = yarn ? yarn->Magnitude(yarn->mscale_all_dim) : 1;
  return static_cast<float>(magnitude * magnitude / std::sqrt(head_dim));
}

}  // namespace winnow
