#include <algorithm>
#include <array>
#include <limits>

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

class FeedForward {
 public:
  FeedForward(Context& context, const FeedForwardOp& op)
      : pool_(context.pool),
        workspace_(context.workspace),
        op_(op),
        live_(context.LiveRows(op.rows)),
        x_(op.hidden.normed, live_, workspace_.inverse_rms) {}

  void Run() {
    if (op_.shared.down.data != nullptr) GroupShared();
    if (op_.experts.down.data != nullptr) GroupByExpert(Route());
    Expand();
    Contract();
  }

 private:
  void GroupShared() {
    Assignment* members = workspace_.shared_members.Take(live_.size());
    for (int i = 0; i < x_.size(); ++i) members[i] = {i, 1};
    groups_[group_count_++] = {&op_.shared,
                               0,
                               {members, live_.size()},
                               workspace_.shared_inner.Take(live_.size(), op_.shared.down.shape.cols)};
  }

  // Writes op.chosen, and returns the weights that go with it.
  const float* Route() const {
    const int experts = op_.router.gate.shape.rows;
    const int k = op_.router.experts_per_token;
    WINNOW_CHECK(experts <= kMaxExperts && op_.router.groups <= kMaxExpertGroups);
    float* logits = workspace_.router_logits.Take(op_.rows.count, experts);
    float* weights = workspace_.chosen_weights.Take(op_.rows.count, k);
    x_.MultiplyInto(pool_, op_.router.gate, logits);
    std::fill_n(op_.chosen, op_.rows.count * k, -1);
    pool_.For(x_.size(), int64_t{8} * experts, [&](int i, int /*thread*/) {
      const int row = live_[i];
      ChooseExperts(op_.router, Line(logits, row, experts), Line(op_.chosen, row, k), Line(weights, row, k));
    });
    return weights;
  }

  // A counting sort of the rows' choices.
  void GroupByExpert(const float* weights) {
    const int k = op_.router.experts_per_token;
    const int width = op_.experts.down.shape.cols;
    Assignment* members = workspace_.expert_members.Take(live_.size(), k);
    Bf16* inner = workspace_.expert_inner.Take(live_.size() * k, width);

    std::array<size_t, kMaxExperts> counts{};
    for (const int row : live_) {
      for (int j = 0; j < k; ++j) ++counts[op_.chosen[row * k + j]];
    }
    std::array<Assignment*, kMaxExperts> next{};
    for (int expert = 0; expert < op_.router.gate.shape.rows; ++expert) {
      if (counts[expert] == 0) continue;
      groups_[group_count_++] = {&op_.experts, expert, {members, counts[expert]}, inner};
      next[expert] = members;
      members += counts[expert];
      inner += counts[expert] * width;
    }
    for (int i = 0; i < x_.size(); ++i) {
      for (int at = live_[i] * k; at < (live_[i] + 1) * k; ++at) *next[op_.chosen[at]]++ = {i, weights[at]};
    }
  }

  // inner = silu(gate x) * up x. A task is a panel of gate rows with its panel of up rows.
  void Expand() const {
    int panels = 0;
    for (int g = 0; g < group_count_; ++g) panels = std::max(panels, groups_[g].width() / kPanelRows);
    pool_.For(group_count_ * panels, 2 * PanelCycles(op_.hidden.normed.width, 1), [&](int task, int /*thread*/) {
      const Group& group = groups_[task / panels];
      const int panel = task % panels;
      const int col = panel * kPanelRows;
      if (col >= group.width()) return;
      const Matrix& gate_up = group.weights->gate_up;
      MultiplyPanels(
          {PanelOf(gate_up, group.expert, panel), PanelOf(gate_up, group.expert, group.width() / kPanelRows + panel)},
          0, group.size(), [&](int m) { return x_.values(group.members[m].input); },
          [&](int m, float* const* sums) {
            GatedSilu(sums[0], sums[1], x_.inverse_rms(group.members[m].input), kPanelRows,
                      Line(group.inner, m, group.width()) + col);
          });
    });
  }

  // hidden += weight * down inner. A task is a panel of columns, and adds a row's experts in order of index.
  void Contract() const {
    const int hidden = op_.hidden.normed.width;
    float* all_sums = workspace_.wide_sums.Take(live_.size(), hidden);
    int64_t cycles = 0;
    for (int g = 0; g < group_count_; ++g) cycles += PanelCycles(groups_[g].width(), groups_[g].size());
    pool_.For(hidden / kPanelRows, cycles, [&](int panel, int /*thread*/) {
      float* totals = Line(all_sums, panel, int64_t{x_.size()} * kPanelRows);  // [live rows, kPanelRows]
      std::fill_n(totals, x_.size() * kPanelRows, 0.0F);
      for (const Group& group : std::span(groups_.data(), group_count_)) {
        MultiplyPanels(
            {PanelOf(group.weights->down, group.expert, panel)}, 0, group.size(),
            [&](int m) { return Line(group.inner, m, group.width()); },
            [&](int m, float* const* sums) {
              if (op_.experts.down.data != nullptr) {
                Bf16 rounded[kPanelRows];
                Narrow(sums[0], 1, kPanelRows, rounded);
                Widen(rounded, 1, kPanelRows, sums[0]);
              }
              AddScaled(sums[0], group.members[m].weight, kPanelRows, Line(totals, group.members[m].input, kPanelRows));
            });
      }
      for (int i = 0; i < x_.size(); ++i) {
        WriteHidden(op_.Out(), live_[i], panel * kPanelRows, Line(totals, i, kPanelRows), op_.Adds(), op_.next_norm);
      }
    });
  }

  ThreadPool& pool_;
  const Workspace& workspace_;
  const FeedForwardOp& op_;
  std::span<const int32_t> live_;
  NormedRows x_;
  std::array<Group, kMaxExperts + 1> groups_{};
  int group_count_ = 0;
};

}  // namespace

void Execute(Context& context, const FeedForwardOp& op) { FeedForward(context, op).Run(); }

}  // namespace winnow::cpu
