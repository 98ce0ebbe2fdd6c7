// What only the CPU device has: its threads, its limits, and its SIMD twins of the scalar functions.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <stdexcept>
#include <thread>

#include "device/cpu/gemm_kernels.h"
#include "device/cpu/host.h"
#include "device/cpu/search_kernels.h"
#include "device/cpu/thread_pool.h"
#include "device/cpu/vector_kernels.h"
#include "device/test_matrix.h"
#include "support/files.h"

namespace winnow::test {
namespace {

constexpr int64_t kCostly = 1'000'000;

TEST(CpuThreads, RunEachTaskOnceWhetherSpinningOrAsleep) {
  cpu::ThreadPool pool(9);
  for (int loop = 0; loop < 2000; ++loop) {
    if (loop % 100 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    Ints runs(loop % 200);
    pool.For(loop % 200, kCostly, [&](int task, int /*thread*/) { ++runs[task]; });
    ASSERT_EQ(runs, Ints(loop % 200, 1));
  }
}

TEST(CpuThreads, AllWakeUpAndHaveTheirOwnIndex) {
  cpu::ThreadPool pool(4);
  std::this_thread::sleep_for(std::chrono::milliseconds(5));
  std::atomic<int> arrived = 0;
  Ints threads(4);
  pool.For(4, kCostly, [&](int task, int thread) {
    threads[task] = thread;
    ++arrived;
    while (arrived < 4) std::this_thread::yield();
  });
  std::ranges::sort(threads);
  EXPECT_EQ(threads, (Ints{0, 1, 2, 3}));
}

class CpuLimits : public testing::Test {
 protected:
  CpuLimits() { Write("proc/meminfo", "MemTotal:  1000 kB\nMemFree:  100 kB\nMemAvailable:  800 kB\n"); }

  void Write(const std::filesystem::path& name, std::string_view contents) const {
    std::filesystem::create_directories((root_.path() / name).parent_path());
    root_.Write(name, contents);
  }

  std::pair<size_t, size_t> Memory() const {
    const DeviceMemory memory = cpu::HostMemory(root_.path());
    return {memory.total, memory.free};
  }

  TempFolder root_;
};

TEST_F(CpuLimits, AreTheMachinesWithoutAControlGroup) { EXPECT_EQ(Memory(), std::pair(1024'000UL, 819'200UL)); }

TEST_F(CpuLimits, FollowTheTightestUnifiedGroup) {
  Write("proc/self/cgroup", "0::/pod/app\n");
  Write("sys/fs/cgroup/pod/app/memory.max", "max\n");
  Write("sys/fs/cgroup/pod/app/cpu.max", "max 100000\n");
  Write("sys/fs/cgroup/pod/memory.max", "500000\n");
  Write("sys/fs/cgroup/pod/memory.current", "400000\n");
  Write("sys/fs/cgroup/pod/memory.stat", "anon 100000\ninactive_file 200000\nactive_file 50000\n");
  EXPECT_EQ(Memory(), std::pair(500'000UL, 350'000UL));
  EXPECT_EQ(cpu::UsableCores(root_.path()), cpu::UsableCores(root_.path() / "absent"));
  Write("sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
  EXPECT_EQ(cpu::UsableCores(root_.path()), 1);
}

TEST_F(CpuLimits, FollowAVersion1GroupMountedAtTheRoot) {
  Write("proc/self/cgroup", "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "600000\n");
  Write("sys/fs/cgroup/memory/memory.usage_in_bytes", "100000\n");
  Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "100000\n");
  Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(Memory(), std::pair(600'000UL, 500'000UL));
  EXPECT_EQ(cpu::UsableCores(root_.path()), 1);
}

TEST(CpuDevice, CommitsPagesOnlyWhenTouched) {
  constexpr size_t kBytes = size_t{256} << 20;
  const Buffer buffer = SharedDevice(DeviceKind::kCpu).Allocate(kBytes);
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  std::vector<unsigned char> resident(kBytes / page);
  ASSERT_EQ(mincore(buffer.get() - reinterpret_cast<uintptr_t>(buffer.get()) % page, kBytes, resident.data()), 0);
  EXPECT_LT(std::ranges::count(resident, 1), resident.size() / 16);
}

TEST(CpuDevice, RefusesWhatWouldGoWrongOnAGpu) {
  Device& device = SharedDevice(DeviceKind::kCpu);
  device.ReserveWorkspace(kSmallWorkload);
  const Array<int32_t> array(device, 1);
  EXPECT_THROW(device.Record([&] { array.Write({1}); }), std::logic_error);
  EXPECT_THROW(device.Run(LogitsOp{.count = kSmallWorkload.logit_rows + 1}), std::logic_error);

  const auto graph = device.Record([&] { device.Run(PrepareInputsOp{}); });
  graph->Launch();
  device.ReserveWorkspace(kSmallWorkload);
  EXPECT_THROW(graph->Launch(), std::logic_error);
}

TEST(CpuKernels, RoundAsTheScalarFunctionsDo) {
  Floats values;
  for (uint32_t high = 0; high < 0x10000; ++high) {
    for (const uint32_t low : {0U, 1U, 0x7FFFU, 0x8000U, 0x8001U, 0xFFFFU}) {
      values.push_back(std::bit_cast<float>(high << 16 | low));
    }
  }
  std::vector<Bf16> halves(values.size());
  std::vector<Fp8> codes(values.size());
  cpu::Narrow(values.data(), 1, static_cast<int>(values.size()), halves.data());
  cpu::Quantize(values.data(), 1, static_cast<int>(values.size()), codes.data());
  for (size_t i = 0; i < values.size(); ++i) {
    ASSERT_EQ(halves[i].bits, ToBf16(values[i]).bits) << values[i];
    ASSERT_EQ(codes[i].bits, ToFp8(values[i]).bits) << values[i];
  }
}

// One panel of integer codes, by a vector of ones with `outlier` among them.
Floats ProductWithOutlier(const TestMatrix& matrix, float outlier) {
  const LoadedMatrix loaded(SharedDevice(DeviceKind::kCpu), matrix);
  std::vector<Bf16> x(matrix.shape.cols, ToBf16(1));
  x[5] = ToBf16(outlier);
  const Bf16* input = x.data();
  alignas(64) cpu::PanelSums sums;
  cpu::MultiplyPanel(cpu::PanelOf(loaded.view(), 0, 0), &input, 1, &sums);
  return {std::begin(sums), std::end(sums)};
}

TEST(CpuKernels, IntegerProductsKeepSmallInputsBesideALargeOne) {
  for (const Encoding& encoding : {kInt8, kInt4By32, kNvfp4}) {
    const TestMatrix matrix{{encoding, cpu::kPanelRows, 128}, 1};
    for (const float outlier : {-0x1.FEp14F, 0x1.FEp14F}) {  // The largest beside which 1 is a whole step.
      Doubles x(128, 1);
      x[5] = outlier;
      const Doubles expected = Product(matrix.Values(0), x);
      const Floats actual = ProductWithOutlier(matrix, outlier);
      for (size_t row = 0; row < actual.size(); ++row) ASSERT_NEAR(actual[row], expected[row], 0.01) << row;
    }
    for (const float outlier : {INFINITY, NAN}) {
      for (const float sum : ProductWithOutlier(matrix, outlier)) ASSERT_FALSE(std::isfinite(sum));
    }
  }
}

TEST(CpuKernels, DrawTheScalarNormalsPastFourBillion) {
  for (const uint64_t first : {uint64_t{5}, (uint64_t{1} << 32) - 100'000, uint64_t{3} << 32}) {
    float normals[64];
    cpu::RandomNormals(9, first, 6144, 64, normals);
    for (uint64_t i = 0; i < 64; ++i) ASSERT_EQ(normals[i], RandomNormal(9, first + i * 6144));
  }
}

TEST(CpuKernels, AddTheScalarGumbelNoise) {
  constexpr int kCount = 200'003;
  Ints tokens(kCount);
  for (int t = 0; t < kCount; ++t) tokens[t] = 3 * t;
  Floats noise(kCount);
  cpu::AddGumbelNoise(4, tokens.data(), kCount, noise.data());
  for (int t = 0; t < kCount; ++t) ASSERT_NEAR(noise[t], GumbelNoise(4, tokens[t]), 4e-6);  // Four steps at 8 to 16.
}

}  // namespace
}  // namespace winnow::test
