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
#include "engine/step.h"
#include "engine/step_tables.h"
#include "model/arena.h"
#include "model/model.h"

namespace winnow {

// Where a stage other than the first receives its Handoff.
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
  static size_t DeviceBytes(const Capacity& capacity, int vocabulary);
  // About how many kernels all of its graphs hold on a GPU.
  static int64_t EstimateGraphKernels(const Capacity& capacity, const Stage& stage);

  // Loads the model and, unless `eager`, records the graphs. A stage that is not the first reads `input` in each step.
  Worker(Device& device, const Checkpoint& checkpoint, const Capacity& capacity, bool eager, const Handoff& input = {},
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
  // What each step leaves for the next stage.
  const Handoff& output() const { return output_; }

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
    int32_t* page_table = nullptr;  // [slots, PagesFor(context)]
    Rows tips;                      // [slots]
    int32_t* tip_index = nullptr;   // [slots]
    int32_t* drafts = nullptr;      // [slots] Of one pass, in a pipeline.
    std::byte* inputs = nullptr;
    std::byte* outputs = nullptr;
    std::byte* masks = nullptr;
  };

  // A decode step of one size: whole, and in the halves between which masks arrive.
  struct Graphs {
    StepSize size;
    std::unique_ptr<Graph> whole;
    std::unique_ptr<Graph> forward;
    std::unique_ptr<Graph> masked_sampling;
  };

  // Where a step's outputs come down.
  struct Landing {
    Buffer outputs{nullptr, nullptr};
    std::unique_ptr<Event> done;
  };

  void RecordGraphs();
  // Null if the step runs eagerly.
  const Graphs* GraphsFor(const Step& step) const;
  StepSize PaddedSize(const Step& step) const;
  void QueueDownload(const Step& step);

  // These call only Device::Run, and are the same whether recorded or not.
  void RunForward(const StepSize& size, int position_bound);
  void RunSampling(const StepSize& size, int position_bound, bool masked);
  void RunDrafts(const StepInputs& in, const StepOutputs& out, int position_bound);
  void RunDraftPass(int pass, int count, int position_bound, int32_t* drafts);
  Pass MakePass(const Rows& rows, int position_bound) const;
  Rows Tips(int count) const;

  Device& device_;
  Capacity capacity_;
  Handoff input_;
  Handoff output_;
  Model model_;
  Arrays arrays_;
  Arena arena_;
  std::map<int, Graphs> graphs_;  // By the number of sequences, or in a pipeline of rows.
  std::map<int, std::vector<std::unique_ptr<Graph>>> draft_graphs_;  // A pipeline's passes, by the number of sequences.

  std::vector<std::byte> staging_;  // The host's copy of a block on its way up.
  std::array<Landing, kMaxStepsInFlight> landings_;
  Landing draft_landing_;
  uint64_t launched_ = 0;
  uint64_t finished_ = 0;
};

}  // namespace winnow
