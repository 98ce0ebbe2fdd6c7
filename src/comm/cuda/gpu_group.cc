// Chooses how a group of GPUs exchanges data, by trying each way at start-up.

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "base/environment.h"
#include "base/log.h"
#include "comm/cuda/gpu_communicator.h"
#include "comm/cuda/nccl.h"
#include "comm/gpu_links.h"
#include "comm/group_tester.h"
#include "comm/groups.h"
#include "device/cuda/cuda_device.h"
#include "device/cuda/stream.h"

namespace winnow {
namespace {

using cuda::Crossovers;
using cuda::GpuGroup;
using cuda::LlMemory;

const char* NameOf(LlMemory memory) { return memory == LlMemory::kPeer ? "peer" : "host"; }

bool EnablePeerAccess(std::span<Device* const> devices) {
  const std::vector<int> gpus = cuda::GpusOf(devices);
  for (Device* device : devices) {
    const int own = cuda::SelectStream(*device).index();
    for (const int peer : gpus) {
      const cudaError_t status = peer == own ? cudaSuccess : cudaDeviceEnablePeerAccess(peer, 0);
      cudaGetLastError();  // Clears it.
      if (status != cudaSuccess && status != cudaErrorPeerAccessAlreadyEnabled) return false;
    }
  }
  return true;
}

// Sets the crossover to the size from which the second algorithm is faster. That one has the higher latency and sends
// fewer bytes, so sizes are tried from the smallest up. It must win twice in a row, lest noise should decide.
void FindCrossover(GroupTester& tester, const Group& group, Collective collective, int most_rows, size_t& crossover) {
  constexpr double kMargin = 0.95;
  std::optional<size_t> winning_from;
  for (int rows = 1; rows <= most_rows; rows *= 2) {
    crossover = Crossovers::kNever;
    const double first = tester.Run(group, collective, rows);
    crossover = 0;
    if (tester.Run(group, collective, rows) > kMargin * first) {
      winning_from.reset();
    } else if (winning_from) {
      break;
    } else {
      winning_from = tester.Bytes(rows);
    }
  }
  crossover = winning_from.value_or(Crossovers::kNever);
}

// Throws Error if a test fails.
GpuGroup Tuned(std::span<Device* const> devices, const GroupOptions& options, LlMemory memory, bool with_nccl) {
  const int exact_rows = std::min(options.rows, kMaxExactRows);
  GroupTester tester(devices, options, exact_rows);
  GpuGroup group = MakeGpuGroup(devices, options, memory, with_nccl);
  Crossovers& crossovers = *group.crossovers;
  if (with_nccl) {
    crossovers.nccl_all_reduce = 0;
    tester.Run(group.ranks, Collective::kAllReduce, exact_rows);
    FindCrossover(tester, group.ranks, Collective::kAllGather, exact_rows, crossovers.nccl_all_gather);
    FindCrossover(tester, group.ranks, Collective::kBroadcast, exact_rows, crossovers.nccl_broadcast);
    FindCrossover(tester, group.ranks, Collective::kAllToAll, exact_rows, crossovers.nccl_all_to_all);
    // Those that matter are far larger than the tests, and LL packets are half tags.
    for (size_t* crossover : {&crossovers.nccl_all_gather, &crossovers.nccl_all_to_all}) {
      *crossover = std::min(*crossover, 2 * tester.Bytes(kMaxExactRows));
    }
  }
  const double sent = static_cast<double>(tester.Bytes(exact_rows)) * (devices.size() - 1) / devices.size();
  crossovers.fast_links =
      1e6 * sent >= options.fast_link_rate * tester.Run(group.ranks, Collective::kAllToAll, exact_rows);
  if (with_nccl && !options.custom_all_reduce) return group;
  crossovers.nccl_all_reduce = Crossovers::kNever;
  FindCrossover(tester, group.ranks, Collective::kAllReduce, exact_rows, crossovers.two_shot_all_reduce);
  return group;
}

std::string Describe(const GpuGroup& group) {
  const Crossovers& crossovers = *group.crossovers;
  const auto from = [](const char* what, size_t bytes) {
    return bytes == Crossovers::kNever ? "" : fmt::format("; {} from {:g} KiB", what, bytes / 1024.0);
  };
  std::string text = crossovers.nccl_all_reduce == 0 ? "NCCL's all-reduce" : "one-shot all-reduce";
  text += from("two-shot", crossovers.two_shot_all_reduce);
  if (group.ranks.front()->UsesNccl() && crossovers.nccl_all_reduce > 0) {
    text += fmt::format("; NCCL's above {} rows", kMaxExactRows);
  }
  return text + from("NCCL's all-gather", crossovers.nccl_all_gather) +
         from("NCCL's broadcast", crossovers.nccl_broadcast) +
         (crossovers.fast_links ? "; fast enough to divide attention by rows" : "");
}

}  // namespace

PeerAccess CheckPeerAccess(std::span<Device* const> devices, const GroupOptions& options) {
  if (!options.peer_access || Variable("NCCL_P2P_DISABLE") == "1") return PeerAccess::kDisabled;
  if (!EnablePeerAccess(devices)) return PeerAccess::kAbsent;
  GroupTester tester(devices, options, /*rows=*/1);
  const GpuGroup group = MakeGpuGroup(devices, options, LlMemory::kPeer, /*with_nccl=*/false);
  try {
    tester.Run(group.ranks, Collective::kAllReduce, 1);
    return PeerAccess::kWorks;
  } catch (const Error& error) {
    LogWarning("GPUs {} offer peer access, but {}. It is not used: `winnow doctor` says what to change",
               fmt::join(cuda::GpusOf(devices), ", "), error.what());
    setenv("NCCL_P2P_DISABLE", "1", /*replace=*/1);
    setenv("NCCL_NVLS_ENABLE", "0", /*replace=*/1);
    return PeerAccess::kBroken;
  }
}

Group ConnectGpus(std::span<Device* const> devices, const GroupOptions& options) {
  const std::string gpus = fmt::format("GPUs {}", fmt::join(cuda::GpusOf(devices), ", "));
  const bool has_peers = CheckPeerAccess(devices, options) == PeerAccess::kWorks;
  for (const LlMemory memory : {LlMemory::kPeer, LlMemory::kHost}) {
    for (const bool with_nccl : {true, false}) {
      if ((memory == LlMemory::kPeer && !has_peers) || (with_nccl && !NcclAccepts(options.shared_gpus))) continue;
      try {
        GpuGroup group = Tuned(devices, options, memory, with_nccl);
        LogInfo("{} exchange data through {} memory: {}", gpus, NameOf(memory), Describe(group));
        return std::move(group.ranks);
      } catch (const Error& error) {
        LogWarning("{} cannot use {}: {}", gpus,
                   with_nccl ? "NCCL, so prefill is slower" : fmt::format("{} memory", NameOf(memory)), error.what());
      }
    }
  }
  throw Error("{} cannot exchange data, so tensor parallelism is impossible. Use -pp, or run `winnow doctor`", gpus);
}

double MeasurePeerBandwidth(Device& from, Device& to) {
  constexpr size_t kBytes = size_t{64} << 20;
  const Buffer source = from.Allocate(kBytes);
  const Buffer target = to.Allocate(kBytes);
  const auto start = from.CreateEvent();
  const auto end = from.CreateEvent();
  for (Event* event : {start.get(), end.get()}) {
    cuda::Check(cudaMemcpyAsync(target.get(), source.get(), kBytes, cudaMemcpyDeviceToDevice,
                                cuda::SelectStream(from).handle()),
                "copying to another GPU");
    event->Record();
  }
  end->Wait();
  return 1000.0 * kBytes / end->MillisecondsSince(*start);
}

std::vector<AllReduceTrial> TryAllReduces(std::span<Device* const> devices, const GroupOptions& options, bool with_nccl,
                                          std::span<const int> rows) {
  GroupTester tester(devices, options, std::ranges::max(rows));
  std::vector<AllReduceTrial> trials;
  const auto attempt = [&](std::string algorithm, LlMemory memory, const Crossovers& crossovers) {
    AllReduceTrial& trial = trials.emplace_back(AllReduceTrial{std::move(algorithm)});
    try {
      const GpuGroup group = MakeGpuGroup(devices, options, memory, /*with_nccl=*/crossovers.nccl_all_reduce == 0);
      *group.crossovers = crossovers;
      for (const int count : rows) trial.microseconds.push_back(tester.Run(group.ranks, Collective::kAllReduce, count));
    } catch (const Error& error) {
      trial.error = error.what();
    }
  };
  for (const LlMemory memory : {LlMemory::kPeer, LlMemory::kHost}) {
    if (memory == LlMemory::kPeer && !options.peer_access) continue;
    attempt(fmt::format("one-shot, {} memory", NameOf(memory)), memory, {});
    attempt(fmt::format("two-shot, {} memory", NameOf(memory)), memory, {.two_shot_all_reduce = 0});
  }
  if (with_nccl && NcclAccepts(options.shared_gpus)) attempt("NCCL", LlMemory::kHost, {.nccl_all_reduce = 0});
  return trials;
}

}  // namespace winnow
