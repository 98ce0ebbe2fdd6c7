#include "comm/cuda/nccl.h"

#include <dlfcn.h>

#include <bit>
#include <cstdlib>
#include <thread>
#include <utility>

#include "base/error.h"
#include "comm/gpu_links.h"

namespace winnow::cuda {
namespace {

constexpr const char* kFile = "libnccl.so.2";

// By default NCCL connects each algorithm at its first use. That allocates, perhaps in the middle of a request and
// while another collective waits.
[[maybe_unused]] const int kEagerConnections = setenv("NCCL_RUNTIME_CONNECT", "0", /*replace=*/1);

template <typename Function>
Function* Find(const char* name) {
  static void* const kLibrary = dlopen(kFile, RTLD_LAZY | RTLD_LOCAL);
  if (kLibrary == nullptr) {
    throw Error("{} was not found. Install libnccl2, or put its folder in LD_LIBRARY_PATH", kFile);
  }
  void* const symbol = dlsym(kLibrary, name);
  if (symbol == nullptr) throw Error("{} lacks {}. Install a newer libnccl2", kFile, name);
  return reinterpret_cast<Function*>(symbol);
}

// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member of that name.
#define WINNOW_NCCL(function) decltype(&::function) function = Find<decltype(::function)>(#function)

struct Api {
  WINNOW_NCCL(ncclGetErrorString);
  WINNOW_NCCL(ncclGetVersion);
  WINNOW_NCCL(ncclCommInitAll);
  WINNOW_NCCL(ncclGetUniqueId);
  WINNOW_NCCL(ncclCommInitRank);
  WINNOW_NCCL(ncclSend);
  WINNOW_NCCL(ncclRecv);
  WINNOW_NCCL(ncclGroupStart);
  WINNOW_NCCL(ncclGroupEnd);
  WINNOW_NCCL(ncclCommAbort);
  WINNOW_NCCL(ncclAllReduce);
  WINNOW_NCCL(ncclAllGather);
  WINNOW_NCCL(ncclBroadcast);

  void Check(ncclResult_t status, const char* doing) const {
    if (status != ncclSuccess) throw Error("NCCL failed while {}: {}", doing, ncclGetErrorString(status));
  }
};

const Api& Library() {
  static const Api kApi;
  return kApi;
}

}  // namespace

Nccl::Nccl(std::span<const int> gpus) : ranks_(gpus.size()) {
  std::vector<ncclComm_t> communicators(gpus.size());
  Library().Check(Library().ncclCommInitAll(communicators.data(), static_cast<int>(gpus.size()), gpus.data()),
                  "connecting");
  for (size_t i = 0; i < gpus.size(); ++i) ranks_[i].communicator = communicators[i];
}

Nccl::Id Nccl::NewId() {
  ncclUniqueId id{};
  Library().Check(Library().ncclGetUniqueId(&id), "starting");
  return std::bit_cast<Id>(id);
}

Nccl::Nccl(const Id& id, int ranks, int rank) : ranks_(1) {
  Library().Check(
      Library().ncclCommInitRank(&ranks_.front().communicator, ranks, std::bit_cast<ncclUniqueId>(id), rank),
      "connecting to another host");
}

template <typename Use>
void Nccl::Call(int rank, const char* doing, const Use& use) {
  const std::scoped_lock lock(ranks_[rank].mutex);
  if (ranks_[rank].communicator != nullptr) Library().Check(use(ranks_[rank].communicator), doing);
}

void Nccl::Send(std::span<const std::byte> bytes, int to, cudaStream_t stream) {
  Call(0, "sending",
       [&](ncclComm_t own) { return Library().ncclSend(bytes.data(), bytes.size(), ncclUint8, to, own, stream); });
}

void Nccl::Receive(std::span<std::byte> bytes, int from, cudaStream_t stream) {
  Call(0, "receiving",
       [&](ncclComm_t own) { return Library().ncclRecv(bytes.data(), bytes.size(), ncclUint8, from, own, stream); });
}

void Nccl::AllReduce(int rank, Bf16* values, size_t count, cudaStream_t stream) {
  Call(rank, "all-reducing", [&](ncclComm_t own) {
    return Library().ncclAllReduce(values, values, count, ncclBfloat16, ncclSum, own, stream);
  });
}

void Nccl::AllGather(int rank, std::byte* parts, size_t part_bytes, cudaStream_t stream) {
  Call(rank, "all-gathering", [&](ncclComm_t own) {
    return Library().ncclAllGather(parts + rank * part_bytes, parts, part_bytes, ncclUint8, own, stream);
  });
}

void Nccl::Broadcast(int rank, std::span<std::byte> bytes, cudaStream_t stream) {
  Call(rank, "broadcasting", [&](ncclComm_t own) {
    return Library().ncclBroadcast(bytes.data(), bytes.data(), bytes.size(), ncclUint8, /*root=*/0, own, stream);
  });
}

void Nccl::AllToAll(int rank, const Bf16* from, Bf16* to, size_t part, cudaStream_t stream) {
  Call(rank, "running an all-to-all", [&](ncclComm_t own) {
    Library().ncclGroupStart();  // The group's end reports any error within it.
    for (int peer = 0; peer < std::ssize(ranks_); ++peer) {
      Library().ncclSend(from + peer * part, part, ncclBfloat16, peer, own, stream);
      Library().ncclRecv(to + peer * part, part, ncclBfloat16, peer, own, stream);
    }
    return Library().ncclGroupEnd();
  });
}

void Nccl::Abort() {
  std::call_once(aborted_, [this] {
    for (Rank& rank : ranks_) {
      aborts_.emplace_back([&rank] {
        std::unique_lock lock(rank.mutex);
        ncclComm_t communicator = std::exchange(rank.communicator, nullptr);
        lock.unlock();
        Library().ncclCommAbort(communicator);
      });
    }
  });
}

}  // namespace winnow::cuda

std::string winnow::NcclVersion() {
  int version = 0;
  cuda::Library().Check(cuda::Library().ncclGetVersion(&version), "starting");
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}
