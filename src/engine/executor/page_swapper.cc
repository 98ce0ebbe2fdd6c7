#include "engine/executor/page_swapper.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

namespace winnow {
namespace {

constexpr size_t kBatchBytes = size_t{32}
                               << 20;  // The bus takes far longer over these than the kernel that packs them.
constexpr size_t kMaxRoundSwaps = 4096;

size_t BatchPages(size_t page_bytes) { return std::clamp<size_t>(kBatchBytes / page_bytes, 1, kMaxRoundSwaps); }

// A round is swaps that may run in any order, since no two of them have a page or a host page in common.
std::span<const PageSwap> FirstRound(std::span<const PageSwap> swaps) {
  std::unordered_set<int32_t> pages;
  std::unordered_set<int32_t> host_pages;
  const auto is_new = [&](int32_t host_page) { return host_page < 0 || host_pages.insert(host_page).second; };
  size_t count = 0;
  for (const PageSwap& swap : swaps.first(std::min(swaps.size(), kMaxRoundSwaps))) {
    if (!pages.insert(swap.page).second || !is_new(swap.store_to) || !is_new(swap.load_from)) break;
    ++count;
  }
  return swaps.first(count);
}

}  // namespace

void PageSwapper::Lane::Layout(Arena& arena, size_t page_bytes) {
  packed = arena.Take<std::byte>(BatchPages(page_bytes) * page_bytes);
  pages = arena.Take<int32_t>(kMaxRoundSwaps);
}

void PageSwapper::Arrays::Layout(Arena& arena, size_t page_bytes) {
  stores.Layout(arena, page_bytes);
  loads.Layout(arena, page_bytes);
  barrier = arena.Take<int32_t>(kMaxGroupRanks);
}

size_t PageSwapper::DeviceBytes(size_t page_bytes) {
  return page_bytes == 0 ? 0 : Arena::Measure([&](Arena& arena) { Arrays().Layout(arena, page_bytes); });
}

PageSwapper::PageSwapper(Device& device, std::vector<CacheArray> arrays, std::byte* host, const Shard& shard,
                         int cache_shards, Communicator* peers)
    : device_(device),
      cache_(std::move(arrays)),
      page_bytes_(PackedBytes(cache_)),
      host_(host),
      ranks_(shard.ranks),
      replica_(shard.rank / cache_shards),
      replicas_(shard.ranks / cache_shards),
      peers_(peers),
      arena_(Arena::Build(device, [this](Arena& arena) { arrays_.Layout(arena, page_bytes_); })) {
  for (Lane* lane : {&arrays_.stores, &arrays_.loads}) lane->stream = device.CreateCopyStream();
}

void PageSwapper::Apply(const Swaps& swaps) {
  Swap(swaps.awaited);
  MakeDeviceWait();
  Swap(swaps.background);
}

void PageSwapper::Swap(std::span<const PageSwap> swaps) {
  while (!swaps.empty()) {
    const std::span<const PageSwap> round = FirstRound(swaps);
    RunRound(round);
    swaps = swaps.subspan(round.size());
  }
}

void PageSwapper::MakeDeviceWait() {
  if (!std::exchange(in_flight_, false)) return;
  for (Lane* lane : {&arrays_.stores, &arrays_.loads}) lane->stream->MakeDeviceWait();
}

// It starts once all that came before it has ended, on every rank that shares the host pages.
void PageSwapper::RunRound(std::span<const PageSwap> swaps) {
  Lane& stores = arrays_.stores;
  Lane& loads = arrays_.loads;
  std::vector<int32_t> stored;
  std::vector<int32_t> loaded;
  for (const PageSwap& swap : swaps) {
    if (Stores(swap)) stored.push_back(swap.page);
    if (swap.load_from >= 0) loaded.push_back(swap.page);
  }
  MakeDeviceWait();
  device_.Upload(stores.pages, stored.data(), stored.size() * sizeof(int32_t));
  device_.Upload(loads.pages, loaded.data(), loaded.size() * sizeof(int32_t));
  if (replicas_ > 1) peers_->Run(AllGatherOp{.lines = 1, .data = arrays_.barrier, .words = ranks_, .part = 1});
  for (Lane* lane : {&stores, &loads}) lane->stream->WaitForDevice();
  in_flight_ = true;

  CopyPagesOp pack{.arrays = cache_, .pages = stores.pages, .packed = stores.packed};
  CopyPagesOp unpack{.arrays = cache_, .pages = loads.pages, .packed = loads.packed, .unpacks = true};
  for (size_t first = 0; first < swaps.size(); first += BatchPages(page_bytes_)) {
    const auto batch = swaps.subspan(first, std::min(BatchPages(page_bytes_), swaps.size() - first));
    pack.count = static_cast<int>(std::ranges::count_if(batch, [this](const PageSwap& swap) { return Stores(swap); }));
    stores.stream->Run(pack);
    for (const PageSwap& swap : batch) {
      if (swap.load_from < 0) continue;
      loads.stream->Upload(loads.packed + unpack.count++ * page_bytes_, host_ + swap.load_from * page_bytes_,
                           page_bytes_);
    }
    loads.stream->WaitFor(*stores.stream);  // Only until the old contents are packed.
    loads.stream->Run(unpack);
    for (size_t done = 0; const PageSwap& swap : batch) {
      if (!Stores(swap)) continue;
      stores.stream->Download(host_ + swap.store_to * page_bytes_, stores.packed + done++ * page_bytes_, page_bytes_);
    }
    pack.pages += pack.count;
    unpack.pages += std::exchange(unpack.count, 0);
  }
}

}  // namespace winnow
