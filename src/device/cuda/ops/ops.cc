#include "device/cuda/ops/ops.h"

#include <variant>
#include <vector>

#include "device/cuda/kernels/copy_pages.h"
#include "device/cuda/kernels/kda/kda.h"
#include "device/cuda/kernels/mla/mla.h"
#include "device/cuda/kernels/recurrent.h"
#include "device/cuda/kernels/rowwise.h"
#include "device/cuda/kernels/sampler.h"
#include "device/cuda/ops/gemms.h"

namespace winnow::cuda {
namespace {

// Launches one operation.
struct Launcher {
  Stream& stream;
  const Workspace& space;
  const Op* before;
  const Op* after;

  void operator()(const LinearOp& op) const {
    std::vector<Gemm> gemms;
    for (const LinearOp::Gemm& each : op.gemms) {
      if (each.weights.IsAbsent()) continue;
      gemms.push_back(Linear(each.weights, op.rows.count, From(each.x), To(each.out, each.stride)));
    }
    Launch(stream, space, gemms);
  }

  void operator()(const ProjectOp& op) const {
    // It may read the residual before it waits, which attention does not write.
    const bool follows_attention = std::get_if<MlaOp>(before) != nullptr || std::get_if<GqaOp>(before) != nullptr ||
                                   std::get_if<KeepRowsOp>(before) != nullptr;
    if (op.add && !follows_attention) stream.Fence();
    Launch(stream, space, {Linear(op.weights, op.rows, From(op.x, op.Stride()), To(op.out, op.next_norm, op.add))});
  }

  void operator()(const LogitsOp& op) const {
    Gemm gemm = Linear(op.head, op.count, From(op.x), To(op.logits, op.Stride()));
    gemm.input.index = op.index;
    gemm.input_format = WeightFormat::kBf16;
    Launch(stream, space, {gemm});
  }

  void operator()(const KdaOp& op) const {
    if (op.rows.count <= kMaxExactRows || op.least_log_decay * kKdaChunkTokens < kLeastKdaChunkLogDecay) {
      return LaunchStepwiseKda(stream, op, KdaTokens::kAll);
    }
    LaunchStepwiseKda(stream, op, KdaTokens::kBeforeChunks);
    LaunchChunkedKda(stream, op, space.kda_chunks);
    LaunchStepwiseKda(stream, op, KdaTokens::kAfterChunks);
  }

  void operator()(const SelectKeysOp& op) const { LaunchSelectKeys(stream, op, space.chunk_maxima); }
  void operator()(const MergeCandidatesOp& op) const { LaunchMergeCandidates(stream, op); }
  void operator()(const ShardSelectionOp& op) const { LaunchShardSelection(stream, op); }
  void operator()(const KeepRowsOp& op) const { LaunchKeepRows(stream, op); }
  void operator()(const PoolIndexKeysOp& op) const { LaunchPoolIndexKeys(stream, op); }
  void operator()(const CopyPagesOp& op) const { LaunchCopyPages(stream, op); }
  void operator()(const MlaOp& op) const { Launch(stream, space, op, before, after); }
  void operator()(const ValueUpOp& op) const { Launch(stream, space, op, after); }
  void operator()(const SampleOp& op) const { LaunchSample(stream, op, space.partial_samples); }
  void operator()(const PartialSampleOp& op) const { LaunchPartialSample(stream, op); }
  void operator()(const ReduceSamplesOp& op) const { LaunchReduceSamples(stream, op); }
  void operator()(const LogprobsOp& op) const { LaunchLogprobs(stream, op); }

  template <typename Operation>
  void operator()(const Operation& op) const {
    if constexpr (requires { LaunchRowwise(stream, op); }) {
      LaunchRowwise(stream, op);
    } else {
      Launch(stream, space, op);
    }
  }
};

}  // namespace

void LaunchOps(Stream& stream, const Workspace& space, std::span<const Op> ops) {
  const auto at = [&](size_t i) { return i < ops.size() ? &ops[i] : nullptr; };
  for (size_t i = 0; i < ops.size(); ++i) {
    const auto* route = std::get_if<RouteOp>(at(i));
    const auto* experts = std::get_if<ExpertsOp>(at(i + 1));
    const auto* combine = std::get_if<CombineOp>(at(i + 2));
    if (route != nullptr && experts != nullptr && combine != nullptr && experts->moe.outputs == nullptr) {
      LaunchMoe(stream, space, *route, *experts, *combine);
      i += 2;
    } else {
      std::visit(Launcher{stream, space, i > 0 ? at(i - 1) : nullptr, at(i + 1)}, ops[i]);
    }
  }
}

}  // namespace winnow::cuda
