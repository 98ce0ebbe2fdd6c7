#include "model/model.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <vector>

#include "base/error.h"
#include "base/random.h"

namespace winnow {

Model::Model(const Checkpoint& checkpoint, const ModelOptions& options, int pages, Device& device, Communicator* peers)
    : device_(device), peers_(peers), stage_(checkpoint, options), pages_(pages), layout_(stage_) {
  WINNOW_CHECK((peers != nullptr) == (stage_.shard.ranks > 1));
  std::vector<WeightWriter> writers;
  OffloadSetup offload{.rows = stage_.rows,
                       .experts_per_token = stage_.config.experts_per_token,
                       .cache_bytes = options.expert_cache_bytes};
  weight_memory_ = Arena::Build(device, [&](Arena& arena) {
    writers.clear();
    WeightPlacer place(checkpoint, device, arena, writers, options.offloaded_layers);
    layout_.PlaceWeights(place);
    offload.layers = place.experts();
  });
  activation_memory_ = Arena::Build(device, [&](Arena& arena) { layout_.PlaceActivations(arena); });
  cache_memory_ = Arena::Build(device, [&](Arena& arena) { layout_.PlaceCaches(pages, arena); });
  state_memory_ = Arena::Build(device, [&](Arena& arena) { layout_.PlaceStates(arena); });
  state_arrays_ = layout_.StateArrays();
  device.ReserveWorkspace(layout_.scratch.workload);
  WINNOW_CHECK(options.offloaded_layers <= std::ssize(offload.layers));
  offload.layers.resize(options.offloaded_layers);
  if (stage_.offloads) device.ReserveOffload(offload);
  LoadWeights(checkpoint, writers, device, options.progress);
}

IntermediateTensors Model::Forward(const Pass& pass, const IntermediateTensors& input) {
  WINNOW_CHECK(pass.rows.count <= stage_.rows);
  WINNOW_CHECK(stage_.first || input.hidden != nullptr);
  WINNOW_CHECK(!NeedsSelection() || input.selection != nullptr);
  const std::vector<DecoderLayer>& layers = layout_.layers;
  const int count = stage_.layers.end - stage_.layers.begin;
  // The next stage norms its own input, so before it any weight will do.
  const float* last_norm = stage_.last ? layout_.final_norm : layers[0].input_norm();

  OpList ops(device_, peers_, activations_.partial);
  LayerContext context{pass, activations_, layout_.rope_frequencies, ops, input.selection};
  const int top_k = stage_.config.index_top_k;
  if (stage_.shard.context_ranks > 1 && !pass.gathered && NeedsSelection()) {
    ops.Add(ShardSelectionOp{pass.rows.count, input.selection, top_k, stage_.shard.Context(),
                             activations_.context_parallel.own_selection});
  }
  GatherInput(ops, pass.rows, input);
  for (int i = 1; i < count; ++i) layers[i - 1].Run(context, layers[i].input_norm(), layers[i].input_mix());
  layers[count - 1].Run(context, last_norm);
  if (context.selection_share > 0 && stage_.HandsOnSelection()) {
    ops.Exchange(AllGatherOp{1, activations_.selection, pass.rows.count * top_k, context.selection_share * top_k});
  }
  const Streams& streams = activations_.streams;
  if (streams.values == nullptr) return {.hidden = activations_.hidden.residual, .selection = context.selection};
  if (stage_.last) device_.Run(CollapseStreamsOp{pass.rows, streams, {}, activations_.hidden, layout_.final_norm});
  return {.hidden = streams.values, .selection = context.selection};
}

void Model::GatherInput(OpList& ops, const Rows& rows, const IntermediateTensors& input) const {
  const Bf16* const source = stage_.first ? layout_.embedding : input.hidden;
  const int32_t* const index = stage_.first ? rows.token : input.index;
  const Streams& streams = activations_.streams;
  if (streams.values == nullptr) {
    ops.Add(GatherOp{rows.count, source, index, activations_.hidden, layout_.layers[0].input_norm()});
  } else {
    const int width = stage_.first ? streams.width : stage_.config.ResidualWidth();
    ops.Add(GatherStreamsOp{rows.count, source, width, index, streams, layout_.layers[0].input_mix()});
  }
}

const float* Model::Logits(int count, const int32_t* index) {
  WINNOW_CHECK(stage_.last && count <= stage_.logit_rows);
  device_.Run(LogitsOp{.count = count,
                       .x = activations_.hidden.normed,
                       .index = index,
                       .head = layout_.head,
                       .logits = activations_.logits + stage_.shard.Slice(stage_.config.vocabulary).first,
                       .stride = stage_.config.vocabulary});
  return activations_.logits;
}

void Model::GatherLogits(int count, const int32_t* wanted) {
  if (peers_ == nullptr) return;
  const int vocabulary = stage_.config.vocabulary;
  peers_->Run(AllGatherOp{.lines = count,
                          .data = activations_.logits,
                          .words = vocabulary,
                          .part = stage_.shard.WidestSlice(vocabulary),
                          .wanted = wanted});
}

void Model::Sample(const SampleOp& op) {
  if (peers_ == nullptr) return device_.Run(op);
  constexpr int kWords = sizeof(PartialSample) / sizeof(uint32_t);
  const Range tokens = stage_.shard.Slice(stage_.config.vocabulary);
  const int parts = stage_.PartialSampleCount();
  const int stride = stage_.shard.ranks * parts;
  device_.Run(PartialSampleOp{.sample = op,
                              .first_token = tokens.first,
                              .end_token = tokens.first + tokens.count,
                              .parts = parts,
                              .partial_samples = activations_.partial_samples + ptrdiff_t{stage_.shard.rank} * parts,
                              .stride = stride});
  peers_->Run(AllGatherOp{
      .lines = op.count, .data = activations_.partial_samples, .words = stride * kWords, .part = parts * kWords});
  device_.Run(ReduceSamplesOp{.sample = op,
                              .partial_samples = activations_.partial_samples,
                              .stride = stride,
                              .undecided = activations_.undecided});

  SampleOp rest = op;
  rest.wanted = activations_.undecided;
  GatherLogits(op.count, rest.wanted);
  device_.Run(rest);
}

void Model::CacheDraftRows(const Pass& pass) {
  WINNOW_CHECK(stage_.drafts && pass.rows.count <= stage_.rows);
  OpList ops(device_, peers_, activations_.partial);
  LayerContext context{pass, activations_, layout_.rope_frequencies, ops};
  JoinDraftInput(ops, pass.rows, stage_.config.draft.normed_target_state, activations_.draft_input);
  DraftLayer().attention().WriteCache(context, activations_.draft_input.normed);
  ops.Submit();
}

const float* Model::Draft(int step, const Pass& draft_rows, const int32_t* draft_row_index) {
  WINNOW_CHECK(stage_.drafts && draft_rows.rows.count <= stage_.rows);
  OpList ops(device_, peers_, activations_.partial);
  if (step == 0) {
    ops.Add(GatherOp{.rows = draft_rows.rows.count,
                     .source = activations_.draft_input.residual,
                     .index = draft_row_index,
                     .out = activations_.hidden,
                     .next_norm = DraftLayer().input_norm()});
  } else {
    JoinDraftInput(ops, draft_rows.rows, stage_.config.draft.normed_draft_state, activations_.hidden);
  }
  // Step 0's rows are cached already. No row attends to a later one that shares their selection.
  const bool decodes = step > 0 && !stage_.config.drafts_share_selection;
  LayerContext context{.pass = draft_rows,
                       .activations = activations_,
                       .rope_frequencies = layout_.rope_frequencies,
                       .ops = ops,
                       .selection = activations_.selection,
                       .runs_indexers = step == 0 || decodes,
                       .writes_cache = decodes};
  DraftLayer().Run(context, layout_.draft.final_norm);
  return Logits(draft_rows.rows.count, nullptr);
}

// The state is the last output, the target's or a draft's, from after its final norm or from before it.
void Model::JoinDraftInput(OpList& ops, const Rows& rows, bool normed_state, const Hidden& out) const {
  const Hidden& last = activations_.hidden;
  const Normed unnormed{.values = last.residual, .width = last.normed.width, .epsilon = last.normed.epsilon};
  ops.Add(JoinDraftInputOp{.rows = rows,
                           .embedding = layout_.embedding,
                           .embedding_norm = layout_.draft.embedding_norm,
                           .state = normed_state ? last.normed : unnormed,
                           .state_norm = layout_.draft.state_norm,
                           .out = activations_.joined,
                           .state_first = stage_.config.draft.state_first,
                           .zero_first_embedding = stage_.config.draft.zero_first_embedding});
  const int width = 2 * stage_.config.hidden;
  ops.AddRowParallel(ProjectOp{.rows = rows.count,
                               .x = activations_.joined + stage_.shard.Slice(width).first,
                               .weights = layout_.draft.join,
                               .add = false,
                               .out = out,
                               .next_norm = DraftLayer().input_norm(),
                               .stride = width});
}

std::vector<CacheArray> Model::CacheArrays() const {
  std::vector<CacheArray> arrays;
  for (const DecoderLayer& layer : layout_.layers) {
    std::ranges::copy(layer.attention().CacheArrays(), std::back_inserter(arrays));
  }
  return arrays;
}

void Model::CopyState(const int32_t* snapshot, int to_slot) {
  OpList ops(device_, peers_, activations_.partial);
  for (const CacheArray& array : state_arrays_) {
    ops.Add(CopyPagesOp{{&array, 1}, snapshot, 1, array.pages + to_slot * array.page_bytes});
  }
  ops.Submit();
}

void Model::RandomizeCaches(uint64_t key) {
  for (int index = stage_.layers.begin; const DecoderLayer& layer : layout_.layers) {
    layer.attention().RandomizeCache(device_.benchmark_support(), pages_, DeriveKey(key, index++));
  }
}

double Model::DistinctExperts(int rows) {
  WINNOW_CHECK(rows <= stage_.rows);
  std::vector<int32_t> chosen(static_cast<size_t>(rows) * stage_.config.experts_per_token);
  size_t total = 0;
  int sparse_layers = 0;
  for (int layer = 0; layer < stage_.layers.end - stage_.layers.begin; ++layer) {
    const int32_t* on_device = layout_.layers[layer].ffn().ChosenExperts();
    if (on_device == nullptr) continue;
    device_.Download(chosen.data(), on_device, chosen.size() * sizeof(int32_t));
    device_.Synchronize();
    std::set<int32_t> distinct(chosen.begin(), chosen.end());
    distinct.erase(-1);
    total += distinct.size();
    ++sparse_layers;
  }
  return sparse_layers == 0 ? 0 : static_cast<double>(total) / sparse_layers;
}

}  // namespace winnow
