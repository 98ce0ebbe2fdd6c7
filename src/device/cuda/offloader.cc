#include "device/cuda/offloader.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/error.h"
#include "base/units.h"
#include "device/cuda/kernels/probe.h"

namespace winnow::cuda {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr size_t kMeasuredBytes = size_t{1} << 30;  // Far more than a CPU's caches hold.
constexpr int kMeasurements = 2;                    // The best one counts.

// It ends before a wait for the GPU does, so that the error names the cause.
Seconds HostTimeout(const Stream& stream) { return stream.wait_timeout().value_or(std::chrono::minutes(20)) / 2; }

}  // namespace

Offloader::Offloader(Stream& stream, const OffloadSetup& setup, int threads)
    : stream_(stream),
      shapes_(offload::MatricesOf(setup)),
      gpu_memory_(AllocateOnGpu(offload::GpuLayout(setup, nullptr).bytes)),
      layout_(setup, gpu_memory_.get()),
      pinned_memory_(AllocatePinnedOnHost(offload::PinnedLayout(setup, nullptr).bytes)),
      pinned_(setup, pinned_memory_.get()),
      host_(offload::NumaPool::Shared(threads), setup, pinned_, layout_.caches, HostTimeout(stream)),
      streamer_(stream, layout_) {
  for (int index = 0; index < std::ssize(shapes_); ++index) {
    const offload::SlicedMatrix& matrix = host_.matrix(index);
    Check(cudaHostRegister(matrix.first.codes, matrix.Bytes(), cudaHostRegisterMapped),
          fmt::format("pinning {} of host memory for --cpu-offload-gb", Bytes(matrix.Bytes())).c_str());
    registered_.emplace_back(matrix.first.codes);
    void* mapped = nullptr;
    Check(cudaHostGetDevicePointer(&mapped, matrix.first.codes, 0), "mapping host memory");
    if (mapped != matrix.first.codes) throw Error("--cpu-offload-gb needs a driver that shares the host's addresses");
  }
  link_ = {.mailbox = pinned_.mailbox,
           .on_host = pinned_.operands,
           .counters = layout_.counters,
           .work = layout_.work,
           .on_gpu = layout_.operands,
           .staging = layout_.staging};
  Check(cudaMemsetAsync(layout_.counters, 0, sizeof(offload::Counters), stream.handle()), "filling memory");
  stream.Fence();
  stream.WatchHostTimeout(&pinned_.mailbox->timed_out);
}

// Running kernels still need the CPU, and its memory.
Offloader::~Offloader() {
  cudaSetDevice(stream_.index());
  cudaStreamSynchronize(stream_.handle());
  stream_.WatchHostTimeout(nullptr);
}

ExpertTraffic Offloader::Traffic() const {
  ExpertTraffic traffic = host_.Traffic();
  traffic.streamed = streamer_.bytes();
  return traffic;
}

SharedGemm Offloader::Share(const Matrix& matrix, const int32_t* chosen, int choices, int choices_per_input) {
  if (recorded_) {
    ++*recorded_;
  } else {
    host_.Expect(1);
  }
  return {{matrix.offloaded, choices, choices_per_input},
          chosen,
          host_.matrix(matrix.offloaded),
          layout_.caches[matrix.offloaded].data};
}

int Offloader::CountShared(const std::function<void()>& recording) {
  recorded_ = 0;
  try {
    recording();
  } catch (...) {
    recorded_.reset();
    throw;
  }
  return std::exchange(recorded_, {}).value_or(0);
}

HostRates Offloader::Calibrate() {
  constexpr int kManyRows = 8;
  HostRates first;
  for (int index = 0; index < std::ssize(shapes_); ++index) {
    if (std::ranges::find(shapes_, shapes_[index]) != shapes_.begin() + index) continue;
    const HostRates one = Measure(index, 1);
    const HostRates many = Measure(index, kManyRows);
    const auto bytes = static_cast<double>(host_.matrix(index).SliceBytes());
    const double further_rows = std::max(bytes / many.cpu - bytes / one.cpu, 0.0);
    for (int other = index; other < std::ssize(shapes_); ++other) {
      if (shapes_[other] != shapes_[index]) continue;
      host_.SetCosts(other,
                     {.bus = bytes / one.bus, .cpu = bytes / one.cpu, .cpu_row = further_rows / (kManyRows - 1)});
    }
    if (index == 0) first = one;
  }
  return first;
}

void Offloader::SetBusShare(double share) {
  for (int index = 0; index < std::ssize(shapes_); ++index) host_.SetCosts(index, {.bus = 1 - share, .cpu = share});
}

HostRates Offloader::MeasureBandwidth() { return Measure(0, 0); }

double Offloader::MeasureBusAlone() { return Measure(0, std::nullopt).bus; }

void Offloader::CopyToStaging(const std::byte* from, size_t bytes) {
  for (size_t at = 0; at < bytes; at += layout_.staging_bytes) {
    Check(cudaMemcpyAsync(layout_.staging, from + at, std::min(layout_.staging_bytes, bytes - at),
                          cudaMemcpyHostToDevice, stream_.handle()),
          "timing the bus");
  }
}

HostRates Offloader::Measure(int index, std::optional<int> rows) {
  const offload::SlicedMatrix& matrix = host_.matrix(index);
  const size_t bus_bytes = std::min(matrix.Bytes(), kMeasuredBytes);
  const auto batch = static_cast<int>(std::clamp<size_t>(bus_bytes / 2 / matrix.ExpertBytes(), 1, matrix.experts));
  stream_.Select();
  StreamEvent start(stream_);
  StreamEvent end(stream_);
  HostRates best;
  for (int measurement = 0, next_batch = 0; measurement < kMeasurements; ++measurement) {
    start.Record();
    if (rows > 0) {
      LaunchRead(stream_, matrix.first.codes, bus_bytes, layout_.staging);
    } else {
      CopyToStaging(matrix.first.codes, bus_bytes);
    }
    stream_.Fence();
    end.Record();

    const Clock::time_point began = Clock::now();
    size_t cpu_bytes = 0;
    while (rows && (cpu_bytes == 0 || !end.HasPassed())) {
      host_.Exercise(index, next_batch++ % (matrix.experts / batch) * batch, batch, *rows);
      cpu_bytes += batch * matrix.ExpertBytes();
    }
    const double cpu = static_cast<double>(cpu_bytes) / Seconds(Clock::now() - began).count();
    end.Wait();
    const double bus = static_cast<double>(bus_bytes) * 1e3 / end.MillisecondsSince(start);
    if (cpu + bus > best.cpu + best.bus) best = {cpu, bus};
  }
  return best;
}

}  // namespace winnow::cuda
