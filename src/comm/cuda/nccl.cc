#include "comm/cuda/nccl.h"

#include <dlfcn.h>

#include <bit>
#include <thread>
#include <utility>

#include "base/error.h"

namespace winnow::cuda {
namespace {

constexpr const char* kFile = "libnccl.so.2";

template <typename Function>
Function* Find(const char* name) {
  static void* const kLibrary = dlopen(kFile, RTLD_LAZY | RTLD_LOCAL);
  void* const symbol = kLibrary != nullptr ? dlsym(kLibrary, name) : nullptr;
  if (symbol == nullptr) throw Error("cannot load {} from {}", name, kFile);
  return reinterpret_cast<Function*>(symbol);
}

// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member of that name.
#define WINNOW_NCCL(function) decltype(&::function) function = Find<decltype(::function)>(#function)

struct Api {
  WINNOW_NCCL(ncclGetErrorString);
  WINNOW_NCCL(ncclCommInitAll);
  WINNOW_NCCL(ncclGetUniqueId);
  WINNOW_NCCL(ncclCommInitRank);
  WINNOW_NCCL(ncclSend);
  WINNOW_NCCL(ncclRecv);
  WINNOW_NCCL(ncclCommAbort);
  WINNOW_NCCL(ncclAllReduce);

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

void Nccl::Send(std::span<const std::byte> bytes, int to, cudaStream_t stream) {
  const std::scoped_lock lock(ranks_.front().mutex);
  ncclComm_t communicator = ranks_.front().communicator;
  if (communicator == nullptr) return;
  Library().Check(Library().ncclSend(bytes.data(), bytes.size(), ncclUint8, to, communicator, stream), "sending");
}

void Nccl::Receive(std::span<std::byte> bytes, int from, cudaStream_t stream) {
  const std::scoped_lock lock(ranks_.front().mutex);
  ncclComm_t communicator = ranks_.front().communicator;
  if (communicator == nullptr) return;
  Library().Check(Library().ncclRecv(bytes.data(), bytes.size(), ncclUint8, from, communicator, stream), "receiving");
}

void Nccl::AllReduce(int rank, Bf16* values, size_t count, cudaStream_t stream) {
  const std::scoped_lock lock(ranks_[rank].mutex);
  ncclComm_t communicator = ranks_[rank].communicator;
  if (communicator == nullptr) return;
  Library().Check(Library().ncclAllReduce(values, values, count, ncclBfloat16, ncclSum, communicator, stream),
                  "all-reducing");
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
