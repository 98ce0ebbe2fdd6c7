#include "device/cpu/benchmark_support.h"

#include <algorithm>
#include <chrono>

#include "device/cpu/context.h"
#include "device/cpu/gemm_kernels.h"
#include "device/cpu/host.h"
#include "device/cpu/latent_cache.h"
#include "device/cpu/packed_matrix.h"
#include "device/cpu/vector_kernels.h"
#include "device/dummy.h"

namespace winnow::cpu {
namespace {

using Clock = std::chrono::steady_clock;

class CpuBenchmarkSupport final : public BenchmarkSupport {
 public:
  explicit CpuBenchmarkSupport(ThreadPool& pool) : pool_(pool) {}

  void Randomize(const Matrix& matrix, float deviation, uint64_t key) override {
    PackRandom(pool_, matrix, deviation, key);
  }

  void Randomize(Bf16* values, size_t count, float deviation, uint64_t key) override {
    constexpr size_t kRun = 4096;
    pool_.For(static_cast<int>(CeilDiv(count, kRun)), kRun, [&](int task, int /*thread*/) {
      const size_t first = task * kRun;
      float normals[kRun];
      Bf16 rounded[kRun];
      RandomNormals(key, first, 1, kRun, normals);
      Narrow(normals, deviation, kRun, rounded);
      std::copy_n(rounded, std::min(kRun, count - first), values + first);
    });
  }

  void Randomize(const LatentCache& cache, size_t pages, uint64_t key) override {
    pool_.For(static_cast<int>(pages), kPageTokens * kKeyDim, [&](int page, int /*thread*/) {
      for (int64_t token = int64_t{page} * kPageTokens; token < (page + 1L) * kPageTokens; ++token) {
        float normals[kKeyDim];
        RandomNormals(key, token * kKeyDim, 1, kKeyDim, normals);
        WriteKey(cache, token, normals);
      }
    });
  }

  void Randomize(IndexPage* pages, size_t count, uint64_t key) override {
    constexpr int kValues = kPageTokens * kIndexDim;
    pool_.For(static_cast<int>(count), kValues, [&](int page, int /*thread*/) {
      float normals[kValues];
      RandomNormals(key, uint64_t{kValues} * page, 1, kValues, normals);
      Quantize(normals, kDummyFp8Deviation, kValues, &pages[page].keys[0][0]);
      std::fill_n(pages[page].scales, kPageTokens, 1 / kDummyFp8Deviation);
    });
  }

  double MeasureReadBandwidth() override {
    constexpr int kRunValues = 1 << 18;
    constexpr size_t kRunBytes = kRunValues * sizeof(float);
    const auto runs = static_cast<int>(std::clamp<size_t>(HostMemory().free / 4 / kRunBytes, 1, 1024));
    const Buffer buffer = MapMemory(runs * kRunBytes);
    const auto run = [&](int task) { return Line(reinterpret_cast<float*>(buffer.get()), task, kRunValues); };
    pool_.For(runs, kRunValues, [&](int task, int /*thread*/) { std::fill_n(run(task), kRunValues, 1.0F); });

    std::chrono::duration<double> best = std::chrono::hours(1);
    for (int attempt = 0; attempt < 3; ++attempt) {
      const Clock::time_point start = Clock::now();
      pool_.For(runs, kRunValues,
                [&](int task, int /*thread*/) { ReadStream(buffer.get() + task * kRunBytes, kRunBytes); });
      best = std::min<std::chrono::duration<double>>(best, Clock::now() - start);
    }
    return static_cast<double>(runs * kRunBytes) / best.count();
  }

 private:
  ThreadPool& pool_;
};

}  // namespace

std::unique_ptr<BenchmarkSupport> MakeBenchmarkSupport(ThreadPool& pool) {
  return std::make_unique<CpuBenchmarkSupport>(pool);
}

}  // namespace winnow::cpu
