#include "model/stage.h"

#include "base/error.h"
#include "comm/communicator.h"
#include "model/layers/decoder_layer.h"
#include "model/size_check.h"

namespace winnow {
namespace {

void CheckSizes(const Stage& stage, const SizeCheck& check) {
  const Architecture& config = stage.config;
  if (stage.shard.ranks > kMaxGroupRanks) {
    throw Error("--tensor-parallel-size is {}, but the most is {}", stage.shard.ranks, kMaxGroupRanks);
  }
  if (stage.shard.ranks % stage.shard.context_ranks != 0) {
    throw Error("--decode-context-parallel-size is {}, but it must divide --tensor-parallel-size, which is {}",
                stage.shard.context_ranks, stage.shard.ranks);
  }
  if (stage.shard.context_ranks > 1 && config.IsRecurrent()) {
    throw Error("--decode-context-parallel-size must be 1 for a model with recurrent layers");
  }
  if (config.streams.count > 1) {
    check.Equals("hc_mult", config.streams.count, kStreams);
    check.IsAligned("a quarter of hidden_size", config.hidden / (Streams::kPartColumns / kColumnStep));
  }
  check.IsAligned("hidden_size", config.hidden);
  check.HeadsDivide("num_attention_heads", config.heads);
  CheckLayerSizes(stage, check);
  check.WidthDivides("vocab_size", config.vocabulary);
  if (config.declares_draft_layer) check.WidthDivides("hidden_size", 2 * config.hidden);
}

}  // namespace

Stage::Stage(const Checkpoint& checkpoint, const ModelOptions& options)
    : config(checkpoint.config()),
      layers(options.layers.value_or(LayerRange{0, config.LayerCount()})),
      first(layers.begin == 0),
      last(layers.end == config.LayerCount()),
      drafts(options.drafts && last),
      rows(options.rows),
      logit_rows(options.logit_rows),
      context(options.context),
      slots(options.slots),
      rewind(options.rewind),
      score_bytes(options.score_bytes),
      cache_format(
          options.cache_format.value_or(checkpoint.DeclaresFp8Cache() ? CacheFormat::kFp8 : CacheFormat::kBf16)),
      fp8_activations(!options.bf16_activations && checkpoint.DeclaresActivations(WeightFormat::kFp8)),
      fp4_activations(!options.bf16_activations && checkpoint.DeclaresActivations(WeightFormat::kFp4)),
      shard(options.shard),
      gathered_pages(options.gathered_pages),
      offloads(options.offloaded_layers > 0) {
  CheckSizes(*this, SizeCheck(checkpoint.folder(), shard.ranks));
  if (layers.begin < 0 || layers.begin >= layers.end || layers.end > config.LayerCount()) {
    throw Error("layers {}:{} are not a range within the model's 0:{}", layers.begin, layers.end, config.LayerCount());
  }
  if (options.drafts) checkpoint.RequireDraftLayer();
}

}  // namespace winnow
