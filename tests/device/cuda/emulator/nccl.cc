// Stands in for libnccl.so.2, with those of its habits that can hurt. It adds in BF16, in an order that depends on the
// size. It takes the peer path wherever that is advertised, unless NCCL_P2P_DISABLE said otherwise at its first use.
// Any new size may need a new connection, unless NCCL_RUNTIME_CONNECT is 0. And it waits for ever.

#include "nccl.h"

#include <condition_variable>
#include <cstring>
#include <memory>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "base/environment.h"
#include "base/numeric.h"
#include "state.h"

namespace {

using Inputs = std::vector<std::vector<std::byte>>;  // By rank.

struct Clique {
  // Returns every rank's input, or null after an abort.
  std::shared_ptr<const Inputs> Exchange(int rank, const void* input, size_t bytes) {
    const emulator::Waiting waiting;
    std::unique_lock lock(mutex);
    if (arrived++ == 0) inputs = std::make_shared<Inputs>(ranks);
    const std::shared_ptr<Inputs> round = inputs;
    (*round)[rank].assign(static_cast<const std::byte*>(input), static_cast<const std::byte*>(input) + bytes);
    if (arrived == ranks && !hangs) {
      arrived = 0;
      inputs = nullptr;
      changed.notify_all();
    }
    changed.wait(lock, [&] { return inputs != round || aborted[rank]; });
    return inputs != round ? round : nullptr;
  }

  int ranks = 0;
  bool hangs = false;
  std::mutex mutex;
  std::condition_variable changed;
  int arrived = 0;
  std::shared_ptr<Inputs> inputs;
  bool aborted[emulator::kGpus] = {};
  std::once_flag sends_connected;
};

// The only kind of group that is known here.
struct AllToAll {
  ncclComm_t own = nullptr;
  cudaStream_t stream = nullptr;
  const std::byte* from = nullptr;
  size_t part = 0;
  void* to[emulator::kGpus] = {};
  bool is_regular = true;
};
thread_local std::optional<AllToAll> all_to_all;

size_t BytesOf(size_t count, ncclDataType_t type) { return count * (type == ncclBfloat16 ? 2 : 1); }

}  // namespace

struct ncclComm {
  // Calls finish(inputs) in the stream's turn.
  template <typename Finish>
  ncclResult_t Run(cudaStream_t stream, const void* input, size_t bytes, double sent, Finish finish) {
    emulator::RequireCurrent(gpu);
    emulator::RequireAccess(gpu, input);
    if (!connected && connected_sizes.insert(bytes).second) emulator::CountAllocation();
    emulator::Enqueue(stream, [=, clique = clique, rank = rank] {
      emulator::Count(&emulator::Counts::nccl_calls);
      emulator::Spend(emulator::Installed().nccl_latency_seconds);
      emulator::CrossLink(sent);
      if (const auto inputs = clique->Exchange(rank, input, bytes)) finish(*inputs);
    });
    return ncclSuccess;
  }

  std::shared_ptr<Clique> clique;
  int rank;
  int gpu;
  bool connected;
  std::set<size_t> connected_sizes = {};
};

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "unhandled system error"; }

ncclResult_t ncclGetVersion(int* version) {
  *version = 22809;
  return ncclSuccess;
}

ncclResult_t ncclCommInitAll(ncclComm_t* communicators, int count, const int* gpus) {
  const emulator::Machine& machine = emulator::Installed();
  if (machine.nccl == emulator::NcclState::kFailsToStart) return ncclSystemError;
  emulator::CountAllocation();
  std::optional<bool>& uses_peers = emulator::NcclUsesPeers();
  if (!uses_peers) uses_peers = winnow::Variable("NCCL_P2P_DISABLE") != "1";
  const auto clique = std::make_shared<Clique>();
  clique->ranks = count;
  clique->hangs =
      machine.nccl == emulator::NcclState::kHangs || (*uses_peers && machine.peers == emulator::Peers::kDropWrites);
  for (int rank = 0; rank < count; ++rank) {
    communicators[rank] = new ncclComm{clique, rank, gpus[rank], winnow::Variable("NCCL_RUNTIME_CONNECT") == "0"};
  }
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  const std::unique_ptr<ncclComm> owned(communicator);
  const std::scoped_lock lock(owned->clique->mutex);
  owned->clique->aborted[owned->rank] = true;
  owned->clique->changed.notify_all();
  return ncclSuccess;
}

// As in a ring, each part's sum starts at another rank.
ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t /*op*/,
                           ncclComm_t communicator, cudaStream_t stream) {
  using winnow::Bf16;
  const int ranks = communicator->clique->ranks;
  const size_t bytes = BytesOf(count, type);
  return communicator->Run(stream, from, bytes, 2.0 * bytes * (ranks - 1) / ranks, [=](const Inputs& inputs) {
    for (size_t i = 0; i < count; ++i) {
      Bf16 sum{};
      for (int step = 0; step < ranks; ++step) {
        const auto* terms = reinterpret_cast<const Bf16*>(inputs[(i * ranks / count + step) % ranks].data());
        sum = winnow::ToBf16(ToFloat(sum) + ToFloat(terms[i]));
      }
      static_cast<Bf16*>(to)[i] = sum;
    }
  });
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t communicator,
                           cudaStream_t stream) {
  const size_t bytes = BytesOf(count, type);
  return communicator->Run(stream, from, bytes, bytes * (communicator->clique->ranks - 1.0), [=](const Inputs& inputs) {
    auto* end = static_cast<std::byte*>(to);
    for (const auto& part : inputs) end = std::ranges::copy(part, end).out;
  });
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t communicator, cudaStream_t stream) {
  const size_t bytes = BytesOf(count, type);
  return communicator->Run(stream, from, bytes, static_cast<double>(bytes),
                           [=](const Inputs& inputs) { std::memcpy(to, inputs[root].data(), bytes); });
}

ncclResult_t ncclGroupStart() {
  all_to_all.emplace();
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  if (!all_to_all) return ncclSystemError;
  if (peer == 0) *all_to_all = {communicator, stream, static_cast<const std::byte*>(from), BytesOf(count, type)};
  all_to_all->is_regular &= from == all_to_all->from + peer * all_to_all->part;
  return ncclSuccess;
}

ncclResult_t ncclRecv(void* to, size_t /*count*/, ncclDataType_t /*type*/, int peer, ncclComm_t /*communicator*/,
                      cudaStream_t /*stream*/) {
  if (!all_to_all) return ncclSystemError;
  all_to_all->to[peer] = to;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const AllToAll group = std::exchange(all_to_all, std::nullopt).value_or(AllToAll());
  if (group.own == nullptr || !group.is_regular) return ncclSystemError;
  const int ranks = group.own->clique->ranks;
  // Sends connect at their first use, whatever NCCL_RUNTIME_CONNECT says. No rank goes on until all have.
  std::call_once(group.own->clique->sends_connected, [] { emulator::CountAllocation(); });
  return group.own->Run(group.stream, group.from, ranks * group.part, group.part * (ranks - 1.0),
                        [=, rank = group.own->rank](const Inputs& inputs) {
                          for (int peer = 0; peer < ranks; ++peer) {
                            std::memcpy(group.to[peer], inputs[peer].data() + rank * group.part, group.part);
                          }
                        });
}

// These join hosts, and the emulated machine is alone.
ncclResult_t ncclGetUniqueId(ncclUniqueId* /*id*/) { return ncclSystemError; }
ncclResult_t ncclCommInitRank(ncclComm_t*, int, ncclUniqueId, int) { return ncclSystemError; }
