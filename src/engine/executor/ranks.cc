#include "engine/executor/ranks.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "base/error.h"
#include "comm/gpu_links.h"
#include "device/cpu/host.h"

namespace winnow {
namespace {

std::vector<Device*> DevicesOfStage(const EngineOptions& options, const Ranks& ranks, int stage) {
  std::vector<Device*> devices(options.tensor_parallel_size);
  for (size_t i = 0; i < devices.size(); ++i) devices[i] = ranks.devices[stage * devices.size() + i].get();
  return devices;
}

}  // namespace

std::vector<int> RankGpus(const EngineOptions& options) {
  std::vector<int> gpus = options.device_ids;
  if (gpus.empty()) {
    gpus.resize(options.HostRanks());
    std::iota(gpus.begin(), gpus.end(), options.device.gpu);
  }
  if (std::ssize(gpus) != options.HostRanks()) {
    throw Error("--device-ids names {} GPUs, but needs one for each of this host's {} ranks", gpus.size(),
                options.HostRanks());
  }
  return gpus;
}

bool ShareDevices(std::span<const DeviceSpec* const> hardware) {
  return std::set(hardware.begin(), hardware.end()).size() < hardware.size();
}

void RequireUniformGroups(std::span<const DeviceSpec* const> hardware, int group_size) {
  for (size_t rank = 0; rank < hardware.size(); ++rank) {
    const DeviceSpec& first = *hardware[rank - rank % group_size];
    const DeviceSpec& other = *hardware[rank];
    if (other.Generation() == first.Generation()) continue;
    throw Error(
        "--tensor-parallel-size {} puts {} ({}) and {} ({}) in one group. GPUs of different generations round "
        "differently, and could send a token to different experts. Order --device-ids so that each group has one "
        "generation, or use --pipeline-parallel-size, whose stages may differ",
        group_size, first.Name(), first.Generation(), other.Name(), other.Generation());
  }
}

Ranks OpenRanks(const EngineOptions& options) {
  const std::vector<int> gpus = RankGpus(options);
  const int stages = options.HostStages();
  DeviceOptions device = options.device;
  device.expert_threads = device.threads * options.HostRanks();
  if (device.threads == 0) device.threads = std::max(cpu::UsableCores() / options.HostRanks(), 1);
  device.wait_timeout = 2 * options.StallTimeout(/*on_gpu=*/true);  // In a step, the watchdog comes first.
  const auto distinct_gpus = static_cast<int>(std::set(gpus.begin(), gpus.end()).size());
  if (options.tensor_parallel_size > 1 && distinct_gpus < std::ssize(gpus)) ExpectSharedGpus();

  Ranks ranks;
  for (const int gpu : gpus) {
    device.gpu = gpu;
    device.cuda_capability = options.CapabilityOf(gpu);
    const bool is_gpu = ranks.devices.emplace_back(OpenDevice(device))->IsGpu();
    device.kind = is_gpu ? DeviceKind::kCuda : DeviceKind::kCpu;
    ranks.hardware.push_back(ranks.devices[is_gpu ? std::ranges::find(gpus, gpu) - gpus.begin() : 0].get());
  }
  RequireUniformGroups(ranks.hardware, options.tensor_parallel_size);
  const int running = device.kind == DeviceKind::kCuda ? distinct_gpus : cpu::UsableCores() / device.threads;
  ranks.lanes = std::clamp(running / options.tensor_parallel_size, 1, stages);
  if (device.kind == DeviceKind::kCuda && options.tensor_parallel_size > 1) {
    for (int stage = 0; stage < stages; ++stage) {  // All of them, before a group or a link starts NCCL.
      CheckPeerAccess(DevicesOfStage(options, ranks, stage), {.shared_gpus = ShareDevices(ranks.hardware)});
    }
  }
  return ranks;
}

void ConnectStages(const EngineOptions& options, int rows, int width, Ranks& ranks) {
  if (options.tensor_parallel_size == 1) return;
  for (int stage = 0; stage < options.HostStages(); ++stage) {
    ranks.groups.push_back(ConnectGroup(DevicesOfStage(options, ranks, stage),
                                        {.timeout = options.StallTimeout(ranks.devices.front()->IsGpu()),
                                         .subgroup_ranks = options.decode_context_parallel_size,
                                         .shared_gpus = ShareDevices(ranks.hardware),
                                         .custom_all_reduce = !options.disable_custom_all_reduce,
                                         .rows = rows,
                                         .width = width}));
  }
}

}  // namespace winnow
