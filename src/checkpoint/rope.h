#pragma once

#include <optional>
#include <vector>

// What RoPE's settings come to.
namespace winnow {

// YaRN stretches the context by `factor`, at every length. It slows by that much the pairs that turn fewer than
// `beta_slow` times in the original context, spares those that turn more than `beta_fast` times, and blends between.
struct Yarn {
  double factor = 1;
  int original_positions = 0;
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;  // Widens the blend to whole pairs.
  double mscale_all_dim = 0;

  // YaRN's m, by which queries and keys grow to keep attention as sharp over a longer context.
  double Magnitude(double mscale) const;

  bool operator==(const Yarn&) const = default;
};

// [width / 2] In radians for each position.
std::vector<double> RopeFrequencies(int width, double theta, const std::optional<Yarn>& yarn);

// What latent attention multiplies its scores by. `head_dim` is a query's width before it is absorbed.
float SoftmaxScale(int head_dim, const std::optional<Yarn>& yarn);

}  // namespace winnow
