#include "checkpoint/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace winnow {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

struct Pair {
  int index;
  int width;
  double theta;

  double Frequency() const { return std::pow(theta, -2.0 * index / width); }
};

// `slowed` runs from 0, for a pair that is spared, to 1.
double Blend(double slowed, double factor) { return 1 - slowed + slowed / factor; }

// What each scaling multiplies a pair's frequency by.
double Multiplier(std::monostate /*none*/, const Pair& /*pair*/) { return 1; }

double Multiplier(const LinearScaling& linear, const Pair& /*pair*/) { return 1 / linear.factor; }

double Multiplier(const Llama3Scaling& llama, const Pair& pair) {
  const double turns = llama.original_positions * pair.Frequency() / kTurn;
  return Blend(std::clamp((llama.high_turns - turns) / (llama.high_turns - llama.low_turns), 0.0, 1.0), llama.factor);
}

double Multiplier(const Yarn& yarn, const Pair& pair) {
  const auto pair_that_turns = [&](double times) {
    return pair.width * std::log(yarn.original_positions / (kTurn * times)) / (2 * std::log(pair.theta));
  };
  const double fast = pair_that_turns(yarn.beta_fast);
  const double slow = pair_that_turns(yarn.beta_slow);
  const double first = std::max(yarn.truncate ? std::floor(fast) : fast, 0.0);
  const double last = std::min(yarn.truncate ? std::ceil(slow) : slow, pair.width - 1.0);
  return Blend(std::clamp((pair.index - first) / (last == first ? 0.001 : last - first), 0.0, 1.0), yarn.factor);
}

float ScoreScale(int head_dim, double magnitude) {
  return static_cast<float>(magnitude * magnitude / std::sqrt(head_dim));
}

}  // namespace

double Yarn::Magnitude(double mscale) const { return factor > 1 ? 0.1 * mscale * std::log(factor) + 1 : 1; }

std::vector<double> RopeFrequencies(int width, double theta, const RopeScaling& scaling) {
  std::vector<double> frequencies(width / 2);
  for (int i = 0; i < width / 2; ++i) {
    const Pair pair{i, width, theta};
    frequencies[i] = pair.Frequency() * std::visit([&](const auto& kind) { return Multiplier(kind, pair); }, scaling);
  }
  return frequencies;
}

float SoftmaxScale(int head_dim, const RopeScaling& scaling) {
  const auto* yarn = std::get_if<Yarn>(&scaling);
  return ScoreScale(head_dim, yarn != nullptr ? yarn->Magnitude(yarn->mscale_all_dim) : 1);
}

float GqaSoftmaxScale(int head_dim, const RopeScaling& scaling) {
  const auto* yarn = std::get_if<Yarn>(&scaling);
  return ScoreScale(head_dim, yarn != nullptr ? yarn->rotation_scale : 1);
}

}  // namespace winnow
