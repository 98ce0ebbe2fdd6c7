#include "model/layers/hyper_connection.h"

namespace winnow {

HyperConnection::HyperConnection(const StreamsConfig& config, const HyperConnectionModules& modules,
                                 WeightPlacer& place)
    : mix_(place.ColumnParts(modules.mix, kMixParts)),
      mixer_{.bias = place.Vector(modules.bias),
             .scale = place.Vector(modules.scale),
             .sinkhorn_iterations = config.sinkhorn_iterations,
             .epsilon = config.epsilon} {}

void HyperConnection::Run(LayerContext& context, const Sublayer& sublayer, const float* norm) const {
  const Rows& rows = context.pass.rows;
  const Activations& activations = context.activations;
  StreamMixer mixer = mixer_;
  mixer.mixes = activations.stream_mixes;
  const LinearOp::Gemm mix{.x = activations.streams,
                           .weights = mix_,
                           .stride = kMixParts * kStreamMixes,
                           .floats = activations.stream_mixes};
  context.ops.Add(LinearOp{rows, {mix}});
  context.ops.Add(CollapseStreamsOp{rows, activations.streams, mixer, activations.hidden, norm});
  sublayer.Run(context, norm);  // Nothing reads its normed output, so any weight will do.
  context.ops.Add(UpdateStreamsOp{rows, activations.streams, mixer, activations.hidden.residual});
}

}  // namespace winnow
