#pragma once

#include <map>

#include "checkpoint/config.h"
#include "checkpoint/safetensors.h"

namespace winnow {

// What a layer's keys and values are divided by in an FP8 cache. A latent cache uses the key's.
struct CacheScales {
  float key = 1;
  float value = 1;
};

// If the tensor is an attention layer's scale under any tool's name for it, notes it under that layer and returns true.
// Throws Error if it is not positive.
bool ReadCacheScale(const Tensor& tensor, const Architecture& config, std::map<int, CacheScales>& scales);

}  // namespace winnow
