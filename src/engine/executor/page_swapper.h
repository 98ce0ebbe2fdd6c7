#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "comm/communicator.h"
#include "device/device.h"
#include "engine/step.h"
#include "model/arena.h"
#include "model/shard.h"

namespace winnow {

// Copies one rank's pages to and from host memory, in both directions at once and beside the steps. A page lies in
// pieces, one for each layer, which are too small for the bus. So they are packed on the device, some pages at a time.
//
// Tensor-parallel ranks that hold the same cache share their host pages. They take turns to store, and each loads.
//
// The states of recurrent layers have a swapper of their own, whose pages are slots.
class PageSwapper {
 public:
  // What it allocates on the device, for pages of so many bytes. Those of none need no swapper.
  static size_t DeviceBytes(size_t page_bytes);

  // `host` is the pinned memory of this rank's part of the cache, of which the group has `cache_shards`.
  PageSwapper(Device& device, std::vector<CacheArray> arrays, std::byte* host, const Shard& shard, int cache_shards,
              Communicator* peers);

  // Every rank calls it before each step.
  void Apply(const Swaps& swaps);
  // For all the copies so far.
  void MakeDeviceWait();

 private:
  // One direction.
  struct Lane {
    void Layout(Arena& arena, size_t page_bytes);

    std::byte* packed = nullptr;  // A batch of pages.
    int32_t* pages = nullptr;     // Those of a round.
    std::unique_ptr<CopyStream> stream;
  };

  struct Arrays {
    void Layout(Arena& arena, size_t page_bytes);

    Lane stores;
    Lane loads;
    int32_t* barrier = nullptr;  // [kMaxGroupRanks]
  };

  void Swap(std::span<const PageSwap> swaps);
  void RunRound(std::span<const PageSwap> swaps);
  bool Stores(const PageSwap& swap) const { return swap.store_to >= 0 && swap.store_to % replicas_ == replica_; }

  Device& device_;
  std::vector<CacheArray> cache_;
  size_t page_bytes_;
  std::byte* host_;
  int ranks_;
  int replica_;
  int replicas_;
  Communicator* peers_;
  Arrays arrays_;
  Arena arena_;
  bool in_flight_ = false;  // Copies that the device has not been made to wait for.
};

}  // namespace winnow
