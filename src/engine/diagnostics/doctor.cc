#include "engine/diagnostics/doctor.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <set>

#include "base/error.h"
#include "base/file.h"
#include "base/units.h"
#include "comm/gpu_links.h"
#include "device/cuda/cuda_device.h"
#include "engine/diagnostics/layer_comparison.h"

namespace winnow {
namespace {

using enum Finding::Status;

constexpr int kGlmWidth = 6144;
constexpr const char* kReportIt = "Please report this, with the output of `winnow doctor --json`";

// A sparse layer with GLM-5.2's head sizes, after a dense one that is not run.
constexpr const char* kSmallModel = R"({
  "model_type": "glm_moe_dsa", "vocab_size": 256, "hidden_size": 1024, "max_position_embeddings": 4096,
  "rms_norm_eps": 1e-05, "num_hidden_layers": 2, "num_attention_heads": 32, "q_lora_rank": 256, "kv_lora_rank": 512,
  "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256, "rope_theta": 8000000, "index_n_heads": 32,
  "index_head_dim": 128, "index_topk": 128, "first_k_dense_replace": 1, "intermediate_size": 256,
  "moe_intermediate_size": 256, "n_routed_experts": 16, "num_experts_per_tok": 4, "n_shared_experts": 1,
  "norm_topk_prob": true, "routed_scaling_factor": 2.5})";

// Eight heads are a tensor-parallel rank's, which take other attention kernels.
struct ModelVariant {
  const char* name;
  CacheFormat cache;
  const char* overrides;
};
constexpr std::array kModelVariants = {
    ModelVariant{"BF16", CacheFormat::kBf16, ""},
    ModelVariant{"FP8", CacheFormat::kFp8,
                 R"({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})"},
    ModelVariant{"int4", CacheFormat::kBf16,
                 R"({"num_attention_heads": 8,
                     "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": true}})"},
    ModelVariant{"NVFP4", CacheFormat::kFp8,
                 R"({"num_attention_heads": 8,
                     "quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}})"},
};

// Reports what `check` returns, or the error that it throws.
void Attempt(const std::string& name, const FindingSink& report, const std::function<Finding()>& check) {
  Finding finding;
  try {
    finding = check();
  } catch (const Error& error) {
    finding = {.status = kFailed,
               .detail = error.what(),
               .advice = "Stop other programs that use the GPU, and look for Xid errors in `dmesg`"};
  }
  finding.name = name;
  report(std::move(finding));
}

std::vector<Device*> DevicesOf(std::span<const NamedGpu> gpus) {
  std::vector<Device*> devices;
  for (const NamedGpu& gpu : gpus) devices.push_back(gpu.device);
  return devices;
}

bool RepeatsAGpu(std::span<const NamedGpu> gpus) {
  std::set<int> ids;
  return !std::ranges::all_of(gpus, [&](const NamedGpu& gpu) { return ids.insert(gpu.id).second; });
}

Finding CheckDriver(const CudaDriver& driver) {
  if (driver.gpus > 0) {
    return {"driver", kOk,
            fmt::format("runs CUDA {}.{}, and sees {} GPUs", driver.version / 1000, driver.version % 1000 / 10,
                        driver.gpus)};
  }
  return {"driver", kWarning, fmt::format("no GPU can be used: {}", WhyCudaIsUnusable(0).value_or("")),
          "Models will run on the CPU. A GPU needs NVIDIA's driver, and a build that was made with the CUDA toolkit"};
}

// The pairs, by their places in the list, that can write to one another.
using PeerPairs = std::set<std::pair<size_t, size_t>>;

Finding CheckPeers(std::span<const NamedGpu> gpus, PeerPairs& working) {
  std::vector<std::string> lacking;
  for (size_t a = 0; a < gpus.size(); ++a) {
    for (size_t b = a + 1; b < gpus.size(); ++b) {
      const std::string pair = fmt::format("{} and {}", gpus[a].id, gpus[b].id);
      switch (CheckPeerAccess(std::array{gpus[a].device, gpus[b].device}, {.shared_gpus = RepeatsAGpu(gpus)})) {
        case PeerAccess::kWorks:
          working.insert({{a, b}, {b, a}});
          break;
        case PeerAccess::kAbsent:
          lacking.push_back(pair);
          break;
        case PeerAccess::kDisabled:
          return {.status = kWarning,
                  .detail = "turned off by NCCL_P2P_DISABLE=1",
                  .advice = "Unless peer access is broken on this machine, unset that for a faster -tp"};
        case PeerAccess::kBroken:
          return {.status = kFailed,
                  .detail = fmt::format("GPUs {} offer it, but data does not arrive", pair),
                  .advice =
                      "Turn off PCIe ACS in the BIOS, and boot with iommu=pt or with the IOMMU off. Until then "
                      "-tp goes through host memory, which is slower"};
      }
    }
  }
  if (lacking.empty()) return {.detail = "works between every pair"};
  return {.status = kWarning,
          .detail = working.empty() ? "these GPUs have none" : fmt::format("none between {}", fmt::join(lacking, ", ")),
          .advice = "Prefer -pp, which needs none. With -tp, order --device-ids so that each group has it"};
}

Finding MeasureLinks(std::span<const NamedGpu> gpus, size_t own, const PeerPairs& peers) {
  constexpr size_t kBytes = size_t{64} << 20;
  constexpr double kSlowGigabytes = 5;  // Less than PCIe 3.0 x8.
  Device& device = *gpus[own].device;
  const Buffer on_gpu = device.Allocate(kBytes);
  const Buffer on_host = device.AllocatePinned(kBytes);
  const auto gigabytes_a_second = [&](const auto& copy) {
    const std::array events = {device.CreateEvent(), device.CreateEvent()};
    for (const auto& event : events) {  // The first copy wakes the link.
      copy();
      event->Record();
    }
    events[1]->Wait();
    return kBytes / events[1]->MillisecondsSince(*events[0]) / 1e6;
  };
  const std::unique_ptr<CopyStream> copies = device.CreateCopyStream();
  const double up = gigabytes_a_second([&] {
    copies->WaitForDevice();
    copies->Upload(on_gpu.get(), on_host.get(), kBytes);
    copies->MakeDeviceWait();
  });
  const double down = gigabytes_a_second([&] { device.Download(on_host.get(), on_gpu.get(), kBytes); });

  Finding finding{.detail = fmt::format("{:.1f} GB/s from the host, {:.1f} to it", up, down)};
  for (const auto& [from, to] : peers) {
    if (from != own) continue;
    finding.detail +=
        fmt::format(", {:.1f} to GPU {}", MeasurePeerBandwidth(device, *gpus[to].device) / 1e9, gpus[to].id);
  }
  if (std::min(up, down) >= kSlowGigabytes) return finding;
  finding.status = kWarning;
  finding.advice =
      "That is enough for -pp, but slow for -tp. `nvidia-smi -q` shows the slot's PCIe generation and width";
  return finding;
}

Finding CheckNccl() {
  try {
    return {"NCCL", kOk, fmt::format("version {}", NcclVersion())};
  } catch (const Error& error) {
    return {"NCCL", kWarning, error.what(), "Without it -tp prefills more slowly, and several hosts cannot be joined"};
  }
}

void CheckAllReduces(std::span<const NamedGpu> gpus, const GroupOptions& options, bool has_nccl,
                     const FindingSink& report) {
  constexpr std::array kRows = {1, 8, 64};
  for (const auto& [algorithm, error, microseconds] : TryAllReduces(DevicesOf(gpus), options, has_nccl, kRows)) {
    std::string name = fmt::format("all-reduce on GPUs {} to {}: {}", gpus.front().id, gpus.back().id, algorithm);
    if (error.empty()) {
      report({name, kOk, fmt::format("{:.0f} µs for {} rows", fmt::join(microseconds, ", "), fmt::join(kRows, ", "))});
    } else {
      report({name, kFailed, error,
              algorithm == "NCCL" ? "-tp will do without it. NCCL_DEBUG=WARN shows NCCL's own reason" : kReportIt});
    }
  }
}

}  // namespace

void CheckKernels(std::span<const NamedGpu> gpus, const FindingSink& report) {
  const TempFolder folder;
  folder.Write("config.json", kSmallModel);
  for (const NamedGpu& gpu : gpus) {
    Attempt(fmt::format("kernels of GPU {}", gpu.id), report, [&] {
      Finding finding;
      std::vector<std::string> errors;
      for (const auto& [name, cache, overrides] : kModelVariants) {
        const Checkpoint checkpoint(folder.path(), LoadFormat::kDummy, overrides);
        const LayerDifference found = CompareLayers(checkpoint, {{1, 2}, {0}, cache}, std::array{gpu.device}).front();
        errors.push_back(fmt::format("{:.1f}% in {}", 100 * found.error, name));
        if (found.agrees) continue;
        errors.back() += fmt::format(" (a pass of {} rows)", found.rows);
        finding = {.status = kFailed,
                   .advice = fmt::format("Do not trust this GPU's output. Try --cuda-capability 8.0. {}", kReportIt)};
      }
      finding.detail = fmt::format("a sparse layer differs from the CPU's by {}", fmt::join(errors, ", "));
      return finding;
    });
  }
}

void CheckLinks(std::span<const NamedGpu> gpus, int width, const FindingSink& report) {
  PeerPairs peers;
  if (gpus.size() > 1) Attempt("peer access", report, [&] { return CheckPeers(gpus, peers); });
  for (size_t i = 0; i < gpus.size(); ++i) {
    Attempt(fmt::format("links of GPU {}", gpus[i].id), report, [&] { return MeasureLinks(gpus, i, peers); });
  }
  Finding nccl = CheckNccl();
  const bool has_nccl = nccl.status == kOk;
  if (has_nccl || gpus.size() > 1) report(std::move(nccl));

  const GroupOptions options{.shared_gpus = RepeatsAGpu(gpus),
                             .peer_access = peers.size() == gpus.size() * (gpus.size() - 1),
                             .width = width,
                             .check_timeout = std::chrono::seconds(8)};
  for (auto rest = gpus; rest.size() > 1;) {
    const auto group = rest.first(std::min<size_t>(rest.size(), kMaxGroupRanks));
    CheckAllReduces(group, options, has_nccl, report);
    rest = rest.subspan(group.size());
  }
}

void CheckMachine(std::vector<int> ids, const FindingSink& report) {
  const auto describe = [](const Device& device) {
    const DeviceMemory memory = device.Memory();
    return fmt::format("{}, {} of {} free, {}", device.Name(), Bytes(memory.free), Bytes(memory.total),
                       device.KernelTier());
  };
  report({"CPU", kOk, describe(*OpenDevice({.kind = DeviceKind::kCpu}))});
  if (std::set(ids.begin(), ids.end()).size() < ids.size()) ExpectSharedGpus();
  const CudaDriver driver = FindCudaDriver();
  report(CheckDriver(driver));
  if (ids.empty()) {
    ids.resize(driver.gpus);
    std::iota(ids.begin(), ids.end(), 0);
  }

  std::vector<std::unique_ptr<Device>> devices;
  std::vector<NamedGpu> gpus;
  for (const int id : ids) {
    Attempt(fmt::format("GPU {}", id), report, [&]() -> Finding {
      if (const std::optional<std::string> obstacle = WhyCudaIsUnusable(id)) {
        return {.status = kFailed,
                .detail = *obstacle,
                .advice = "Leave it out of --device-ids, or build winnow on this machine"};
      }
      devices.push_back(OpenDevice({.kind = DeviceKind::kCuda, .gpu = id, .wait_timeout = std::chrono::seconds(10)}));
      gpus.push_back({id, devices.back().get()});
      return {.detail = describe(*devices.back())};
    });
  }
  if (gpus.empty()) return;
  CheckKernels(gpus, report);
  CheckLinks(gpus, kGlmWidth, report);
}

}  // namespace winnow
