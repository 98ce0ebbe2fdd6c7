#include "model/layout.h"

#include <algorithm>
#include <iterator>

namespace winnow {

StageLayout::StageLayout(const Stage& its_stage)
    : stage(its_stage), scratch(ScratchSizesOf(stage)), layers(HeldLayers(stage)) {}

void StageLayout::PlaceWeights(WeightPlacer& place) {
  const Architecture& config = stage.config;
  const OuterModules outer = stage.shard.Outer(config);
  rope_frequencies =
      place.Constants(config.rope_dim > 0 ? RopeFrequencies(config.rope_dim, config.rope_theta, config.rope_scaling)
                                          : std::vector<double>(kRopeDim / 2));
  if (stage.first || stage.drafts) embedding = place.Table(outer.embedding);
  for (DecoderLayer& layer : layers) layer.PlaceWeights(place);
  if (stage.last) {
    final_norm = place.Vector(outer.final_norm);
    head = place.Linear(outer.head);
  }
  if (stage.drafts) {
    const DraftModules modules = stage.shard.Draft(config);
    draft = {.embedding_norm = place.Vector(modules.embedding_norm),
             .state_norm = place.Vector(modules.state_norm),
             .join = place.Linear(modules.join),
             .final_norm = place.Vector(modules.final_norm)};
  }
}

void StageLayout::PlaceActivations(Arena& arena) {
  activations = LayOutActivations(stage, scratch, arena);
  for (const DecoderLayer& layer : layers) layer.ffn().PlaceActivations(arena);
}

void StageLayout::PlaceCaches(size_t pages, Arena& arena) const {
  for (const DecoderLayer& layer : layers) layer.attention().PlaceCache(pages, arena);
}

void StageLayout::PlaceStates(Arena& arena) const {
  for (const DecoderLayer& layer : layers) layer.attention().PlaceStates(arena);
}

std::vector<CacheArray> StageLayout::StateArrays() const {
  std::vector<CacheArray> arrays;
  for (const DecoderLayer& layer : layers)
    std::ranges::copy(layer.attention().StateArrays(), std::back_inserter(arrays));
  return arrays;
}

}  // namespace winnow
