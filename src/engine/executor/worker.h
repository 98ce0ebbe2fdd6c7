#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "device/device.h"
#include "engine/capacity.h"
#include "engine/executor/cache_gatherer.h"
#include "engine/executor/step_tables.h"
#include "engine/spec/drafter.h"
#include "engine/spec/verifier.h"
#include "engine/step.h"
#include "model/arena.h"
#include "model/model.h"

namespace winnow {

// Where a stage other than the first receives its IntermediateTensors.
struct StageInput {
  void Layout(Arena& arena, const Architecture& config, int rows);

  Bf16* hidden = nullptr;        // [rows, hidden]
  int32_t* selection = nullptr;  // [rows, index_top_k]
};

// Turns steps into calls on one device. It allocates nothing there after its constructor.
class Worker {
 public:
  static constexpr int kMaxStepsInFlight = 2;

  // What a worker allocates on the device besides its Model.
  static size_t DeviceBytes(const Capacity& capacity, const Architecture& config);

  // Loads the model and records the graphs. A stage that is not the first reads `input` in each step.
  Worker(Device& device, const Checkpoint& checkpoint, const Capacity& capacity, const IntermediateTensors& input = {},
         const LoadProgress& progress = {}, Communicator* peers = nullptr);

  // Queues a step. On the last stage a masked one stops after its forward pass, and must be resumed before another is
  // launched.
  void Launch(const Step& step);
  void Resume(const Step& step, const Masks& masks);
  // Waits for the oldest step in flight, and returns an outcome for each entry if this is the last stage.
  std::vector<Outcome> Finish(const Step& step) { return Read(step, Wait()); }
  // Its two halves, between which is the block that came down.
  std::byte* Wait();
  std::vector<Outcome> Read(const Step& step, std::byte* block) const;
  // What that step took, where a single stage chooses its depth or its chunks by it.
  std::vector<Timing> Timings(const Step& step) const;
  // What each step leaves for the next stage.
  const IntermediateTensors& output() const { return output_; }

  // For the last stage of a pipeline, after Finish. Runs draft pass 0, 1, 2..., and waits for a draft for each entry
  // that samples. The next pass goes on from those, unless they are replaced.
  std::vector<int32_t> Draft(const Step& step, int pass);
  void ReplaceDrafts(const Step& step, int pass, const std::vector<int32_t>& drafts);

  // Launch does this with the step's own changes.
  void Apply(const SlotChanges& changes);
  Model& model() { return model_; }
  // The kernels in the step's graph, if it runs as one.
  std::optional<int> KernelCount(const Step& step) const;

 private:
  // The worker's device memory.
  struct Arrays {
    void Layout(Arena& arena, const Capacity& capacity, int vocabulary);

    Sequences sequences;
    int32_t* page_table = nullptr;       // [slots, ContextPages()]
    Rows draft_rows;                     // [slots]
    int32_t* draft_row_index = nullptr;  // [slots]
    int32_t* drafts = nullptr;           // [slots] Of a pass that is no part of a step.
    int32_t* restored = nullptr;         // The snapshot of a Restore.
    std::byte* inputs = nullptr;
    std::byte* outputs = nullptr;
    std::byte* masks = nullptr;
  };

  struct WholeStep {
    StepSize size;
    std::unique_ptr<Graph> graph;
  };
  using DraftPasses = std::vector<std::unique_ptr<Graph>>;

  // How a step runs. What has no graph is launched directly.
  struct LaunchPlan {
    StepSize size;  // With the padding.
    Graph* whole = nullptr;
    Graph* forward = nullptr;
    const DraftPasses* drafts = nullptr;
    int draft_rows = 0;  // The rows of a draft pass.
  };

  // Where a step's outputs come down, and the points that it passes.
  struct OutputSlot {
    Buffer outputs{nullptr, nullptr};
    std::unique_ptr<Event> done;
    std::unique_ptr<Event> started;   // Recorded only if the step is timed.
    std::unique_ptr<Event> drafting;  // Null unless steps make drafts.
  };

  bool IsTimed(const Step& step) const {
    return output_slots_.front().drafting || step.split_off || !step.IsDecodeOnly();
  }
  void RecordGraphs();
  LaunchPlan PlanLaunch(const Step& step) const;
  // All that follows the forward pass, where the step is not one graph.
  void Conclude(const Step& step, const LaunchPlan& plan, bool masked);
  void LaunchDraftPass(const Step& step, const LaunchPlan& plan, int pass);
  void QueueDownload(const Step& step, const StepSize& size);

  // These call only Device::Run, and are the same whether recorded or not.
  void RunForward(int rows, int position_bound, const std::optional<GatheredCache>& gathered = {});
  void RunPromptLogprobs(const StepSize& size);
  void RunSampling(const StepSize& size, int position_bound, bool masked);
  void RunDraftPass(int pass, int count, int position_bound);
  Pass MakePass(const Rows& rows, int position_bound) const;
  Rows DraftRows(int count) const;

  Device& device_;
  Capacity capacity_;
  const Verifier& verifier_;
  IntermediateTensors input_;
  IntermediateTensors output_;
  Model model_;
  std::unique_ptr<Drafter> drafter_;  // Null unless the device drafts.
  Arrays arrays_;
  CacheGatherer gatherer_;
  Arena arena_;
  // See GraphSizes. The first two are by rows.
  std::map<int, WholeStep> whole_graphs_;
  std::map<int, std::unique_ptr<Graph>> forward_graphs_;
  std::map<int, DraftPasses> draft_graphs_;

  std::vector<std::byte> staging_;  // The host's copy of a block on its way up.
  std::array<OutputSlot, kMaxStepsInFlight> output_slots_;
  OutputSlot draft_output_;
  uint64_t launched_ = 0;
  uint64_t finished_ = 0;
};

}  // namespace winnow
