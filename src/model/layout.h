#pragma once

#include <cstddef>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "model/activations.h"
#include "model/arena.h"
#include "model/layers/decoder_layer.h"
#include "model/stage.h"
#include "model/weight_placer.h"

namespace winnow {

// The MTP layer's weights, besides those that any layer has.
struct DraftWeights {
  const float* embedding_norm = nullptr;
  const float* state_norm = nullptr;
  Matrix join;
  const float* final_norm = nullptr;
};

// Where all that a stage holds lies in device memory. The memory plan and the model both go by it.
struct StageLayout {
  // The stage must outlive it.
  explicit StageLayout(const Stage& its_stage);

  // Reads no weight. Throws Error if matrices that are held as one differ in format.
  void PlaceWeights(WeightPlacer& place);
  void PlaceActivations(Arena& arena);
  void PlaceCaches(size_t pages, Arena& arena) const;
  void PlaceStates(Arena& arena) const;
  std::vector<CacheArray> StateArrays() const;

  const Stage& stage;
  ScratchSizes scratch;
  std::vector<DecoderLayer> layers;  // The stage's, then the MTP layer.
  Activations activations;

  const double* rope_frequencies = nullptr;
  const Bf16* embedding = nullptr;  // On the first stage, and with the MTP layer.
  const float* final_norm = nullptr;
  Matrix head;
  DraftWeights draft;
};

}  // namespace winnow
