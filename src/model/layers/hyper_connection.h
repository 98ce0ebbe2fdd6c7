#pragma once

#include "model/layers/sublayer.h"

namespace winnow {

// Connects one sublayer to several residual streams. Every rank holds it whole.
class HyperConnection {
 public:
  static constexpr int kKernels = 2;

  HyperConnection(const StreamsConfig& config, const HyperConnectionModules& modules, WeightPlacer& place);

  const Bf16* mix() const { return mixer_.mix; }

  // Runs the sublayer on a mix of the streams that is normed by `norm`. For `next_mix`, see UpdateStreamsOp.
  void Run(LayerContext& context, const Sublayer& sublayer, const float* norm, const Bf16* next_mix) const;

 private:
  StreamMixer mixer_;
};

}  // namespace winnow
