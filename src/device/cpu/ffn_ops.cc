#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

#include "device/cpu/gemm.h"
#include "device/cpu/ops.h"
#include "device/cpu/search_kernels.h"

namespace winnow::cpu {
namespace {

constexpr float kOutOfReach = -std::numeric_limits<float>::infinity();

// Leaves only the best groups' experts within reach. `biased` is one row's score + bias.
void KeepBestGroups(const Router& router, float* biased) {
  const int size = router.gate.shape.rows / router.groups;
  float totals[kMaxExpertGroups];
  for (int group = 0; group < router.groups; ++group) {
    float first = kOutOfReach;
    float second = kOutOfReach;
    for (const float value : std::span(Line(biased, group, size), size)) {
      second = std::max(second, std::min(first, value));
      first = std::max(first, value);
    }
    totals[group] = first + second;
  }
  std::array<bool, kMaxExpertGroups> kept{};
  for (int i = 0; i < router.groups_per_token; ++i) {
    const int best = ArgMax(totals, router.groups);
    totals[best] = kOutOfReach;
    kept[best] = true;
  }
  for (int group = 0; group < router.groups; ++group) {
    if (!kept[group]) std::fill_n(Line(biased, group, size), size, kOutOfReach);
  }
}

// Turns one row's router logits into its experts, best first, and their weights.
void ChooseExperts(const Router& router, const float* logits, int32_t* chosen, float* weights) {
  const int experts = router.gate.shape.rows;
  float scores[kMaxExperts];
  float biased[kMaxExperts];
  Sigmoid(logits, experts, scores);
  Add(scores, router.bias, experts, biased);
  if (router.groups_per_token < router.groups) KeepBestGroups(router, biased);
  float sum = 0;
  for (int i = 0; i < router.experts_per_token; ++i) {
    chosen[i] = ArgMax(biased, experts);
    biased[chosen[i]] = kOutOfReach;
    weights[i] = scores[chosen[i]];
    sum += weights[i];
  }
  const float factor = router.normalize ? router.scale / (sum + 1e-20F) : router.scale;
  for (int i = 0; i < router.experts_per_token; ++i) weights[i] *= factor;
}

// One MLP with all the rows that reach it, so that its weights are read once.
struct Group {
  const MlpWeights* weights;
  int expert;
  std::span<const Assignment> members;
  Bf16* inner;  // [members, width]

  int size() const { return static_cast<int>(members.size()); }
  int width() const { return weights->down.shape.cols; }
};

// Some MLPs, each on its own share of the same rows.
class MlpBatch {
 public:
  MlpBatch(Context& context, const Rows& rows, const Normed& x)
      : pool_(context.pool),
        workspace_(context.workspace),
        live_(context.LiveRows(rows)),
        x_(x, live_, workspace_.inverse_rms),
        hidden_(x.width) {}

  // Adds an MLP that every row reaches. Row r's output is the last of the `lines` lines that it has.
  void AddForAllRows(const MlpWeights& weights, int lines) {
    Assignment* members = workspace_.shared_members.Take(live_.size());
    for (int i = 0; i < x_.size(); ++i) members[i] = {i, (live_[i] + 1) * lines - 1};
    groups_[group_count_++] = {
        &weights, 0, {members, live_.size()}, workspace_.shared_inner.Take(live_.size(), weights.down.shape.cols)};
  }

  // Adds the experts that rows have chosen, by a counting sort.
  void AddChosen(const MlpWeights& experts, const MoeBuffers& moe) {
    const int k = moe.experts_per_token;
    const auto for_each_choice = [&](const auto& visit) {
      for (int i = 0; i < x_.size(); ++i) {
        for (int j = 0; j < k; ++j) {
          const int expert = moe.chosen[live_[i] * k + j];
          if (expert >= 0) visit(expert, Assignment{i, live_[i] * (k + 1) + j});
        }
      }
    };
    std::array<size_t, kMaxExperts> counts{};
    for_each_choice([&](int expert, Assignment /*member*/) { ++counts[expert]; });

    const int width = experts.down.shape.cols;
    Assignment* members = workspace_.expert_members.Take(live_.size(), k);
    Bf16* inner = workspace_.expert_inner.Take(live_.size() * k, width);
    std::array<Assignment*, kMaxExperts> next{};
    for (int expert = 0; expert < experts.down.shape.count; ++expert) {
      if (counts[expert] == 0) continue;
      groups_[group_count_++] = {&experts, expert, {members, counts[expert]}, inner};
      next[expert] = members;
      members += counts[expert];
      inner += counts[expert] * width;
    }
    for_each_choice([&](int expert, Assignment member) { *next[expert]++ = member; });
  }

  // Calls emit(output line, first column, sums) for each kPanelRows columns of each output.
  template <typename Emit>
  void Run(const Emit& emit) const {
    GateAndUp();
    int64_t cycles = 0;
    for (const Group& group : groups()) cycles += PanelCycles(group.width(), group.size());
    pool_.For(hidden_ / kPanelRows, cycles, [&](int panel, int /*thread*/) {
      for (const Group& group : groups()) {
        MultiplyPanels(
            {PanelOf(group.weights->down, group.expert, panel)}, 0, group.size(),
            [&](int m) { return Line(group.inner, m, group.width()); },
            [&](int m, float* const* sums) { emit(group.members[m].output, panel * kPanelRows, sums[0]); });
      }
    });
  }

 private:
  std::span<const Group> groups() const { return {groups_.data(), group_count_}; }

  // inner = silu(gate x) * up x. A task is a panel of gate rows with its panel of up rows.
  void GateAndUp() const {
    int panels = 0;
    for (const Group& group : groups()) panels = std::max(panels, group.width() / kPanelRows);
    pool_.For(static_cast<int>(group_count_) * panels, 2 * PanelCycles(hidden_, 1), [&](int task, int /*thread*/) {
      const Group& group = groups_[task / panels];
      const int panel = task % panels;
      const int col = panel * kPanelRows;
      if (col >= group.width()) return;
      const Matrix& gate_up = group.weights->gate_up;
      MultiplyPanels(
          {PanelOf(gate_up, group.expert, panel), PanelOf(gate_up, group.expert, group.width() / kPanelRows + panel)},
          0, group.size(), [&](int m) { return x_.values(group.members[m].input); },
          [&](int m, float* const* sums) {
            GatedSilu(sums[0], sums[1], x_.inverse_rms(group.members[m].input), group.weights->limit, kPanelRows,
                      Line(group.inner, m, group.width()) + col);
          });
    });
  }

  ThreadPool& pool_;
  const Workspace& workspace_;
  std::span<const int32_t> live_;
  NormedRows x_;
  int hidden_;
  std::array<Group, kMaxExperts + 1> groups_{};
  size_t group_count_ = 0;
};

// With the workspace's arrays in place of null ones.
MoeBuffers Completed(MoeBuffers moe, const Workspace& workspace, int rows, int hidden) {
  const size_t k = moe.experts_per_token;
  if (moe.weights == nullptr) moe.weights = workspace.chosen_weights.Take(rows, k);
  if (moe.outputs == nullptr) moe.outputs = workspace.expert_outputs.Take(rows * (k + 1), hidden);
  return moe;
}

}  // namespace

void Execute(Context& context, const MlpOp& op) {
  MlpBatch batch(context, op.rows, op.x);
  batch.AddForAllRows(op.weights, /*lines=*/1);
  batch.Run([&](int row, int col, float* sums) { WriteHidden(op.out, row, col, sums, op.add, op.next_norm); });
}

void Execute(Context& context, const RouteOp& op) {
  const MoeBuffers moe = Completed(op.moe, context.workspace, op.rows.count, op.x.width);
  const int experts = op.router.gate.shape.rows;
  const int k = moe.experts_per_token;
  WINNOW_CHECK(experts <= kMaxExperts && op.router.groups <= kMaxExpertGroups && k == op.router.experts_per_token);
  const std::span<const int32_t> live = context.LiveRows(op.rows);
  const NormedRows x(op.x, live, context.workspace.inverse_rms);
  float* logits = context.workspace.router_logits.Take(op.rows.count, experts);
  x.MultiplyInto(context.pool, op.router.gate, logits);
  std::fill_n(moe.chosen, op.rows.count * k, -1);
  context.pool.For(x.size(), int64_t{8} * experts, [&](int i, int /*thread*/) {
    const int row = live[i];
    ChooseExperts(op.router, Line(logits, row, experts), Line(moe.chosen, row, k), Line(moe.weights, row, k));
  });
}

void Execute(Context& context, const ExpertsOp& op) {
  const MoeBuffers moe = Completed(op.moe, context.workspace, op.rows.count, op.x.width);
  MlpBatch batch(context, op.rows, op.x);
  if (op.shared.down.data != nullptr) batch.AddForAllRows(op.shared, moe.experts_per_token + 1);
  batch.AddChosen(op.routed, moe);
  batch.Run(
      [&](int line, int col, float* sums) { Narrow(sums, 1, kPanelRows, Line(moe.outputs, line, op.x.width) + col); });
}

// The shared expert is added first, and then the others in order of index.
void Execute(Context& context, const CombineOp& op) {
  const int hidden = op.out.normed.width;
  const MoeBuffers moe = Completed(op.moe, context.workspace, op.rows.count, hidden);
  const int k = moe.experts_per_token;
  const std::span<const int32_t> live = context.LiveRows(op.rows);
  context.pool.For(static_cast<int>(live.size()), int64_t{k} * hidden / 4, [&](int i, int /*thread*/) {
    const int row = live[i];
    std::array<int, kMaxExpertsPerToken> places{};
    const std::span order(places.data(), k);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int j) { return moe.chosen[row * k + j]; });

    for (int col = 0; col < hidden; col += kPanelRows) {
      float total[kPanelRows] = {};
      const auto add = [&](int j, float weight) {
        float output[kPanelRows];
        Widen(Line(moe.outputs, row * (k + 1) + j, hidden) + col, 1, kPanelRows, output);
        AddScaled(output, weight, kPanelRows, total);
      };
      if (op.has_shared) add(k, 1);
      for (const int j : order) add(j, moe.weights[row * k + j]);
      WriteHidden(op.out, row, col, total, op.add, op.next_norm);
    }
  });
}

}  // namespace winnow::cpu
