#include <cuda_runtime.h>

#include <malloc.h>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "base/numeric.h"
#include "device/cuda/tma_descriptor.h"
#include "threads.h"

namespace {

constexpr size_t kMemoryBytes = size_t{4} << 30;
constexpr size_t kAlignment = 256;
std::atomic<size_t> used_bytes = 0;

}  // namespace

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorMemoryAllocation ? "out of memory" : "invalid configuration argument";
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*gpu*/) {
  *properties = {"Emulated GPU", 9, 0, 132, emulator::kSharedBytes};
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int /*gpu*/) { return cudaSuccess; }

cudaError_t cudaGetDevice(int* gpu) {
  *gpu = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int /*peer*/, unsigned /*flags*/) { return cudaErrorInvalidConfiguration; }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = kMemoryBytes;
  *free = kMemoryBytes - used_bytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  if (used_bytes + bytes >= kMemoryBytes) return cudaErrorMemoryAllocation;
  cudaMallocHost(memory, bytes);
  used_bytes += malloc_usable_size(*memory);
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** memory, size_t bytes) {
  *memory = std::aligned_alloc(kAlignment, winnow::RoundUp(bytes, kAlignment));
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  used_bytes -= malloc_usable_size(memory);
  return cudaFreeHost(memory);
}

cudaError_t cudaFreeHost(void* memory) {
  std::free(memory);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, int /*kind*/, cudaStream_t stream) {
  if (*stream != nullptr) return cudaErrorInvalidConfiguration;
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t stream) {
  if (*stream != nullptr) return cudaErrorInvalidConfiguration;
  std::memset(to, byte, bytes);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, int /*flags*/) {
  *stream = new cudaGraph_t();
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = new double();
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t /*stream*/) {
  *event = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now().time_since_epoch()).count();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t /*stream*/, cudaEvent_t /*event*/, unsigned /*flags*/) {
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t /*event*/) { return cudaSuccess; }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = static_cast<float>(*end - *start);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int /*mode*/) {
  *stream = new std::vector<std::function<void()>>();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = std::exchange(*stream, nullptr);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph) {
  *executable = new std::vector(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t /*executable*/, cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t /*stream*/) {
  for (const auto& kernel : *executable) kernel();
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return cudaGraphDestroy(executable); }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  *attributes = {.ptxVersion = 80};
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* /*kernel*/, int /*attribute*/, int /*value*/) { return cudaSuccess; }

cudaError_t cudaLaunchEmulated(const cudaLaunchConfig_t& config, std::function<void()> thread) {
  if (config.blockDim.x > emulator::kMaxThreads || config.gridDim.y > 0xFFFF || config.gridDim.z > 0xFFFF ||
      config.dynamicSmemBytes > emulator::kSharedBytes) {
    return cudaErrorInvalidConfiguration;
  }
  auto kernel = [config, thread = std::move(thread)] { emulator::RunGrid(config, thread); };
  *config.stream != nullptr ? (*config.stream)->push_back(std::move(kernel)) : kernel();
  return cudaSuccess;
}

// Only Hopper has these.
bool winnow::cuda::DescribeRows(TmaDescriptor&, Bf16*, int, int, int, int) { return false; }
void winnow::cuda::DescribeCodes(TmaDescriptor&, const PackedMatrix&, int, int) {}
