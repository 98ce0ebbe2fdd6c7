#pragma once

#include <variant>
#include <vector>

// What RoPE's settings come to.
namespace winnow {

// Slows every pair by `factor`.
struct LinearScaling {
  double factor = 1;

  bool operator==(const LinearScaling&) const = default;
};

// Slows by `factor` the pairs that turn fewer than `low_turns` times in the original context, spares those that turn
// more than `high_turns` times, and blends between by the number of turns.
struct Llama3Scaling {
  double factor = 1;
  int original_positions = 0;
  double low_turns = 1;
  double high_turns = 4;

  bool operator==(const Llama3Scaling&) const = default;
};

// YaRN stretches the context by `factor`, at every length. It slows by that much the pairs that turn fewer than
// `beta_slow` times in the original context, spares those that turn more than `beta_fast` times, and blends between.
struct Yarn {
  double factor = 1;
  int original_positions = 0;
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;  // Widens the blend to whole pairs.
  double mscale_all_dim = 0;
  double rotation_scale = 1;  // Of the cosines and sines.

  // YaRN's m, by which queries and keys grow to keep attention as sharp over a longer context.
  double Magnitude(double mscale) const;

  bool operator==(const Yarn&) const = default;
};

using RopeScaling = std::variant<std::monostate, LinearScaling, Llama3Scaling, Yarn>;

// [width / 2] In radians for each position.
std::vector<double> RopeFrequencies(int width, double theta, const RopeScaling& scaling);

// What latent attention multiplies its scores by. `head_dim` is a query's width before it is absorbed.
float SoftmaxScale(int head_dim, const RopeScaling& scaling);

// The same for GQA. All of its queries and keys rotate, so YaRN's scaling of the rotations is applied here.
float GqaSoftmaxScale(int head_dim, const RopeScaling& scaling);

}  // namespace winnow
