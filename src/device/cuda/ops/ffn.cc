#include <algorithm>
#include <vector>

#include "base/error.h"
#include "device/cuda/kernels/moe/moe.h"
#include "device/cuda/ops/gemms.h"
#include "device/cuda/ops/ops.h"

namespace winnow::cuda {
namespace {

// Each slice of columns is a batch, with logits of its own. The router's kernel has time to find the RMS.
Gemm RouterLogits(const Gpu& gpu, const Workspace& space, const RouteOp& op) {
  const MatrixShape& shape = op.router.gate.shape;
  WINNOW_CHECK(!shape.encoding.IsQuantized());  // Records cannot be sliced so.
  const int slices = gpu.warpgroups && op.rows.count > kMaxSlicedRows ? 1 : ChooseRouterSlices(shape.cols);
  const int stride = RouterStride(shape.rows);
  Gemm gemm = Unsplit(op.router.gate, op.rows.count, From(op.x.values, op.x.width),
                      To(space.router_logits, slices * stride, stride));
  gemm.batches = slices;
  gemm.weights.units /= slices;
  gemm.weights.matrix_stride = gemm.weights.units;
  gemm.input.batch_stride = shape.cols / slices;
  gemm.splits = ChooseSplits({.rows = shape.rows, .cols = shape.cols / slices}, slices);
  return gemm;
}

ExpertGroups GroupsOf(const Workspace& space, int choices, int experts, int size) {
  return {MaxExpertGroups(choices, experts, size), size, space.group_experts, space.group_pairs, space.group_count};
}

// The router also makes groups of kMmaRows. Larger ones take a kernel of their own.
void Route(Stream& stream, const Workspace& space, const RouteOp& op, const ExpertGroups& groups) {
  const Gemm logits = RouterLogits(stream.gpu(), space, op);
  Launch(stream, space, {logits});
  float* const weights = op.moe.weights != nullptr ? op.moe.weights : space.expert_weights;
  const RouteParams route = {op.rows,       op.router, op.x,   space.router_logits,  logits.batches,
                             op.moe.chosen, weights,   groups, space.finished_blocks};
  LaunchRoute(stream, route);
  if (groups.size > kMmaRows) LaunchPermute(stream, route);
}

MoeCombineParams CombineParamsOf(const Workspace& space, const CombineOp& op) {
  const float* weights = op.moe.weights != nullptr ? op.moe.weights : space.expert_weights;
  return {op.rows.count, op.moe.experts_per_token, op.has_shared, weights, op.out, op.next_norm, op.add};
}

bool HasLeanCodes(const ExpertsOp& op) {
  const auto lean = [](const Matrix& matrix) {
    return matrix.IsAbsent() || !SplitsWeights(ChooseDequantizer(matrix.shape));
  };
  return op.routed.gate_up.shape.encoding.IsQuantized() && lean(op.routed.gate_up) && lean(op.routed.down) &&
         lean(op.shared.gate_up) && lean(op.shared.down);
}

// One launch for some skinny GEMMs and their `takers`, each of which takes the outputs of one. An expert's second
// GEMM then streams while others' first ones end. Only the last may have several groups.
std::vector<Gemm> Chained(std::vector<Gemm> gemms, const std::vector<Gemm>& takers, unsigned* counts) {
  for (size_t i = 0; i < takers.size(); ++i) {
    Gemm taker = takers[i];
    taker.input_tiles = gemms[i].made_tiles = counts + i;
    taker.all_input_tiles = gemms[i].weights.tiles;
    taker.independent = gemms[i].independent;
    taker.follows_routing = gemms[i].follows_routing;
    gemms.push_back(taker);
  }
  return gemms;
}

// The grouped GEMMs of an ExpertsOp, which may have only a batch of the layer's `experts`.
struct ExpertGemms {
  ExpertGemms(const Gpu& gpu, const Workspace& space, const ExpertsOp& op, const GemmKernel& kernel, int experts) {
    const int rows = op.rows.count;
    const int per_token = op.moe.experts_per_token;
    const int choices = rows * per_token;
    const int pairs_per_row = per_token + 1;
    const int hidden = op.x.width;
    const bool has_shared = op.shared.down.data != nullptr;
    Bf16* const outputs = op.moe.outputs != nullptr ? op.moe.outputs : space.expert_outputs;
    width = std::max(op.routed.down.shape.cols, has_shared ? op.shared.down.shape.cols : 0);

    // The shared expert goes first: it needs no routing, so it keeps the memory busy meanwhile.
    if (has_shared) {
      Bf16* const inner = space.inner + static_cast<ptrdiff_t>(per_token) * width;
      gate_up.push_back(GateUp(op.shared, rows, op.x, inner, pairs_per_row * width));
      gate_up.back().independent = true;
      down.push_back(Unsplit(op.shared.down, rows, From(inner, pairs_per_row * width),
                             To(outputs + static_cast<ptrdiff_t>(per_token) * hidden, pairs_per_row * hidden)));
    }
    gate_up.push_back(GateUp(op.routed, rows, op.x, space.inner, width));
    gate_up.back().pairs_per_input_row = pairs_per_row;
    gate_up.back().follows_routing = true;
    down.push_back(Unsplit(op.routed.down, rows, From(space.inner, width), To(outputs, hidden)));
    down.back().input.lines_per_row = pairs_per_row;
    const auto suits_library = [&](const Gemm& gemm) { return SuitsLibrary(gpu, space, gemm, choices, experts); };
    const bool for_library = suits_library(gate_up.back()) && suits_library(down.back());
    groups = GroupsOf(space, choices, op.routed.down.shape.count, for_library ? kLibraryGroupRows : kernel.rows);
    gate_up.back().groups = down.back().groups = groups;
    for (Gemm& gemm : down) gemm.splits = ChooseSplits({.rows = hidden, .cols = width}, per_token);
  }

  int width;  // Of a line of Workspace::inner.
  ExpertGroups groups;
  std::vector<Gemm> gate_up;
  std::vector<Gemm> down;
};

GemmKernel KernelFor(const Gpu& gpu, const Workspace& space, const ExpertsOp& op) {
  const int rows = op.rows.count;
  const int choices = rows * op.moe.experts_per_token;
  const MatrixShape& down = op.routed.down.shape;
  const auto takes_fp8 = [](const Matrix& matrix) { return InputFormat(matrix.shape) == WeightFormat::kFp8; };
  if (space.fp8_inputs != nullptr && takes_fp8(op.routed.gate_up) && takes_fp8(op.routed.down)) {
    if (const auto kernel = ChooseFp8ExpertGemm(rows, choices, down.count)) return *kernel;
  }
  return ChooseExpertGemm(gpu, rows, choices, down, HasLeanCodes(op));
}

// Only the router groups rows for the skinny kernel. The others give the same bits.
GemmKernel UnfusedKernelFor(const Gpu& gpu, const Workspace& space, const ExpertsOp& op) {
  const GemmKernel kernel = KernelFor(gpu, space, op);
  return kernel.IsSkinny() ? SmallestTiledKernel(gpu) : kernel;
}

}  // namespace

void Launch(Stream& stream, const Workspace& space, const MlpOp& op) {
  const int rows = op.rows.count;
  const int width = op.weights.down.shape.cols;
  Launch(stream, space, {GateUp(op.weights, rows, op.x, space.inner, width)});
  Launch(stream, space, {Linear(op.weights.down, rows, From(space.inner, width), To(op.out, op.next_norm, op.add))});
}

void LaunchMoe(Stream& stream, const Workspace& space, const RouteOp& route, const ExpertsOp& experts,
               const CombineOp& combine) {
  const int rows = experts.rows.count;
  const int count = experts.routed.down.shape.count;
  const MoeCombineParams weighted_sum = CombineParamsOf(space, combine);
  if (experts.routed.down.offloaded >= 0) {
    Route(stream, space, route, GroupsOf(space, rows * experts.moe.experts_per_token, count, kMmaRows));
    ExpertsOp unfused = experts;
    unfused.moe.outputs = space.expert_outputs;
    Launch(stream, space, unfused);
    return LaunchMoeCombine(stream, weighted_sum, space.expert_outputs);
  }

  const GemmKernel kernel = KernelFor(stream.gpu(), space, experts);
  const ExpertGemms gemms(stream.gpu(), space, experts, kernel, count);
  Route(stream, space, route, gemms.groups);

  if (FusesDown(rows, gemms.down.back().Size())) {
    // These blocks all run at once, and those that a multiprocessor gets on top of its share should start early.
    Launch(stream, space, kernel, {gemms.gate_up.rbegin(), gemms.gate_up.rend()});
    const PackedMatrix shared = combine.has_shared ? Packed(experts.shared.down) : PackedMatrix{};
    LaunchDownCombine(stream, {weighted_sum, Packed(experts.routed.down), shared, gemms.groups, space.inner,
                               gemms.width, stream.gpu().HasDependentLaunch()});
    return;
  }
  if (rows <= kMmaRows) {
    Launch(stream, space, kernel, Chained(gemms.gate_up, gemms.down, space.inner_tiles));
  } else {
    Launch(stream, space, kernel, gemms.gate_up);
    Launch(stream, space, kernel, gemms.down);
  }
  LaunchMoeCombine(stream, weighted_sum, space.expert_outputs, space.inner_tiles);
}

void Launch(Stream& stream, const Workspace& space, const RouteOp& op) {
  WINNOW_CHECK(op.moe.weights != nullptr);
  Route(stream, space, op,
        GroupsOf(space, op.rows.count * op.moe.experts_per_token, op.router.gate.shape.rows, kMmaRows));
}

void LaunchExpertBatch(Stream& stream, const Workspace& space, const ExpertsOp& layer, const ExpertsOp& batch,
                       int first) {
  const GemmKernel kernel = UnfusedKernelFor(stream.gpu(), space, layer);
  const ExpertGemms gemms(stream.gpu(), space, batch, kernel, layer.routed.down.shape.count);
  const Router sizes = {.gate = {{.rows = batch.routed.down.shape.count}},
                        .experts_per_token = layer.moe.experts_per_token};
  LaunchPermute(
      stream,
      {.rows = layer.rows, .router = sizes, .chosen = layer.moe.chosen, .groups = gemms.groups, .first_expert = first});
  Launch(stream, space, kernel, gemms.gate_up);
  Launch(stream, space, kernel, gemms.down);
}

void Launch(Stream& stream, const Workspace& space, const ExpertsOp& op) {
  WINNOW_CHECK(op.moe.outputs != nullptr);
  if (op.routed.down.offloaded < 0) return LaunchExpertBatch(stream, space, op, op, 0);
  LaunchOffloaded(stream, space, op);
}

void Launch(Stream& stream, const Workspace& space, const CombineOp& op) {
  WINNOW_CHECK(op.moe.weights != nullptr && op.moe.outputs != nullptr);
  stream.Fence();  // It reads the weights and the residual before it waits.
  LaunchMoeCombine(stream, CombineParamsOf(space, op), op.moe.outputs);
}

}  // namespace winnow::cuda
