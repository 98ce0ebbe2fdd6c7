#pragma once

#include "model/layers/sublayer.h"

namespace winnow {

// Connects one sublayer to several residual streams. Every rank holds it whole.
class HyperConnection {
 public:
  static constexpr int kKernels = 3;

  HyperConnection(const StreamsConfig& config, const HyperConnectionModules& modules, WeightPlacer& place);

  // Runs the sublayer on a mix of the streams that is normed by `norm`.
  void Run(LayerContext& context, const Sublayer& sublayer, const float* norm) const;

 private:
  Matrix mix_;
  StreamMixer mixer_;
};

}  // namespace winnow
