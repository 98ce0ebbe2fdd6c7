#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "device/device.h"
#include "model/stage.h"

// Checks a GPU's kernels against the CPU's, with which they share no code.
namespace winnow {

struct LayerTest {
  LayerRange layers;            // Unless it starts at 0, the first must have its own indexer, and gets a random input.
  std::vector<int32_t> tokens;  // They are repeated if there are too few for every size of pass.
  std::optional<CacheFormat> cache_format;
  bool bf16_activations = false;  // Otherwise a second run has those that the checkpoint declares.
};

struct LayerDifference {
  int layer = 0;
  int device = 0;    // Its index in `devices`.
  int rows = 0;      // Of the pass that differs most.
  double error = 0;  // In that pass's median row, relative to what the layer adds to the residual stream.
  bool agrees = false;
};

// Runs the tokens through one layer at a time, first as prefill and then in passes of decode's sizes. Every device gets
// the CPU's output of the layer before, so a difference lies in the layer that it is reported for.
std::vector<LayerDifference> CompareLayers(const Checkpoint& checkpoint, LayerTest test,
                                           std::span<Device* const> devices);

}  // namespace winnow
