#include "model/layers/hyper_connection.h"

#include <cmath>

namespace winnow {

HyperConnection::HyperConnection(const StreamsConfig& config, const HyperConnectionModules& modules,
                                 WeightPlacer& place)
    : mixer_{.mix = place.Table(modules.mix, 1 / std::sqrt(static_cast<float>(modules.mix.cols))),
             .bias = place.Vector(modules.bias),
             .scale = place.Vector(modules.scale),
             .sinkhorn_iterations = config.sinkhorn_iterations,
             .epsilon = config.epsilon} {}

void HyperConnection::Run(LayerContext& context, const Sublayer& sublayer, const float* norm,
                          const Bf16* next_mix) const {
  const Rows& rows = context.pass.rows;
  const Activations& activations = context.activations;
  context.ops.Add(CollapseStreamsOp{rows, activations.streams, mixer_, activations.hidden, norm});
  sublayer.Run(context, norm);  // Nothing reads its normed output, so any weight will do.
  context.ops.Add(UpdateStreamsOp{rows, activations.streams, mixer_, activations.hidden.residual, next_mix});
}

}  // namespace winnow
