#pragma once

#include <cstddef>
#include <cstdint>

#include "device/tensors.h"

namespace winnow {

// What only benchmarks and `--load-format dummy` need of a device. Its work takes its turn in the device's stream.
class BenchmarkSupport {
 public:
  virtual ~BenchmarkSupport() = default;

  // Dummy data: RandomNormal(key, ..) * deviation, in the destination's format. See device/dummy.h.
  virtual void Randomize(const Matrix& matrix, float deviation, uint64_t key) = 0;
  virtual void Randomize(Bf16* values, size_t count, float deviation, uint64_t key) = 0;
  // Keys of deviation 1.
  virtual void Randomize(const LatentCache& cache, size_t pages, uint64_t key) = 0;
  virtual void Randomize(IndexPage* pages, size_t count, uint64_t key) = 0;

  // In bytes a second, from reading a temporary buffer much larger than the caches.
  virtual double MeasureReadBandwidth() = 0;
};

}  // namespace winnow
