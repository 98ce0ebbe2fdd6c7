#include <algorithm>

#include "device/cuda/offloader.h"
#include "device/cuda/ops/gemms.h"
#include "device/cuda/ops/ops.h"

namespace winnow::cuda {
namespace {

void LaunchStreamed(Stream& stream, const Workspace& space, const ExpertsOp& op) {
  const Matrix& gate_up = op.routed.gate_up;
  const Matrix& down = op.routed.down;
  const offload::HostExperts& host = space.offloader->host();
  const int size = offload::BatchExperts({gate_up.shape, down.shape});
  ExpertsOp batch = op;
  for (int first = 0; first < down.shape.count; first += size, batch.shared = {}) {
    batch.routed =
        space.offloader->streamer().Bring(op.routed, host.matrix(gate_up.offloaded), host.matrix(down.offloaded), first,
                                          std::min(size, down.shape.count - first));
    LaunchExpertBatch(stream, space, op, batch, first);
  }
}

void LaunchWithCpu(Stream& stream, const Workspace& space, const ExpertsOp& op) {
  const int rows = op.rows.count;
  if (rows == 0) return;
  const int per_token = op.moe.experts_per_token;
  const HostLink& link = space.offloader->link();
  const SharedGemm gate_up = space.offloader->Share(op.routed.gate_up, op.moe.chosen, rows * per_token, per_token);
  const SharedGemm down = space.offloader->Share(op.routed.down, op.moe.chosen, rows * per_token, 1);
  const int width = op.shared.down.shape.cols;

  // The shared expert's GEMMs come where the GPU would wait for the CPU.
  LaunchPostGateUp(stream, link, gate_up, op.x);
  LaunchPanelGemm(stream, link, gate_up);
  if (!op.shared.down.IsAbsent()) {
    Launch(stream, space, {GateUp(op.shared, rows, op.x, space.inner, width)});
  }
  LaunchPostDown(stream, link, down, gate_up, op.x, op.routed.limit);
  LaunchPanelGemm(stream, link, down);
  if (!op.shared.down.IsAbsent()) {
    const GemmOutput output = To(op.moe.outputs + ptrdiff_t{per_token} * op.x.width, (per_token + 1) * op.x.width);
    Launch(stream, space, {Linear(op.shared.down, rows, From(space.inner, width), output)});
  }
  LaunchCollectSums(stream, link, down, per_token, op.moe.outputs);
}

}  // namespace

void LaunchOffloaded(Stream& stream, const Workspace& space, const ExpertsOp& op) {
  (op.rows.count > kMaxExactRows ? LaunchStreamed : LaunchWithCpu)(stream, space, op);
}

}  // namespace winnow::cuda
