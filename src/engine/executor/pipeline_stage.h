#pragma once

#include <array>
#include <functional>
#include <memory>
#include <vector>

#include "comm/link.h"
#include "engine/executor/tp_group.h"
#include "engine/spec/draft_tracker.h"

namespace winnow {

// What goes from stage to stage, beside the activations.
struct StepMessage {
  Step step;
  std::vector<Timing> timings;  // Of this step or of earlier ones.
};

// What the last stage tells the scheduler of the oldest step in flight. A step of waves has a report for its tokens and
// then one for each draft, so that each enters the pipeline as soon as it is known.
struct Report {
  std::vector<Outcome> outcomes;  // One for each entry.
  std::vector<Timing> timings;
  bool last = false;
};

// One stage of a pipeline.
class PipelineStage {
 public:
  // The bytes of a row on its way into the stage that starts at `layer`: its residual, then any selection.
  static std::array<size_t, 2> RowBytes(const Architecture& config, int layer);

  // `from` is null for the first stage, and `to` for the last.
  PipelineStage(const Deployment& deployment, int index, Link* from, Link* to);

  Device& device() const { return tp_group_.device(); }  // Its first rank's.

  // For any stage but the last. Queues the step and the sending of its activations, and adds to its timings.
  void Relay(StepMessage& message);
  // For the last stage. It calls `masks` once for a masked step.
  void Conclude(StepMessage message, const std::function<Masks()>& masks, const std::function<void(Report)>& report);

 private:
  // Times a step on the device.
  struct StepTimer {
    std::unique_ptr<Event> start, end;
    Timing timing;
  };

  void Receive(int rows);
  void Send(int rows);
  // Runs one draft pass, with standing drafts in place of its own.
  void Draft(const Step& step, int pass, std::vector<Outcome>& outcomes);

  int index_;
  Link* from_;
  Link* to_;
  std::array<size_t, 2> bytes_in_{};
  std::array<size_t, 2> bytes_out_{};
  TpGroup tp_group_;
  DraftTracker draft_tracker_;
  std::array<StepTimer, Worker::kMaxStepsInFlight> timers_;
  uint64_t relayed_ = 0;
};

}  // namespace winnow
