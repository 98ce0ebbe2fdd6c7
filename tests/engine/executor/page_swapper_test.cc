// The KV cache's host tier. A hit there changes nothing but the rows that run.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <cstring>
#include <deque>
#include <future>
#include <random>

#include "engine/executor/page_swapper.h"
#include "engine/harness.h"
#include "engine/plan/memory_plan.h"
#include "support/rank_devices.h"

namespace winnow::test {
namespace {

// Random swaps, which often name the same pages, against the same swaps made one after another.
class PageSwaps : public OnEachDevice {};
WINNOW_TEST_ON_EACH_DEVICE(PageSwaps);

TEST_P(PageSwaps, GiveWhatTheyGiveInOrderOnRanksThatShareHostPages) {
  constexpr int kRanks = 2;
  constexpr int kPages = 40;
  constexpr int kHostPages = 50;
  constexpr size_t kPieceBytes = size_t{1} << 20;  // A batch then has ten pages.
  constexpr size_t kPieces = 3;

  const RankDevices ranks(GetParam(), kRanks);
  const std::vector<Device*>& devices = ranks.all();
  const Buffer host = devices[0]->AllocatePinned(kHostPages * kPieces * kPieceBytes);
  std::fill_n(host.get(), kHostPages * kPieces * kPieceBytes, std::byte{0});
  std::vector<Buffer> caches;
  caches.reserve(devices.size());
  for (Device* device : devices) caches.push_back(device->Allocate(kPieces * kPages * kPieceBytes));
  const Group group = ConnectGroup(devices, {.timeout = std::chrono::minutes(10), .shared_gpus = true});
  const auto piece = [&](int rank, size_t index, int page) {
    return caches[rank].get() + (index * kPages + page) * kPieceBytes;
  };
  std::deque<PageSwapper> swappers;
  for (int rank = 0; rank < kRanks; ++rank) {
    std::vector<CacheArray> arrays(kPieces);
    for (size_t i = 0; i < kPieces; ++i) arrays[i] = {piece(rank, i, 0), kPieceBytes};
    swappers.emplace_back(*devices[rank], arrays, host.get(), Shard{rank, kRanks}, 1, group[rank].get());
  }

  using Page = std::array<uint8_t, kPieces>;  // Each piece is one byte, repeated.
  std::vector<Page> expected(kPages);
  std::vector<Page> on_host(kHostPages);
  for (int page = 0; page < kPages; ++page) {
    for (size_t i = 0; i < kPieces; ++i) {
      expected[page][i] = static_cast<uint8_t>(1 + page * kPieces + i);
      for (int rank = 0; rank < kRanks; ++rank)
        devices[rank]->Fill(piece(rank, i, page), expected[page][i], kPieceBytes);
    }
  }
  std::vector<Swaps> steps(5);
  const auto add = [&](std::vector<PageSwap>& swaps, const PageSwap& swap) {
    if (swap.store_to >= 0) on_host[swap.store_to] = expected[swap.page];
    if (swap.load_from >= 0) expected[swap.page] = on_host[swap.load_from];
    swaps.push_back(swap);
  };
  for (int page = 0; page < 25; ++page) add(steps[0].background, {.page = page, .store_to = page});
  for (int page = 15; page < kPages; ++page) add(steps[1].awaited, {page, page + 10, page - 15});
  std::mt19937 random;
  for (auto* swaps : {&steps[1].background, &steps[2].awaited, &steps[3].background}) {
    while (swaps->size() < 25) {
      const auto host_page = [&] { return random() % 3 == 0 ? -1 : static_cast<int32_t>(random() % kHostPages); };
      const PageSwap swap{static_cast<int32_t>(random() % kPages), host_page(), host_page()};
      if (swap.store_to != swap.load_from) add(*swaps, swap);
    }
  }

  std::vector<std::future<void>> runs(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) {
    runs[rank] = std::async(std::launch::async, [&, rank] {
      for (const Swaps& changes : steps) swappers[rank].Apply(changes);
      devices[rank]->Synchronize();
    });
  }
  for (std::future<void>& run : runs) run.get();
  std::vector<uint8_t> bytes(kPieceBytes);
  for (size_t at = 0; at < size_t{kRanks} * kPages * kPieces; ++at) {
    const auto [rank, page] = std::div(static_cast<int>(at / kPieces), kPages);
    devices[rank]->Download(bytes.data(), piece(rank, at % kPieces, page), kPieceBytes);
    devices[rank]->Synchronize();
    const uint8_t byte = expected[page][at % kPieces];
    EXPECT_TRUE(bytes.front() == byte && std::memcmp(bytes.data(), bytes.data() + 1, kPieceBytes - 1) == 0)
        << "rank " << rank << ", page " << page;
  }
}

class HostCache : public OnEachDevice {
 protected:
  static EngineOptions Options(int ranks, int context_ranks, int stages, int pages) {
    EngineOptions options = TinyOptions(GetParam(), 3);
    options.tensor_parallel_size = ranks;
    options.decode_context_parallel_size = context_ranks;
    options.pipeline_parallel_size = stages;
    options.device_ids.assign(options.RankCount(), 0);
    options.max_model_len = 256;
    options.max_num_seqs = 3;
    options.enable_prefix_caching = true;
    options.num_gpu_blocks_override = pages / context_ranks;
    options.kv_offloading_bytes = size_t{16} << 20;
    return options;
  }
};
WINNOW_TEST_ON_EACH_DEVICE(HostCache);

TEST_P(HostCache, AHitGivesTheBitsOfAHitOnTheDevice) {
  std::vector<Request> requests(4);
  for (int i = 0; Request & request : requests) request = Seeded(NoisyPrompt(i++ % 2, 200), {.temperature = 1}, 6);
  for (const auto& [ranks, context_ranks, stages] : {std::tuple{1, 1, 1}, {2, 1, 2}, {4, 2, 1}}) {
    SCOPED_TRACE(fmt::format("-tp {} -dcp {} -pp {}", ranks, context_ranks, stages));
    const auto run = [&](int pages) {
      Engine engine(Options(ranks, context_ranks, stages, pages));
      return std::pair{GenerateInTurn(engine, requests), engine.Stats()};
    };
    const auto [expected, roomy] = run(12);
    const auto [actual, tight] = run(4);
    ExpectSameResults(actual, expected);
    EXPECT_EQ(roomy.host_hits, 0);
    EXPECT_EQ(tight.host_hits, 2 * (context_ranks > 1 ? 128 : 192));
    EXPECT_EQ(tight.prefilled_tokens, roomy.prefilled_tokens);
  }
}

TEST_P(HostCache, APreemptedRequestComesBackFromIt) {
  const std::vector<Request> requests = {Seeded(NoisyPrompt(0, 120), {.temperature = 1}, 100),
                                         Seeded(NoisyPrompt(1, 120), {.temperature = 1}, 20)};
  Engine roomy(Options(1, 1, 1, 12));
  Engine tight(Options(1, 1, 1, 4));
  ExpectSameResults(Generate(tight, requests), Generate(roomy, requests));
  EXPECT_EQ(tight.Stats().preemptions, 1);
  EXPECT_GT(tight.Stats().loaded_pages, 0);
  EXPECT_LE(tight.Stats().prefilled_tokens, 2 * 120 + kPageTokens + 1);
}

TEST(HostCachePlan, RanksThatHoldTheSameCacheShareTheirHostPages) {
  const Checkpoint glm("bench/glm-5.2-fp8", LoadFormat::kDummy);
  const auto gpu = DescribeGpu(size_t{8} * 139 << 30, 90);
  const auto tokens = [&](int ranks, int context_ranks) {
    const EngineOptions options{.tensor_parallel_size = ranks,
                                .decode_context_parallel_size = context_ranks,
                                .max_model_len = 16384,
                                .kv_offloading_bytes = size_t{4} << 30};
    const MemoryPlan plan = PlanMemory(options, glm, std::vector<const DeviceSpec*>(8, gpu.get()));
    EXPECT_LE(plan.HostCacheBytes(), options.kv_offloading_bytes);
    return static_cast<double>(plan.HostCacheTokens());
  };
  for (const auto& [ranks, context_ranks] : {std::pair{8, 1}, {8, 2}, {8, 8}, {1, 1}}) {
    EXPECT_NEAR(tokens(ranks, context_ranks), 4.0 * (1 << 30) / 92'628, 8 * kPageTokens);
  }
}

}  // namespace
}  // namespace winnow::test
