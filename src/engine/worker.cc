#include "engine/worker.h"

#include <algorithm>
#include <bit>

#include "base/error.h"

namespace winnow {
namespace {

// Every number of sequences up to 8 has graphs, and then four numbers to each doubling: under a fifth is padding.
std::vector<int> GraphSizes(int slots) {
  std::vector<int> sizes;
  for (int sequences = 0; sequences < slots;) {
    sequences += std::max(static_cast<int>(std::bit_floor(static_cast<unsigned>(sequences))) / 4, 1);
    sizes.push_back(std::min(sequences, slots));
  }
  return sizes;
}

// The decode steps that have graphs, by what they are looked up with.
std::map<int, StepSize> GraphSteps(const Capacity& capacity) {
  std::map<int, StepSize> steps;
  if (capacity.IsPipeline()) {
    for (const int rows : GraphSizes(capacity.Samples())) steps[rows] = StepSize::OfRows(rows, capacity.slots);
  } else {
    for (const int count : GraphSizes(capacity.slots)) steps[count] = StepSize::OfChains(count, capacity.chain);
  }
  return steps;
}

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
  hidden = arena.Take<Bf16>(static_cast<size_t>(rows) * config.hidden);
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
  page_table = arena.Take<int32_t>(slots * PagesFor(capacity.context));
  tips = {
      .slot = arena.Take<int32_t>(slots), .position = arena.Take<int32_t>(slots), .token = arena.Take<int32_t>(slots)};
  tip_index = arena.Take<int32_t>(slots);
  if (capacity.IsPipeline()) drafts = arena.Take<int32_t>(slots);
  inputs = arena.Take<std::byte>(StepInputs(nullptr, size).bytes);
  outputs = arena.Take<std::byte>(StepOutputs(nullptr, size, capacity).bytes);
  const size_t mask_words = static_cast<size_t>(size.samples) * Masks::Words(vocabulary);
  masks = arena.Take<std::byte>(StepMasks(nullptr, size, mask_words).bytes);
}

size_t Worker::DeviceBytes(const Capacity& capacity, int vocabulary) {
  return Arena::Measure([&](Arena& arena) { Arrays().Layout(arena, capacity, vocabulary); });
}

int64_t Worker::EstimateGraphKernels(const Capacity& capacity, const Stage& stage) {
  constexpr int kSelectionKernels = 3;  // For each chunk of rows that the indexer scores.
  const bool sliced = stage.shard.ranks > 1;
  const int sampling_kernels = sliced ? 11 : 7;  // With the head, and for a draft with its input.
  const int layer_kernels = (stage.config.grouped ? 7 : 10) + (sliced ? 2 : 0);
  int indexers = 0;
  for (int layer = stage.layers.begin; layer < stage.layers.end; ++layer) {
    indexers += stage.config.Kind(layer).indexer ? 1 : 0;
  }
  const auto selection = [&](int rows) {
    return stage.config.grouped ? 0
                                : kSelectionKernels * CeilDiv(sizeof(float) * rows * stage.context, stage.score_bytes);
  };

  const int copies = stage.last ? 2 : 1;  // The last stage also records each step in halves.
  size_t kernels = 0;
  for (const auto& [key, size] : GraphSteps(capacity)) {
    kernels += copies * (layer_kernels * (stage.layers.end - stage.layers.begin) + indexers * selection(size.rows) +
                         (stage.last ? sampling_kernels : 0));
  }
  const int passes = stage.last ? capacity.drafts * (capacity.IsPipeline() ? 1 : copies) : 0;
  for (const int sequences : GraphSizes(capacity.slots)) {
    kernels += passes * (layer_kernels + selection(sequences) + sampling_kernels);
  }
  return static_cast<int64_t>(kernels);
}

Worker::Worker(Device& device, const Checkpoint& checkpoint, const Capacity& capacity, bool eager, const Handoff& input,
               const LoadProgress& progress, Communicator* peers)
    : device_(device),
      capacity_(capacity),
      input_(input),
      model_(checkpoint, WithProgress(capacity.ForModel(), progress), capacity.pages, device, peers),
      arena_(Arena::Build(device,
                          [&](Arena& arena) { arrays_.Layout(arena, capacity, checkpoint.config().vocabulary); })) {
  // Parts of these are read before they are written, though to no effect.
  device_.Fill(arrays_.sequences.states, 0, arena_.used());
  for (Landing& landing : landings_) {
    landing.outputs = device_.AllocatePinned(StepOutputs(nullptr, StepSize::Largest(capacity), capacity).bytes);
    landing.done = device_.CreateEvent();
  }
  if (capacity.IsPipeline()) {
    draft_landing_ = {device_.AllocatePinned(capacity.slots * sizeof(int32_t)), device_.CreateEvent()};
  }
  if (!eager) RecordGraphs();
  device_.Synchronize();
}

void Worker::RecordGraphs() {
  const int bound = capacity_.context;
  for (const auto& step : GraphSteps(capacity_)) {
    const StepSize& size = step.second;
    Graphs& graphs = graphs_[step.first];
    graphs.size = size;
    graphs.whole = device_.Record([&] {
      RunForward(size, bound);
      RunSampling(size, bound, /*masked=*/false);
    });
    if (!model_.IsLastStage()) continue;
    graphs.forward = device_.Record([&] { RunForward(size, bound); });
    graphs.masked_sampling = device_.Record([&] { RunSampling(size, bound, /*masked=*/true); });
  }
  if (!capacity_.IsPipeline() || !model_.IsLastStage()) return;
  for (const int count : GraphSizes(capacity_.slots)) {
    for (int pass = 0; pass < capacity_.drafts; ++pass) {
      draft_graphs_[count].push_back(device_.Record([&] { RunDraftPass(pass, count, bound, arrays_.drafts); }));
    }
  }
}

const Worker::Graphs* Worker::GraphsFor(const Step& step) const {
  if (graphs_.empty() || !step.IsDecodeOnly()) return nullptr;
  const int key = capacity_.IsPipeline() ? StepSize::Of(step).rows : static_cast<int>(step.entries.size());
  return &graphs_.lower_bound(key)->second;
}

StepSize Worker::PaddedSize(const Step& step) const {
  const Graphs* graphs = GraphsFor(step);
  return graphs != nullptr ? graphs->size : StepSize::Of(step);
}

std::optional<int> Worker::KernelCount(const Step& step) const {
  const Graphs* graphs = GraphsFor(step);
  return graphs != nullptr ? std::optional(graphs->whole->KernelCount()) : std::nullopt;
}

void Worker::Apply(const SlotChanges& changes) {
  const Sequences& sequences = arrays_.sequences;
  for (const Admission& admission : changes.admissions) {
    if (capacity_.IsPipeline() && !model_.IsLastStage()) break;  // Its rows say all that it needs.
    device_.Upload(sequences.states + admission.slot, &admission.state, sizeof(SequenceState));
    Upload(device_, sequences.Chain(admission.slot), admission.chain);
    if (!admission.chances.empty()) Upload(device_, sequences.chances, admission.chances);
    if (!admission.biases.empty()) Upload(device_, sequences.Biases(admission.slot), admission.biases);
    if (admission.state.sampling.Penalized()) {
      Upload(device_, sequences.Counts(admission.slot), CountTokens(admission, sequences.vocabulary));
    }
  }
  for (const PageGrant& grant : changes.grants) {
    Upload(device_, arrays_.page_table + int64_t{grant.slot} * PagesFor(capacity_.context) + grant.first, grant.pages);
  }
}

void Worker::Launch(const Step& step) {
  WINNOW_CHECK(launched_ - finished_ < kMaxStepsInFlight);
  Apply(step.changes);
  for (const Entry& entry : step.entries) {
    // Penalties count the drafts in the device's chain, which waves leave behind.
    const bool counts_drafts = entry.penalized && entry.links.size() > 1 && model_.IsLastStage();
    if (counts_drafts) Upload(device_, arrays_.sequences.Chain(entry.slot), entry.links);
  }
  const StepSize size = PaddedSize(step);
  staging_.resize(StepInputs(nullptr, size).bytes);
  StepInputs(staging_.data(), size).Write(step, size);
  Upload(device_, arrays_.inputs, staging_);

  const bool masked = step.IsMasked() && model_.IsLastStage();
  if (const Graphs* graphs = GraphsFor(step)) {
    (masked ? graphs->forward : graphs->whole)->Launch();
  } else {
    RunForward(size, step.position_bound);
    if (!masked) RunSampling(size, step.position_bound, /*masked=*/false);
  }
  if (!masked) QueueDownload(step);
}

void Worker::Resume(const Step& step, const Masks& masks) {
  const StepSize size = PaddedSize(step);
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

  if (const Graphs* graphs = GraphsFor(step)) {
    graphs->masked_sampling->Launch();
  } else {
    RunSampling(size, step.position_bound, /*masked=*/true);
  }
  QueueDownload(step);
}

void Worker::QueueDownload(const Step& step) {
  const Landing& landing = landings_[launched_++ % kMaxStepsInFlight];
  const size_t bytes = model_.IsLastStage() ? StepOutputs(nullptr, PaddedSize(step), capacity_).BytesFor(step) : 0;
  if (bytes > 0) device_.Download(landing.outputs.get(), arrays_.outputs, bytes);
  landing.done->Record();
}

std::byte* Worker::Wait() {
  WINNOW_CHECK(finished_ < launched_);
  const Landing& landing = landings_[finished_++ % kMaxStepsInFlight];
  landing.done->Wait();
  return landing.outputs.get();
}

std::vector<Outcome> Worker::Read(const Step& step, std::byte* block) const {
  if (!model_.IsLastStage()) return {};
  return StepOutputs(block, PaddedSize(step), capacity_).Read(step);
}

std::vector<int32_t> Worker::Draft(const Step& step, int pass) {
  const int count = StepSize::Of(step).runs;
  if (GraphsFor(step) != nullptr) {
    draft_graphs_.lower_bound(count)->second[pass]->Launch();
  } else {
    RunDraftPass(pass, count, step.position_bound, arrays_.drafts);
  }
  auto* landed = reinterpret_cast<int32_t*>(draft_landing_.outputs.get());
  device_.Download(landed, arrays_.drafts, count * sizeof(int32_t));
  draft_landing_.done->Record();
  draft_landing_.done->Wait();
  std::vector<int32_t> drafts(landed, landed + count);
  std::ranges::replace(drafts, -1, 0);  // As ExtendChainsOp does.
  return drafts;
}

void Worker::ReplaceDrafts(const Step& step, int pass, const std::vector<int32_t>& drafts) {
  Upload(device_, arrays_.tips.token, drafts);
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
          .page_table = {.pages = arrays_.page_table, .stride = PagesFor(capacity_.context)},
          .position_bound = position_bound};
}

void Worker::RunForward(const StepSize& size, int position_bound) {
  const StepInputs in(arrays_.inputs, size);
  const StepOutputs out(arrays_.outputs, size, capacity_);
  if (!capacity_.IsPipeline()) device_.Run(OpenRowsOp{.rows = in.rows, .sequences = arrays_.sequences});
  output_ = model_.Forward(MakePass(in.rows, position_bound), input_);
  if (!model_.IsLastStage()) return;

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
  if (!model_.IsLastStage()) return;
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
                         .tips = Tips(size.runs),
                         .tip_index = arrays_.tip_index});
  }
  if (capacity_.drafts > 0) RunDrafts(in, out, position_bound);
}

void Worker::RunDrafts(const StepInputs& in, const StepOutputs& out, int position_bound) {
  Rows shifted = in.rows;
  shifted.token = in.next_token;
  model_.CacheDraftRows(MakePass(shifted, position_bound));

  for (int pass = 0; pass < out.draft_count && out.run_count > 0; ++pass) {
    RunDraftPass(pass, out.run_count, position_bound, out.drafts + int64_t{pass} * out.run_count);
  }
}

void Worker::RunDraftPass(int pass, int count, int position_bound, int32_t* drafts) {
  const Rows tips = Tips(count);
  model_.Sample(SampleOp{.count = count,
                         .logits = model_.Draft(pass, MakePass(tips, position_bound), arrays_.tip_index),
                         .rows = tips,
                         .ahead = 2,
                         .sequences = arrays_.sequences,
                         .tokens = drafts});
  device_.Run(ExtendChainsOp{.tips = tips, .drafts = drafts, .link = pass + 1, .sequences = arrays_.sequences});
}

Rows Worker::Tips(int count) const {
  Rows tips = arrays_.tips;
  tips.count = count;
  return tips;
}

}  // namespace winnow
