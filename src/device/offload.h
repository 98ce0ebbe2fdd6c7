#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "device/tensors.h"

// Routed experts that a GPU keeps in host memory. docs/internals/offloading.md describes how they run.
namespace winnow {

struct ExpertShapes {
  MatrixShape gate_up;
  MatrixShape down;
};

struct OffloadSetup {
  std::vector<ExpertShapes> layers;  // Layer i's matrices have Matrix::offloaded 2i and 2i + 1.
  int rows = 0;                      // The most in a pass.
  int experts_per_token = 0;
  size_t cache_bytes = 0;  // Of the GPU's memory, for recently used experts.
};

struct OffloadBytes {
  size_t experts = 0;         // In host memory.
  size_t host_workspace = 0;  // Beside them.
  size_t workspace = 0;       // On the GPU, beside the cache.
};

size_t HostBytes(const ExpertShapes& layer);
OffloadBytes SizeOffload(const OffloadSetup& setup);

// Bytes of offloaded experts that passes have used, by where they came from.
struct ExpertTraffic {
  int64_t cache = 0;
  int64_t cpu = 0;       // Misses that the CPU computed.
  int64_t fetched = 0;   // Misses that the GPU read over the bus.
  int64_t streamed = 0;  // For passes of over kMaxExactRows rows, which take all experts and leave the cache alone.

  int64_t FromHost() const { return cpu + fetched + streamed; }
  // Of the passes that use the cache.
  double HitRate() const {
    return cache == 0 ? 0 : static_cast<double>(cache) / static_cast<double>(cache + cpu + fetched);
  }

  ExpertTraffic& operator+=(const ExpertTraffic& more) {
    return *this = {cache + more.cache, cpu + more.cpu, fetched + more.fetched, streamed + more.streamed};
  }
  ExpertTraffic operator-(const ExpertTraffic& less) const {
    return {cache - less.cache, cpu - less.cpu, fetched - less.fetched, streamed - less.streamed};
  }
};

// Bytes a second, while both read host memory at once.
struct HostRates {
  double cpu = 0;
  double bus = 0;
};

// One GPU's offloaded experts. No call changes any result.
class ExpertOffload {
 public:
  virtual ~ExpertOffload() = default;

  // Any thread may call these.
  virtual ExpertTraffic Traffic() const = 0;
  virtual int Threads() const = 0;

  // The device must be idle for the rest.
  // Times the CPU's GEMMs beside the bus, and from then on divides misses so that both finish together. Until then the
  // CPU takes them all. Returns the rates of the first matrix.
  virtual HostRates Calibrate() = 0;
  // In place of that, gives the bus a share of the misses, from 0 to 1.
  virtual void SetBusShare(double share) = 0;

  // For benchmarks: the limits, with next to no arithmetic.
  virtual HostRates MeasureBandwidth() = 0;
  virtual double MeasureBusAlone() = 0;
};

}  // namespace winnow
