#include "engine/executor/pipeline_stage.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace winnow {
namespace {

using Clock = std::chrono::steady_clock;

double MillisecondsSince(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

bool IsStale(const Entry& entry) { return entry.slot < 0; }

}  // namespace

std::array<size_t, 2> PipelineStage::RowBytes(const Architecture& config, int layer) {
  return {config.ResidualWidth() * sizeof(Bf16), config.ReusedSelectionWidth(layer) * sizeof(int32_t)};
}

PipelineStage::PipelineStage(const Deployment& deployment, int index, Link* from, Link* to)
    : index_(index), from_(from), to_(to), tp_group_(deployment, index), draft_tracker_(deployment.plan.capacity) {
  const LayerRange layers = deployment.plan.StageLayers(index);
  if (from != nullptr) bytes_in_ = RowBytes(deployment.checkpoint.config(), layers.begin);
  if (to != nullptr) bytes_out_ = RowBytes(deployment.checkpoint.config(), layers.end);
  for (StepTimer& timer : timers_) timer = {tp_group_.device().CreateEvent(), tp_group_.device().CreateEvent()};
}

void PipelineStage::Relay(StepMessage& message) {
  const Step& step = message.step;
  StepTimer& timer = timers_[relayed_ % timers_.size()];
  if (relayed_++ >= timers_.size()) {
    tp_group_.Wait();
    timer.end->Wait();
    timer.timing.milliseconds = timer.end->MillisecondsSince(*timer.start);
    message.timings.push_back(timer.timing);
  }
  const int rows = StepSize::Of(step).rows;
  timer.timing = {.stage = index_, .rows = rows, .prefill_position = step.PrefillPosition()};

  Receive(rows);
  timer.start->Record();
  tp_group_.Launch(step);
  timer.end->Record();
  Send(rows);
}

void PipelineStage::Conclude(StepMessage message, const std::function<Masks()>& masks,
                             const std::function<void(Report)>& report) {
  Step& step = message.step;
  const StepSize size = StepSize::Of(step);
  const auto empty_report = [&] { return Report{.outcomes = std::vector<Outcome>(step.entries.size())}; };
  Report next = empty_report();
  next.timings = std::move(message.timings);

  Receive(size.rows);
  const Masks step_masks = step.IsMasked() ? masks() : Masks();
  draft_tracker_.DropStale(step);
  if (std::ranges::all_of(step.entries, IsStale)) {
    tp_group_.Apply(step.changes);
  } else {
    const Clock::time_point start = Clock::now();
    tp_group_.Launch(step);
    if (step.IsMasked()) tp_group_.Resume(step, step_masks);
    next.outcomes = tp_group_.Finish(step);
    next.timings.push_back({.stage = index_,
                            .rows = size.rows,
                            .milliseconds = MillisecondsSince(start),
                            .prefill_position = step.PrefillPosition(),
                            .is_typical = !step.IsDecodeOnly() || std::ranges::none_of(step.entries, IsStale)});
  }

  const int passes = draft_tracker_.Accept(step, next.outcomes);
  for (int pass = 0; pass < passes; ++pass) {
    if (step.draft_plan.waves) report(std::exchange(next, empty_report()));
    const Clock::time_point start = Clock::now();
    Draft(step, pass, next.outcomes);
    next.timings.push_back({.stage = Timing::kDraftPass,
                            .rows = size.runs,
                            .milliseconds = MillisecondsSince(start),
                            .is_typical = step.IsDecodeOnly()});
  }
  next.last = true;
  report(std::move(next));
}

void PipelineStage::Draft(const Step& step, int pass, std::vector<Outcome>& outcomes) {
  const std::vector<int32_t> sampled = tp_group_.Draft(step, pass);
  std::vector<int32_t> drafts = sampled;
  draft_tracker_.Extend(step, pass, drafts, outcomes);
  if (drafts != sampled) tp_group_.ReplaceDrafts(step, pass, drafts);
}

void PipelineStage::Receive(int rows) {
  if (from_ == nullptr) return;
  from_->Receive(std::array{std::span(reinterpret_cast<std::byte*>(tp_group_.input().hidden), rows * bytes_in_[0]),
                            std::span(reinterpret_cast<std::byte*>(tp_group_.input().selection), rows * bytes_in_[1])});
}

void PipelineStage::Send(int rows) {
  const IntermediateTensors& output = tp_group_.output();
  to_->Send(std::array{std::span(reinterpret_cast<const std::byte*>(output.hidden), rows * bytes_out_[0]),
                       std::span(reinterpret_cast<const std::byte*>(output.selection), rows * bytes_out_[1])});
}

}  // namespace winnow
