#include "comm/cuda/nccl.h"

#include <dlfcn.h>

#include <thread>
#include <utility>

#include "base/error.h"

namespace winnow::cuda {
namespace {

constexpr const char* kFile = "libnccl.so.2";
constexpr int kNcclUint8 = 1;
constexpr int kNcclBfloat16 = 9;
constexpr int kNcclSum = 0;

template <typename Function>
Function* Find(const char* name) {
  static void* const kLibrary = dlopen(kFile, RTLD_LAZY | RTLD_LOCAL);
  void* const symbol = kLibrary != nullptr ? dlsym(kLibrary, name) : nullptr;
  if (symbol == nullptr) throw Error("cannot load {} from {}", name, kFile);
  return reinterpret_cast<Function*>(symbol);
}

using Transfer = int(const void*, size_t, int, int, void*, cudaStream_t);

struct Api {
  const char* (*describe)(int) = Find<const char*(int)>("ncclGetErrorString");
  int (*init_all)(void**, int, const int*) = Find<int(void**, int, const int*)>("ncclCommInitAll");
  int (*new_id)(Nccl::Id*) = Find<int(Nccl::Id*)>("ncclGetUniqueId");
  int (*init_rank)(void**, int, Nccl::Id, int) = Find<int(void**, int, Nccl::Id, int)>("ncclCommInitRank");
  Transfer* send = Find<Transfer>("ncclSend");
  Transfer* receive = Find<Transfer>("ncclRecv");
  int (*abort)(void*) = Find<int(void*)>("ncclCommAbort");
  int (*all_reduce)(const void*, void*, size_t, int, int, void*, cudaStream_t) =
      Find<int(const void*, void*, size_t, int, int, void*, cudaStream_t)>("ncclAllReduce");

  void Check(int status, const char* doing) const {
    if (status != 0) throw Error("NCCL failed while {}: {}", doing, describe(status));
  }
};

const Api& Library() {
  static const Api kApi;
  return kApi;
}

}  // namespace

Nccl::Nccl(std::span<const int> gpus) : ranks_(gpus.size()) {
  std::vector<void*> communicators(gpus.size());
  Library().Check(Library().init_all(communicators.data(), static_cast<int>(gpus.size()), gpus.data()), "connecting");
  for (size_t i = 0; i < gpus.size(); ++i) ranks_[i].communicator = communicators[i];
}

Nccl::Id Nccl::NewId() {
  Id id{};
  Library().Check(Library().new_id(&id), "starting");
  return id;
}

Nccl::Nccl(const Id& id, int ranks, int rank) : ranks_(1) {
  Library().Check(Library().init_rank(&ranks_.front().communicator, ranks, id, rank), "connecting to another host");
}

void Nccl::Send(std::span<const std::byte> bytes, int to, cudaStream_t stream) {
  const std::scoped_lock lock(ranks_.front().mutex);
  void* const communicator = ranks_.front().communicator;
  if (communicator == nullptr) return;
  Library().Check(Library().send(bytes.data(), bytes.size(), kNcclUint8, to, communicator, stream), "sending");
}

void Nccl::Receive(std::span<std::byte> bytes, int from, cudaStream_t stream) {
  const std::scoped_lock lock(ranks_.front().mutex);
  void* const communicator = ranks_.front().communicator;
  if (communicator == nullptr) return;
  Library().Check(Library().receive(bytes.data(), bytes.size(), kNcclUint8, from, communicator, stream), "receiving");
}

void Nccl::Sum(int rank, Bf16* values, size_t count, cudaStream_t stream) {
  const std::scoped_lock lock(ranks_[rank].mutex);
  void* const communicator = ranks_[rank].communicator;
  if (communicator == nullptr) return;
  Library().Check(Library().all_reduce(values, values, count, kNcclBfloat16, kNcclSum, communicator, stream),
                  "summing");
}

void Nccl::Abort() {
  std::call_once(aborted_, [this] {
    for (Rank& rank : ranks_) {
      aborts_.emplace_back([&rank] {
        std::unique_lock lock(rank.mutex);
        void* const communicator = std::exchange(rank.communicator, nullptr);
        lock.unlock();
        Library().abort(communicator);
      });
    }
  });
}

}  // namespace winnow::cuda
