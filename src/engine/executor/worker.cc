#include "engine/executor/worker.h"

#include <algorithm>

#include "base/error.h"
#include "engine/executor/graph_sizes.h"

namespace winnow {
namespace {

ModelOptions WithProgress(ModelOptions options, const LoadProgress& progress) {
  options.progress = progress;
  return options;
}

std::vector<uint16_t> CountTokens(const Admission& admission, int vocabulary) {
  std::vector<uint16_t> counts(vocabulary);
  for (int i = 0; i < std::ssize(admission.history); ++i) {
    uint16_t& count = counts[admission.history[i]];
    if (i < admission.prompt_length) {
      count |= kInPrompt;
    } else if ((count & kMaxCount) < kMaxCount) {
      ++count;
    }
  }
  return counts;
}

template <typename T>
void Upload(Device& device, T* to, const std::vector<T>& from) {
  device.Upload(to, from.data(), from.size() * sizeof(T));
}

}  // namespace

void StageInput::Layout(Arena& arena, const Architecture& config, int rows) {
  hidden = arena.Take<Bf16>(static_cast<size_t>(rows) * config.ResidualWidth());
  selection = arena.Take<int32_t>(static_cast<size_t>(rows) * config.index_top_k);
}

void Worker::Arrays::Layout(Arena& arena, const Capacity& capacity, int vocabulary) {
  const auto slots = static_cast<size_t>(capacity.slots);
  const StepSize size = StepSize::Largest(capacity);
  sequences = {.states = arena.Take<SequenceState>(slots),
               .chains = arena.Take<int32_t>(slots * capacity.chain),
               .chain_stride = capacity.chain,
               .counts = arena.Take<uint16_t>(slots * vocabulary),
               .vocabulary = vocabulary,
               .chances = arena.Take<float>(capacity.chain),
               .biases = arena.Take<TokenBias>(slots * kMaxBiases)};
  page_table = arena.Take<int32_t>(slots * capacity.ContextPages());
  draft_rows = {
      .slot = arena.Take<int32_t>(slots), .position = arena.Take<int32_t>(slots), .token = arena.Take<int32_t>(slots)};
  draft_row_index = arena.Take<int32_t>(slots);
  drafts = arena.Take<int32_t>(slots);
  restored = arena.Take<int32_t>(1);
  inputs = arena.Take<std::byte>(StepInputs(nullptr, size).bytes);
  outputs = arena.Take<std::byte>(StepOutputs(nullptr, size, capacity).bytes);
  const size_t mask_words = static_cast<size_t>(size.samples) * Masks::Words(vocabulary);
  masks = arena.Take<std::byte>(StepMasks(nullptr, size, mask_words).bytes);
}

size_t Worker::DeviceBytes(const Capacity& capacity, const Architecture& config) {
  return Arena::Measure([&](Arena& arena) {
    Arrays().Layout(arena, capacity, config.vocabulary);
    CacheGatherer(capacity, config).Layout(arena);
  });
}

Worker::Worker(Device& device, const Checkpoint& checkpoint, const Capacity& capacity, const IntermediateTensors& input,
               const LoadProgress& progress, Communicator* peers)
    : device_(device),
      capacity_(capacity),
      verifier_(VerifierFor(capacity)),
      input_(input),
      model_(checkpoint, WithProgress(capacity.ForModel(), progress), capacity.pages, device, peers),
      drafter_(capacity.drafts > 0 ? MakeDrafter(capacity.draft_method, model_) : nullptr),
      gatherer_(capacity, checkpoint.config()),
      arena_(Arena::Build(device, [&](Arena& arena) {
        arrays_.Layout(arena, capacity, checkpoint.config().vocabulary);
        gatherer_.Layout(arena);
      })) {
  // Parts of these are read before they are written, though to no effect.
  device_.Fill(arrays_.sequences.states, 0, arena_.used());
  for (OutputSlot& output_slot : output_slots_) {
    output_slot.outputs = device_.AllocatePinned(StepOutputs(nullptr, StepSize::Largest(capacity), capacity).bytes);
    output_slot.done = device_.CreateEvent();
    output_slot.started = device_.CreateEvent();
    if (verifier_.PassesInStep(capacity.drafts) > 0) output_slot.drafting = device_.CreateEvent();
  }
  if (verifier_.PassesInStep(capacity.drafts) < capacity.drafts) {
    draft_output_ = {.outputs = device_.AllocatePinned(capacity.slots * sizeof(int32_t)),
                     .done = device_.CreateEvent()};
  }
  RecordGraphs();
  device_.Synchronize();
}

void Worker::RecordGraphs() {
  const GraphSizes sizes(capacity_, model_.IsLastStage());
  const int bound = capacity_.context;
  for (const StepSize& size : sizes.whole) {
    const auto run = [&] {
      RunForward(size.rows, bound);
      RunSampling(size, bound, /*masked=*/false);
      for (int pass = 0; pass < verifier_.PassesInStep(capacity_.drafts); ++pass) RunDraftPass(pass, size.runs, bound);
    };
    whole_graphs_[size.rows] = {size, device_.Record(run)};
  }
  for (const int rows : sizes.forward) forward_graphs_[rows] = device_.Record([&] { RunForward(rows, bound); });
  for (const int count : sizes.drafts) {
    for (int pass = 0; pass < capacity_.drafts; ++pass) {
      draft_graphs_[count].push_back(device_.Record([&] { RunDraftPass(pass, count, bound); }));
    }
  }
}

Worker::LaunchPlan Worker::PlanLaunch(const Step& step) const {
  const StepSize size = StepSize::Of(step);
  LaunchPlan plan{.size = size, .draft_rows = size.runs};
  const int most_rows = step.IsDecodeOnly() ? capacity_.GraphRows() : capacity_.PiecewisePrefillRows();
  if (forward_graphs_.empty() || size.rows > most_rows) return plan;

  const auto forward = forward_graphs_.lower_bound(size.rows);
  plan.size.rows = forward->first;
  plan.forward = forward->second.get();
  if (size.runs > 0 && !draft_graphs_.empty()) {
    const auto drafts = draft_graphs_.lower_bound(size.runs);
    plan.size.runs = plan.draft_rows = drafts->first;
    plan.drafts = &drafts->second;
  }

  const bool is_usual =
      step.IsDecodeOnly() && !step.IsMasked() && verifier_.SuitsFullGraph(size, step.draft_plan, capacity_);
  if (is_usual && !whole_graphs_.empty()) {
    const WholeStep& whole = whole_graphs_.lower_bound(size.rows)->second;
    plan.size = whole.size;
    plan.whole = whole.graph.get();
  }
  return plan;
}

std::optional<int> Worker::KernelCount(const Step& step) const {
  const LaunchPlan plan = PlanLaunch(step);
  const Graph* graph = model_.IsLastStage() ? plan.whole : plan.forward;
  return graph != nullptr ? std::optional(graph->KernelCount()) : std::nullopt;
}

void Worker::Apply(const SlotChanges& changes) {
  const Sequences& sequences = arrays_.sequences;
  for (const Admission& admission : changes.admissions) {
    if (!verifier_.FillsRowsOnDevice() && !model_.IsLastStage()) break;  // Its rows say all that it needs.
    device_.Upload(sequences.states + admission.slot, &admission.state, sizeof(SequenceState));
    Upload(device_, sequences.Chain(admission.slot), admission.chain);
    if (!admission.chances.empty()) Upload(device_, sequences.chances, admission.chances);
    if (!admission.biases.empty()) Upload(device_, sequences.Biases(admission.slot), admission.biases);
    if (admission.state.sampling.Penalized()) {
      Upload(device_, sequences.Counts(admission.slot), CountTokens(admission, sequences.vocabulary));
    }
  }
  for (const PageGrant& grant : changes.grants) {
    Upload(device_, arrays_.page_table + int64_t{grant.slot} * capacity_.ContextPages() + grant.first, grant.pages);
    gatherer_.Apply(grant);
  }
  for (const Restore& restore : changes.restores) {
    device_.Upload(arrays_.restored, &restore.snapshot, sizeof(restore.snapshot));
    model_.CopyState(arrays_.restored, restore.slot);
  }
}

void Worker::Launch(const Step& step) {
  WINNOW_CHECK(launched_ - finished_ < kMaxStepsInFlight);
  Apply(step.changes);
  for (const Entry& entry : step.entries) {
    // Penalties count the drafts in the device's chain, which waves leave behind.
    const bool counts_drafts = entry.penalized && entry.chain_tokens.size() > 1 && model_.IsLastStage();
    if (counts_drafts) Upload(device_, arrays_.sequences.Chain(entry.slot), entry.chain_tokens);
  }
  const OutputSlot& output_slot = output_slots_[launched_ % kMaxStepsInFlight];
  if (IsTimed(step)) output_slot.started->Record();
  const LaunchPlan plan = PlanLaunch(step);
  staging_.resize(StepInputs(nullptr, plan.size).bytes);
  StepInputs(staging_.data(), plan.size).Write(step, plan.size);
  Upload(device_, arrays_.inputs, staging_);

  if (plan.whole != nullptr) {
    plan.whole->Launch();
    return QueueDownload(step, plan.size);
  }
  if (plan.forward != nullptr) {
    plan.forward->Launch();
  } else {
    RunForward(plan.size.rows, step.position_bound, gatherer_.Plan(step, device_));
  }
  if (!model_.IsLastStage()) return QueueDownload(step, plan.size);
  RunPromptLogprobs(plan.size);
  if (!step.IsMasked()) Conclude(step, plan, /*masked=*/false);
}

void Worker::Resume(const Step& step, const Masks& masks) {
  const LaunchPlan plan = PlanLaunch(step);
  const StepSize& size = plan.size;
  staging_.resize(StepMasks(nullptr, size, masks.bits.size()).bytes);
  StepMasks(staging_.data(), size, masks.bits.size()).Write(masks, size);
  Upload(device_, arrays_.masks, staging_);
  // Chains come first, and all their rows sample.
  for (int row = 0; const Entry& entry : step.entries) {
    if (entry.IsChain() && masks.index[row] == Masks::kLate) {
      Upload(device_, StepInputs(arrays_.inputs, size).rows.slot + row, std::vector<int32_t>(entry.rows, -1));
    }
    row += entry.rows;
  }
  Conclude(step, plan, /*masked=*/true);
}

void Worker::Conclude(const Step& step, const LaunchPlan& plan, bool masked) {
  RunSampling(plan.size, step.position_bound, masked);
  const OutputSlot& output_slot = output_slots_[launched_ % kMaxStepsInFlight];
  if (output_slot.drafting) output_slot.drafting->Record();
  for (int pass = 0; pass < verifier_.PassesInStep(step.draft_plan.depth) && plan.draft_rows > 0; ++pass)
    LaunchDraftPass(step, plan, pass);
  QueueDownload(step, plan.size);
}

void Worker::LaunchDraftPass(const Step& step, const LaunchPlan& plan, int pass) {
  if (plan.drafts != nullptr) return (*plan.drafts)[pass]->Launch();
  RunDraftPass(pass, plan.draft_rows, step.position_bound);
}

void Worker::QueueDownload(const Step& step, const StepSize& size) {
  const OutputSlot& output_slot = output_slots_[launched_++ % kMaxStepsInFlight];
  const size_t bytes = model_.IsLastStage() ? StepOutputs(nullptr, size, capacity_).BytesFor(step) : 0;
  if (bytes > 0) device_.Download(output_slot.outputs.get(), arrays_.outputs, bytes);
  output_slot.done->Record();
}

std::byte* Worker::Wait() {
  WINNOW_CHECK(finished_ < launched_);
  const OutputSlot& output_slot = output_slots_[finished_++ % kMaxStepsInFlight];
  output_slot.done->Wait();
  return output_slot.outputs.get();
}

std::vector<Outcome> Worker::Read(const Step& step, std::byte* block) const {
  if (!model_.IsLastStage()) return {};
  return StepOutputs(block, PlanLaunch(step).size, capacity_).Read(step);
}

std::vector<Timing> Worker::Timings(const Step& step) const {
  const OutputSlot& output_slot = output_slots_[(finished_ - 1) % kMaxStepsInFlight];
  if (!IsTimed(step)) return {};
  const StepSize size = StepSize::Of(step);
  const int depth = step.draft_plan.depth;
  if (PlanLaunch(step).whole != nullptr)
    return {{0, size.rows, output_slot.done->MillisecondsSince(*output_slot.started), depth}};

  std::vector<Timing> timings;
  const Event& sampled = output_slot.drafting ? *output_slot.drafting : *output_slot.done;
  timings.push_back({.rows = size.rows,
                     .milliseconds = sampled.MillisecondsSince(*output_slot.started),
                     .prefill_position = step.PrefillPosition()});
  if (output_slot.drafting && depth > 0 && size.runs > 0) {
    timings.push_back(
        {Timing::kDraftPass, size.runs, output_slot.done->MillisecondsSince(*output_slot.drafting) / depth});
  }
  return timings;
}

std::vector<int32_t> Worker::Draft(const Step& step, int pass) {
  LaunchDraftPass(step, PlanLaunch(step), pass);
  const int count = StepSize::Of(step).runs;
  auto* landed = reinterpret_cast<int32_t*>(draft_output_.outputs.get());
  device_.Download(landed, arrays_.drafts, count * sizeof(int32_t));
  draft_output_.done->Record();
  draft_output_.done->Wait();
  std::vector<int32_t> drafts(landed, landed + count);
  std::ranges::replace(drafts, -1, 0);  // As AppendDraftsOp does.
  return drafts;
}

void Worker::ReplaceDrafts(const Step& step, int pass, const std::vector<int32_t>& drafts) {
  Upload(device_, arrays_.draft_rows.token, drafts);
  for (int run = 0; const Entry& entry : step.entries) {
    if (entry.samples == 0) continue;
    const int32_t& draft = drafts[run++];
    if (entry.penalized && entry.slot >= 0) {
      device_.Upload(arrays_.sequences.Chain(entry.slot) + pass + 1, &draft, sizeof(draft));
    }
  }
}

Pass Worker::MakePass(const Rows& rows, int position_bound) const {
  return {.rows = rows,
          .page_table = {.pages = arrays_.page_table, .stride = capacity_.ContextPages()},
          .position_bound = position_bound};
}

void Worker::RunForward(int rows, int position_bound, const std::optional<GatheredCache>& gathered) {
  const StepInputs in(arrays_.inputs, {.rows = rows});
  if (verifier_.FillsRowsOnDevice()) device_.Run(PrepareInputsOp{.rows = in.rows, .sequences = arrays_.sequences});
  Pass pass = MakePass(in.rows, position_bound);
  pass.gathered = gathered;
  pass.snapshots = in.snapshots;
  output_ = model_.Forward(pass, input_);
}

void Worker::RunPromptLogprobs(const StepSize& size) {
  const StepInputs in(arrays_.inputs, size);
  const StepOutputs out(arrays_.outputs, size, capacity_);
  for (int first = 0; first < size.scored; first += capacity_.LogitRows()) {
    const int count = std::min(size.scored - first, capacity_.LogitRows());
    const float* logits = model_.Logits(count, in.scored_row + first);
    model_.GatherLogits(count);
    device_.Run(LogprobsOp{.count = count,
                           .logits = logits,
                           .rows = in.rows,
                           .index = in.scored_row + first,
                           .sequences = arrays_.sequences,
                           .tokens = in.scored_token + first,
                           .out = out.prompt_logprobs + int64_t{first} * out.stride,
                           .stride = out.stride});
  }
}

void Worker::RunSampling(const StepSize& size, int position_bound, bool masked) {
  const StepInputs in(arrays_.inputs, size);
  const StepOutputs out(arrays_.outputs, size, capacity_);
  if (size.samples > 0) {
    const StepMasks masks(masked ? arrays_.masks : nullptr, size, 0);
    const int32_t* index = size.samples == size.rows ? nullptr : in.sample_row;
    const float* logits = model_.Logits(size.samples, index);
    model_.Sample(SampleOp{.count = size.samples,
                           .logits = logits,
                           .rows = in.rows,
                           .index = index,
                           .ahead = 1,
                           .sequences = arrays_.sequences,
                           .mask_index = masks.index,
                           .masks = masks.bits,
                           .tokens = out.samples});
    device_.Run(LogprobsOp{.count = size.samples,
                           .logits = logits,
                           .rows = in.rows,
                           .index = index,
                           .sequences = arrays_.sequences,
                           .tokens = out.samples,
                           .out = out.logprobs,
                           .stride = out.stride});
    device_.Run(AcceptOp{.count = size.runs,
                         .runs = in.runs,
                         .rows = in.rows,
                         .samples = out.samples,
                         .sequences = arrays_.sequences,
                         .next_token = in.next_token,
                         .emitted = out.emitted,
                         .draft_rows = DraftRows(size.runs),
                         .draft_row_index = arrays_.draft_row_index});
  }
  if (drafter_ == nullptr) return;
  Rows shifted = in.rows;
  shifted.token = in.next_token;
  drafter_->Observe(MakePass(shifted, position_bound));
}

void Worker::RunDraftPass(int pass, int count, int position_bound) {
  const Rows draft_rows = DraftRows(count);
  const StepOutputs out(arrays_.outputs, {.runs = count}, capacity_);
  int32_t* const drafts = pass < out.draft_count ? out.drafts + int64_t{pass} * count : arrays_.drafts;
  drafter_->Propose(pass, MakePass(draft_rows, position_bound), arrays_.draft_row_index, arrays_.sequences, drafts);
  device_.Run(
      AppendDraftsOp{.draft_rows = draft_rows, .drafts = drafts, .link = pass + 1, .sequences = arrays_.sequences});
}

Rows Worker::DraftRows(int count) const {
  Rows draft_rows = arrays_.draft_rows;
  draft_rows.count = count;
  return draft_rows;
}

}  // namespace winnow
