#pragma once

#include <vector>

#include "checkpoint/checkpoint.h"
#include "device/device.h"
#include "model/arena.h"
#include "model/loading.h"
#include "model/stage.h"

namespace winnow {

// What a layer lacks is null.
struct LayerWeights {
  const float* input_norm = nullptr;
  GroupedWeights grouped;
  AttentionWeights attention;
  IndexerWeights indexer;
  Matrix value_up;
  Matrix o;
  const float* post_attention_norm = nullptr;
  MlpWeights shared;
  Router router;
  MlpWeights experts;
};

struct DraftWeights {
  const float* embedding_norm = nullptr;
  const float* state_norm = nullptr;
  Matrix join;
  const float* final_norm = nullptr;
};

struct Weights {
  const double* rope_frequencies = nullptr;
  const Bf16* embedding = nullptr;   // On the first stage, and with the MTP layer.
  std::vector<LayerWeights> layers;  // The stage's, then the MTP layer's.
  const float* final_norm = nullptr;
  Matrix head;
  DraftWeights draft;
};

struct WeightLayout {
  Weights weights;
  std::vector<WeightWriter> writers;  // Until these have run, the weights are undefined.
  std::vector<MatrixShape> matrices;
};

// Reads no weight. Throws Error if matrices that are held as one differ in format.
WeightLayout LayOutWeights(const Checkpoint& checkpoint, const Stage& stage, const DeviceSpec& device, Arena& arena);

}  // namespace winnow
