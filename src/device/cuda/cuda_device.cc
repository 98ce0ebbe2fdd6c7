#include "device/cuda/cuda_device.h"

#include <array>
#include <cstdlib>
#include <functional>
#include <map>
#include <utility>

#include "base/affinity.h"
#include "base/ascii.h"
#include "base/error.h"
#include "device/cuda/benchmark_support.h"
#include "device/cuda/gpu_spec.h"
#include "device/cuda/kernels/probe.h"
#include "device/cuda/offloader.h"
#include "device/cuda/ops/ops.h"
#include "device/cuda/startup_check.h"
#include "device/cuda/transfer.h"

namespace winnow {
namespace cuda {
namespace {

// By default CUDA loads a kernel at its first launch. That takes memory after the plan was made, and it waits for the
// kernels that are running, which deadlocks if one of those waits for a peer. This covers NCCL's kernels too.
// It is set before main, while no other thread can be reading the environment.
[[maybe_unused]] const int kEagerLoading = setenv("CUDA_MODULE_LOADING", "EAGER", /*replace=*/1);

std::vector<int> CoresNearGpu(int gpu) {
  std::array<char, 256> bus_id{};
  Check(cudaDeviceGetPCIBusId(bus_id.data(), bus_id.size(), gpu), "asking for the GPU's bus");
  return CoresNear(std::filesystem::path("/sys/bus/pci/devices") / AsciiLower(bus_id.data()));
}

class StreamGraph final : public Graph {
 public:
  StreamGraph(Stream& stream, Offloader* offloader, const std::function<void()>& operations)
      : stream_(stream), offloader_(offloader) {
    const int64_t before = stream.launches();
    stream.Fence();
    Check(cudaStreamBeginCapture(stream.handle(), cudaStreamCaptureModeThreadLocal), "starting a graph");
    cudaGraph_t captured = nullptr;
    try {
      if (offloader != nullptr) {
        requests_ = offloader->CountShared(operations);
      } else {
        operations();
      }
    } catch (...) {
      if (cudaStreamEndCapture(stream.handle(), &captured) == cudaSuccess) cudaGraphDestroy(captured);
      throw;
    }
    Check(cudaStreamEndCapture(stream.handle(), &captured), "recording a graph");
    const Owned<cudaGraph_t, cudaGraphDestroy> graph(captured);
    stream.Fence();
    kernels_ = static_cast<int>(stream.launches() - before);

    cudaGraphExec_t executable = nullptr;
    Check(cudaGraphInstantiate(&executable, graph.get()), "building a graph");
    executable_.reset(executable);
    Check(cudaGraphUpload(executable, stream.handle()), "uploading a graph");
  }

  void Launch() override {
    stream_.Select();
    if (requests_ > 0) offloader_->host().Expect(requests_);
    Check(cudaGraphLaunch(executable_.get(), stream_.handle()), "launching a graph");
    stream_.Fence();
  }

  int KernelCount() const override { return kernels_; }

 private:
  Stream& stream_;
  Offloader* offloader_;
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable_;
  int kernels_ = 0;
  int requests_ = 0;  // That its kernels post to the CPU.
};

class CudaDevice final : public GpuSpec<Device> {
 public:
  CudaDevice(const DeviceOptions& options, std::vector<int> nearby_cores, std::string name, const Gpu& real,
             const Gpu& target, GemmLibrary library)
      : GpuSpec(std::move(name), real.capability, target),
        nearby_cores_(std::move(nearby_cores)),
        expert_threads_(options.expert_threads),
        stream_(target, options.wait_timeout),
        uploader_(stream_),
        library_(std::move(library)) {
    // On a GPU that other programs use too, our part of what is taken can only be estimated.
    const DeviceMemory memory = Memory();
    const size_t taken = memory.total - memory.free;
    const size_t estimate = EstimateDriverBytes(real);
    driver_bytes_ = taken <= estimate * 3 / 2 ? taken : estimate;
  }

  DeviceMemory Memory() const override {
    Select();
    DeviceMemory memory{.driver = driver_bytes_};
    Check(cudaMemGetInfo(&memory.free, &memory.total), "asking for the free memory");
    return memory;
  }

  Buffer Allocate(size_t bytes) override {
    Select();
    return AllocateOnGpu(bytes);
  }

  Buffer AllocatePinned(size_t bytes) override {
    Select();
    const ScopedAffinity affinity(nearby_cores_);
    return AllocatePinnedOnHost(bytes);
  }

  void SelectForCleanUp() const noexcept override { cudaSetDevice(stream_.index()); }
  std::span<const int> NearbyCores() const override { return nearby_cores_; }

  void ReserveWorkspace(const Workload& workload) override {
    LibraryFormats formats = ChooseLibraryFormats(stream_.gpu(), workload);
    formats = {formats.bf16 && Trusts(WeightFormat::kBf16), formats.fp8 && Trusts(WeightFormat::kFp8),
               formats.fp4 && Trusts(WeightFormat::kFp4)};
    ReserveWith(workload, formats);
  }

  void ReserveOffload(const OffloadSetup& setup) override {
    offloader_.reset();
    workspace_.offloader = nullptr;
    offloader_ = std::make_unique<Offloader>(stream(), setup, expert_threads_);
    workspace_.offloader = offloader_.get();
  }

  Offloader* offload() override { return offloader_.get(); }

  void Upload(void* to, const void* from, size_t bytes) override {
    Select();
    uploader_.Upload(to, from, bytes);
  }

  void Download(void* to, const void* from, size_t bytes) override {
    Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream().handle()), "copying from the GPU");
    stream_.Fence();
  }

  void Fill(void* to, uint8_t byte, size_t bytes) override {
    Check(cudaMemsetAsync(to, byte, bytes, stream().handle()), "filling memory");
    stream_.Fence();
  }

  void WriteMatrix(const Matrix& matrix, int index, const HostMatrix& source, Placement placement) override {
    if (matrix.offloaded >= 0) return offloader_->host().Write(matrix, index, source, placement);
    Select();
    uploader_.WriteMatrix(matrix, index, source, placement);
  }

  void Run(std::span<const Op> ops) override { LaunchOps(stream(), workspace_, ops); }

  std::unique_ptr<Graph> Record(const std::function<void()>& operations) override {
    return std::make_unique<StreamGraph>(stream(), offloader_.get(), operations);
  }

  std::unique_ptr<Event> CreateEvent() override { return std::make_unique<StreamEvent>(stream()); }
  std::unique_ptr<CopyStream> CreateCopyStream() override { return MakeCopyStream(stream()); }
  BenchmarkSupport& benchmark_support() override { return *benchmark_support_; }

  void Synchronize() override {
    StreamEvent done(stream());
    done.Record();
    done.Wait();
  }

  Stream& stream() {
    Select();
    return stream_;
  }

 private:
  void Select() const { stream_.Select(); }

  // Whether the library passes its check in that format.
  bool Trusts(WeightFormat format) {
    if (!trusted_.contains(format)) {
      const auto reserve = std::bind_front(&CudaDevice::ReserveWith, this);
      trusted_[format] = PassesLibraryCheck(*this, format, LeastLibraryRows(stream_.gpu(), format), reserve);
    }
    return trusted_[format];
  }

  void ReserveWith(const Workload& workload, const LibraryFormats& formats) {
    workspace_memory_.reset();
    workspace_memory_ = Allocate(LayOutWorkspace(stream_.gpu(), workload, nullptr).bytes);
    workspace_ = LayOutWorkspace(stream_.gpu(), workload, workspace_memory_.get());
    workspace_.library_formats = formats;
    workspace_.library = &library_;
    workspace_.offloader = offloader_.get();
    Fill(workspace_memory_.get(), 0xFF, workspace_.bytes);  // NaN, so that a read of what was never written shows.
    Fill(workspace_.finished_blocks, 0, sizeof(unsigned));
    Fill(workspace_.inner_tiles, 0, sizeof(unsigned) * kMaxChainedGroups);
    Fill(workspace_.sparse_tile_counters, 0, sizeof(QueryTileCounters));
  }

  std::vector<int> nearby_cores_;
  int expert_threads_;
  size_t driver_bytes_ = 0;
  Stream stream_;
  Uploader uploader_;
  GemmLibrary library_;
  std::map<WeightFormat, bool> trusted_;
  Buffer workspace_memory_{nullptr, nullptr};
  Workspace workspace_;
  std::unique_ptr<Offloader> offloader_;
  std::unique_ptr<BenchmarkSupport> benchmark_support_ = MakeBenchmarkSupport(*this);
};

}  // namespace

Stream& SelectStream(Device& device) { return dynamic_cast<CudaDevice&>(device).stream(); }

std::vector<int> GpusOf(std::span<Device* const> devices) {
  std::vector<int> gpus;
  for (Device* device : devices) gpus.push_back(SelectStream(*device).index());
  return gpus;
}

}  // namespace cuda

CudaDriver FindCudaDriver() {
  CudaDriver driver;
  cudaDriverGetVersion(&driver.version);
  if (cudaGetDeviceCount(&driver.gpus) != cudaSuccess) driver.gpus = 0;
  return driver;
}

std::optional<std::string> WhyCudaIsUnusable(int gpu) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) return "the NVIDIA driver is missing, or older than this build's CUDA";
  if (status != cudaSuccess) return cudaGetErrorString(status);
  if (gpu < 0 || gpu >= count) return fmt::format("this machine has {} visible GPUs, numbered from 0", count);

  cudaDeviceProp properties{};
  cuda::Check(cudaGetDeviceProperties(&properties, gpu), "describing the GPU");
  const std::string name =
      fmt::format("{} (compute capability {}.{})", properties.name, properties.major, properties.minor);
  if (properties.major < 8) return fmt::format("{} is older than Ampere", name);
  if (const cudaError_t opened = cudaSetDevice(gpu); opened != cudaSuccess) {
    return fmt::format("{} cannot be opened: {}", name, cudaGetErrorString(opened));
  }
  if (!cuda::HasKernelsForCurrentGpu()) return fmt::format("this build has no kernels for {}", name);
  return std::nullopt;
}

std::unique_ptr<Device> OpenCudaDevice(const DeviceOptions& options, const cuda::GemmLibrary& library) {
  cuda::SelectGpu(options.gpu);
  cudaDeviceProp properties{};
  cuda::Check(cudaGetDeviceProperties(&properties, options.gpu), "describing the GPU");
  const int capability = properties.major * 10 + properties.minor;
  const cuda::GemmLibrary built = cuda::BuiltLibrary(capability);
  const cuda::Gpu real = {.capability = capability,
                          .multiprocessors = properties.multiProcessorCount,
                          .shared_bytes = properties.sharedMemPerBlockOptin,
                          .library = built != nullptr,
                          .warpgroups = cuda::HasWarpgroupKernelsForCurrentGpu()};
  const std::vector<int> cores = cuda::CoresNearGpu(options.gpu);
  const ScopedAffinity affinity(cores);  // For its pinned memory, and the threads that copy into that.
  const auto open = [&](const cuda::Gpu& target) {
    return std::make_unique<cuda::CudaDevice>(options, cores, properties.name, real, target, library ? library : built);
  };
  cuda::Gpu target = cuda::DispatchAs(real, options.cuda_capability);
  if (library) {  // As on Blackwell.
    target.library = true;
    target.warpgroups = false;
  }
  if (!target.IsUntried()) return open(target);
  return cuda::TunedOrPortable(open(target), open(cuda::DispatchAs(real, cuda::kPortableCapability)));
}

}  // namespace winnow
