#include "model/model.h"

#include <algorithm>
#include <set>
#include <vector>

#include "base/error.h"
#include "base/random.h"

namespace winnow {
namespace {

Rows Slice(const Rows& rows, int first, int count) {
  return {.count = count, .slot = rows.slot + first, .position = rows.position + first, .token = rows.token + first};
}

IndexQueries Slice(const IndexQueries& queries, size_t first) {
  return {.heads = queries.heads,
          .values = queries.values + first * queries.heads * kIndexDim,
          .weights = queries.weights + first * queries.heads};
}

}  // namespace

Model::Model(const Checkpoint& checkpoint, const ModelOptions& options, int pages, Device& device, Communicator* peers)
    : device_(device), peers_(peers), stage_(checkpoint, options), pages_(pages) {
  WINNOW_CHECK((peers != nullptr) == (stage_.shard.ranks > 1));
  WeightLayout layout;
  weight_memory_ =
      Arena::Build(device, [&](Arena& arena) { layout = LayOutWeights(checkpoint, stage_, device, arena); });
  activation_memory_ = Arena::Build(device, [&](Arena& arena) { activations_ = LayOutActivations(stage_, arena); });
  cache_memory_ = Arena::Build(device, [&](Arena& arena) { caches_ = LayOutCaches(stage_, pages, arena); });
  device.ReserveWorkspace(stage_.DeviceWorkload());

  weights_ = layout.weights;
  LoadWeights(checkpoint, layout.writers, device, options.progress);
}

Handoff Model::Forward(const Pass& pass, const Handoff& input) {
  WINNOW_CHECK(pass.rows.count <= stage_.rows);
  WINNOW_CHECK(stage_.first || input.hidden != nullptr);
  WINNOW_CHECK(!NeedsSelection() || input.selection != nullptr);
  const std::vector<LayerWeights>& layers = weights_.layers;
  const int count = stage_.layers.end - stage_.layers.begin;
  // The next stage norms its own input, so before it any weight will do.
  const float* last_norm = stage_.last ? weights_.final_norm : layers[0].input_norm;

  device_.Run(GatherOp{.rows = pass.rows.count,
                       .source = stage_.first ? weights_.embedding : input.hidden,
                       .index = stage_.first ? pass.rows.token : input.index,
                       .out = activations_.hidden,
                       .next_norm = layers[0].input_norm});
  const int32_t* selection = input.selection;
  for (int layer = 0; layer < count; ++layer) {
    const bool selects = caches_[layer].index != nullptr;
    if (selects) selection = activations_.selection;
    RunLayer(layer, pass, {.writes_cache = true, .selects = selects, .selection = selection},
             layer + 1 < count ? layers[layer + 1].input_norm : last_norm);
  }
  return {.hidden = activations_.hidden.residual, .selection = selection};
}

const float* Model::Logits(int count, const int32_t* index) {
  WINNOW_CHECK(stage_.last && count <= stage_.logit_rows);
  device_.Run(LogitsOp{.count = count,
                       .x = activations_.hidden.normed,
                       .index = index,
                       .head = weights_.head,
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
                          .part = Shard{0, stage_.shard.ranks}.Slice(vocabulary).count,
                          .wanted = wanted});
}

void Model::Sample(const SampleOp& op) {
  if (peers_ == nullptr) return device_.Run(op);
  constexpr int kWords = sizeof(Proposal) / sizeof(uint32_t);
  const Range tokens = stage_.shard.Slice(stage_.config.vocabulary);
  const int parts = stage_.ProposalParts();
  const int stride = stage_.shard.ranks * parts;
  device_.Run(ProposeOp{.sample = op,
                        .first_token = tokens.first,
                        .end_token = tokens.first + tokens.count,
                        .parts = parts,
                        .proposals = activations_.proposals + ptrdiff_t{stage_.shard.rank} * parts,
                        .stride = stride});
  peers_->Run(
      AllGatherOp{.lines = op.count, .data = activations_.proposals, .words = stride * kWords, .part = parts * kWords});
  device_.Run(ElectOp{
      .sample = op, .proposals = activations_.proposals, .stride = stride, .undecided = activations_.undecided});

  SampleOp rest = op;
  rest.wanted = activations_.undecided;
  GatherLogits(op.count, rest.wanted);
  device_.Run(rest);
}

void Model::CacheDraftRows(const Pass& pass) {
  WINNOW_CHECK(stage_.drafts && pass.rows.count <= stage_.rows);
  JoinDraftInput(pass.rows, stage_.config.draft.normed_target_state, activations_.draft_input);
  if (stage_.config.grouped) {
    device_.Run(CacheGroupedRows(DraftLayer(), pass, activations_.draft_input.normed));
  } else {
    device_.Run(CacheLatentRows(DraftLayer(), pass, activations_.draft_input.normed));
  }
}

const float* Model::Draft(int step, const Pass& tips, const int32_t* tip_index) {
  WINNOW_CHECK(stage_.drafts && tips.rows.count <= stage_.rows);
  if (step == 0) {
    device_.Run(GatherOp{.rows = tips.rows.count,
                         .source = activations_.draft_input.residual,
                         .index = tip_index,
                         .out = activations_.hidden,
                         .next_norm = weights_.layers[DraftLayer()].input_norm});
  } else {
    JoinDraftInput(tips.rows, stage_.config.draft.normed_draft_state, activations_.hidden);
  }
  // Step 0's rows are cached already. No row attends to a later one that shares their selection.
  const bool decodes = step > 0 && !stage_.config.drafts_share_selection;
  RunLayer(DraftLayer(), tips,
           {.writes_cache = decodes, .selects = step == 0 || decodes, .selection = activations_.selection},
           weights_.draft.final_norm);
  return Logits(tips.rows.count, nullptr);
}

void Model::RunLayer(int layer, const Pass& pass, const KeyUse& keys, const float* next_norm) {
  const LayerWeights& weights = weights_.layers[layer];
  if (stage_.config.grouped) {
    AttendToAll(layer, pass, keys.writes_cache);
  } else {
    AttendToSelection(layer, pass, keys);
  }
  RunSliced(ProjectOp{.rows = pass.rows.count,
                      .x = activations_.attended,
                      .weights = weights.o,
                      .out = activations_.hidden,
                      .next_norm = weights.post_attention_norm});
  RunSliced(FeedForwardOp{.rows = pass.rows,
                          .shared = weights.shared,
                          .router = weights.router,
                          .experts = weights.experts,
                          .hidden = activations_.hidden,
                          .next_norm = next_norm,
                          .chosen = activations_.chosen[layer]});
}

void Model::RunSliced(ProjectOp op) {
  if (peers_ == nullptr) return device_.Run(op);
  const AllReduceOp sum{op.rows, activations_.partial, op.add, op.out, op.next_norm};
  op.add = false;
  op.out = Hidden::Partial(sum.partial, stage_.config.hidden);
  device_.Run(op);
  peers_->Run(sum);
}

void Model::RunSliced(FeedForwardOp op) {
  op.partial = activations_.partial;
  device_.Run(op);
  if (peers_ != nullptr) peers_->Run(AllReduceOp{op.rows.count, op.partial, /*add=*/true, op.hidden, op.next_norm});
}

void Model::AttendToAll(int layer, const Pass& pass, bool writes_cache) {
  PrepareGroupedOp prepare = CacheGroupedRows(layer, pass, activations_.hidden.normed);
  prepare.writes_cache = writes_cache;
  prepare.queries = activations_.queries;
  device_.Run(prepare);
  device_.Run(AttendGroupedOp{.rows = pass.rows,
                              .queries = activations_.queries,
                              .heads = stage_.Heads(),
                              .cache = prepare.cache,
                              .page_table = pass.page_table,
                              .scale = GroupedSoftmaxScale(prepare.cache.head_dim, stage_.config.rope_scaling),
                              .out = activations_.attended});
}

PrepareGroupedOp Model::CacheGroupedRows(int layer, const Pass& pass, const Normed& x) const {
  return {.rows = pass.rows,
          .x = x,
          .weights = weights_.layers[layer].grouped,
          .frequencies = weights_.rope_frequencies,
          .page_table = pass.page_table,
          .cache = caches_[layer].grouped};
}

void Model::AttendToSelection(int layer, const Pass& pass, const KeyUse& keys) {
  const Architecture& config = stage_.config;
  const LayerWeights& weights = weights_.layers[layer];

  PrepareAttentionOp prepare = CacheLatentRows(layer, pass, activations_.hidden.normed);
  prepare.queries = activations_.queries;
  if (keys.selects && MustRankKeys(pass)) prepare.index_queries = activations_.index_queries;
  if (!keys.writes_cache) {
    prepare.latent_cache = {};
    prepare.index_cache = nullptr;
  }
  device_.Run(prepare);

  if (keys.selects) SelectKeys(layer, pass);
  device_.Run(AttendOp{.rows = pass.rows,
                       .queries = activations_.queries,
                       .selection = keys.selection,
                       .top_k = config.index_top_k,
                       .cache = caches_[layer].latent,
                       .page_table = pass.page_table,
                       .scale = SoftmaxScale(config.nope_dim + config.rope_dim, config.rope_scaling),
                       .value_up = weights.value_up,
                       .out = activations_.attended});
}

PrepareAttentionOp Model::CacheLatentRows(int layer, const Pass& pass, const Normed& x) const {
  return {.rows = pass.rows,
          .x = x,
          .attention = weights_.layers[layer].attention,
          .indexer = weights_.layers[layer].indexer,
          .rope = {weights_.rope_frequencies, stage_.config.rope_interleaved},
          .index_rope = {weights_.rope_frequencies, stage_.config.index_rope_interleaved},
          .page_table = pass.page_table,
          .latent_cache = caches_[layer].latent,
          .index_cache = caches_[layer].index};
}

void Model::SelectKeys(int layer, const Pass& pass) {
  WINNOW_CHECK(pass.position_bound > 0);
  const int top_k = stage_.config.index_top_k;
  const int stride = RoundUp(std::min(pass.position_bound, stage_.context), kPageTokens);
  const size_t fitting = activations_.score_count / stride / kScoreRowStep * kScoreRowStep;
  const auto chunk = static_cast<int>(std::min<size_t>(fitting, pass.rows.count));

  for (int first = 0; first < pass.rows.count; first += chunk) {
    const Rows rows = Slice(pass.rows, first, std::min(chunk, pass.rows.count - first));
    if (MustRankKeys(pass)) {
      device_.Run(ScoreKeysOp{.rows = rows,
                              .queries = Slice(activations_.index_queries, first),
                              .cache = caches_[layer].index,
                              .page_table = pass.page_table,
                              .top_k = top_k,
                              .scores = activations_.scores,
                              .stride = stride,
                              .pass_rows = pass.rows.count});
    }
    device_.Run(SelectKeysOp{.rows = rows,
                             .scores = activations_.scores,
                             .stride = stride,
                             .top_k = top_k,
                             .selection = activations_.selection + static_cast<size_t>(first) * top_k});
  }
}

// The state is the last output, the target's or a draft's, from after its final norm or from before it.
void Model::JoinDraftInput(const Rows& rows, bool normed_state, const Hidden& out) {
  const Hidden& last = activations_.hidden;
  const Normed unnormed{.values = last.residual, .width = last.normed.width, .epsilon = last.normed.epsilon};
  device_.Run(JoinDraftInputOp{.rows = rows,
                               .embedding = weights_.embedding,
                               .embedding_norm = weights_.draft.embedding_norm,
                               .state = normed_state ? last.normed : unnormed,
                               .state_norm = weights_.draft.state_norm,
                               .out = activations_.joined,
                               .state_first = stage_.config.draft.state_first,
                               .zero_first_embedding = stage_.config.draft.zero_first_embedding});
  const int width = 2 * stage_.config.hidden;
  RunSliced(ProjectOp{.rows = rows.count,
                      .x = activations_.joined + stage_.shard.Slice(width).first,
                      .weights = weights_.draft.join,
                      .add = false,
                      .out = out,
                      .next_norm = weights_.layers[DraftLayer()].input_norm,
                      .stride = width});
}

void Model::RandomizeCaches(uint64_t key) {
  int layer = stage_.layers.begin;
  for (const LayerCache& cache : caches_) {
    const uint64_t layer_key = DeriveKey(key, layer++);
    if (stage_.config.grouped) {  // In FP8 this gives arbitrary codes, all of which attention reads as finite.
      const size_t bytes = pages_ * cache.grouped.PageBytes();
      device_.Randomize(reinterpret_cast<Bf16*>(cache.grouped.pages), bytes / sizeof(Bf16), 1, layer_key);
      continue;
    }
    device_.Randomize(cache.latent, pages_, DeriveKey(layer_key, 0));
    if (cache.index != nullptr) device_.Randomize(cache.index, pages_, DeriveKey(layer_key, 1));
  }
}

double Model::DistinctExperts(int rows) {
  WINNOW_CHECK(rows <= stage_.rows);
  std::vector<int32_t> chosen(static_cast<size_t>(rows) * stage_.config.experts_per_token);
  size_t total = 0;
  int sparse_layers = 0;
  for (int layer = 0; layer < stage_.layers.end - stage_.layers.begin; ++layer) {
    if (activations_.chosen[layer] == nullptr) continue;
    device_.Download(chosen.data(), activations_.chosen[layer], chosen.size() * sizeof(int32_t));
    device_.Synchronize();
    std::set<int32_t> distinct(chosen.begin(), chosen.end());
    distinct.erase(-1);
    total += distinct.size();
    ++sparse_layers;
  }
  return sparse_layers == 0 ? 0 : static_cast<double>(total) / sparse_layers;
}

}  // namespace winnow
