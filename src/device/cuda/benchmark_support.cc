#include "device/cuda/benchmark_support.h"

#include <algorithm>

#include "device/cuda/cuda_device.h"
#include "device/cuda/kernels/probe.h"
#include "device/cuda/kernels/quant/pack.h"
#include "device/cuda/offloader.h"

namespace winnow::cuda {
namespace {

class CudaBenchmarkSupport final : public BenchmarkSupport {
 public:
  explicit CudaBenchmarkSupport(Device& device) : device_(device) {}

  void Randomize(const Matrix& matrix, float deviation, uint64_t key) override {
    if (matrix.offloaded >= 0)
      return dynamic_cast<Offloader&>(*device_.offload()).host().Randomize(matrix, deviation, key);
    LaunchRandomize(SelectStream(device_), matrix, deviation, key);
  }
  void Randomize(Bf16* values, size_t count, float deviation, uint64_t key) override {
    LaunchRandomize(SelectStream(device_), values, count, deviation, key);
  }
  void Randomize(const LatentCache& cache, size_t pages, uint64_t key) override {
    LaunchRandomize(SelectStream(device_), cache, pages, key);
  }
  void Randomize(IndexPage* pages, size_t count, uint64_t key) override {
    LaunchRandomize(SelectStream(device_), pages, count, key);
  }

  double MeasureReadBandwidth() override {
    const size_t bytes = std::min(size_t{4} << 30, device_.Memory().free / 2) / 256 * 256;
    const Buffer memory = device_.Allocate(bytes);
    Randomize(reinterpret_cast<Bf16*>(memory.get()), bytes / sizeof(Bf16), 1, 0);
    const std::unique_ptr<Event> start = device_.CreateEvent();
    const std::unique_ptr<Event> end = device_.CreateEvent();
    Stream& stream = SelectStream(device_);
    double best = 0;
    for (int repeat = 0; repeat < 10; ++repeat) {
      start->Record();
      LaunchRead(stream, memory.get(), bytes, memory.get());
      end->Record();
      end->Wait();
      best = std::max(best, static_cast<double>(bytes) * 1e3 / end->MillisecondsSince(*start));
    }
    return best;
  }

 private:
  Device& device_;
};

}  // namespace

std::unique_ptr<BenchmarkSupport> MakeBenchmarkSupport(Device& device) {
  return std::make_unique<CudaBenchmarkSupport>(device);
}

}  // namespace winnow::cuda
