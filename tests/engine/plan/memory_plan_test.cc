// One rank's plan. tests/cli/commands/test_plan.py has pipelines and described GPUs.
#include "engine/plan/memory_plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <memory>

#include "base/error.h"
#include "engine/harness.h"
#include "engine/watched_device.h"

namespace winnow::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr size_t kMiB = 1 << 20;
constexpr size_t kGiB = 1 << 30;

class Planning : public testing::Test {
 protected:
  MemoryPlan Plan() { return PlanMemory(options_, checkpoint_, std::array<const DeviceSpec*, 1>{&device_}); }
  RankPlan Rank() { return Plan().ranks.at(0); }
  void ExpectRefusal(const std::string& words) {
    EXPECT_THAT([&] { Plan(); }, ThrowsMessage<Error>(HasSubstr(words)));
  }
  void ExpectRemedy(const std::string& change) {
    EXPECT_THAT(Plan().remedies, testing::Contains(testing::Field(&Remedy::change, change))) << Plan().Verdict();
    EXPECT_EQ(device_.allocated, 0);
  }

  Checkpoint checkpoint_{kTinyModel};
  WatchedDevice device_{DeviceKind::kCpu};
  EngineOptions options_{.model = kTinyModel};
};

TEST_F(Planning, IsExactlyWhatTheEngineAllocates) {
  options_ = TinyOptions(DeviceKind::kCpu, 3);
  auto owned = std::make_unique<WatchedDevice>(DeviceKind::kCpu);
  const WatchedDevice& device = *owned;
  const Engine engine(options_, std::move(owned));
  EXPECT_EQ(device.allocated, Rank().Total());
  EXPECT_EQ(engine.info().cache_pages, 12 * 1536 / kPageTokens);  // More could never be used.
}

TEST_F(Planning, KeepsTheCpusCacheModest) {
  const MemoryPlan plan = Plan();
  EXPECT_EQ(plan.capacity.slots, EngineOptions::kCpuBatch.max_num_seqs);
  EXPECT_LE(Rank().cache, EngineOptions::kCpuCacheBytes);
  options_.kv_cache_memory_bytes = 10 * Rank().page + 1;
  EXPECT_EQ(Plan().capacity.pages, 10);
  EXPECT_EQ(Plan().capacity.context, 640);
  options_.num_gpu_blocks_override = 3;
  EXPECT_EQ(Plan().capacity.pages, 3);
}

TEST_F(Planning, FillsItsShareOfAGpu) {
  device_.gpu_memory = {.total = 80 * kGiB, .free = 79 * kGiB, .driver = kGiB};
  options_.gpu_memory_utilization = 0.5;
  const MemoryPlan plan = Plan();
  EXPECT_EQ(plan.capacity.slots, 1024);
  EXPECT_EQ(plan.capacity.rows, 8192);
  EXPECT_EQ(plan.capacity.context, 32768);
  EXPECT_GE(Rank().driver, kGiB) << "The context counts against the share.";
  EXPECT_LE(Rank().Total(), 40 * kGiB);
  EXPECT_GT(Rank().Total() + Rank().page, 40 * kGiB);

  device_.gpu_memory = {.total = 24 * kGiB, .free = 5 * kGiB};
  EXPECT_EQ(Plan().capacity.rows, 2048);
  EXPECT_LE(Rank().Total(), 5 * kGiB);
}

TEST_F(Planning, FitsEveryChainInAStep) {
  options_.num_speculative_tokens = 5;
  options_.max_num_seqs = 100;
  EXPECT_EQ(Plan().capacity.rows, 600);
  options_.max_num_batched_tokens = 64;
  EXPECT_EQ(Plan().capacity.slots, 10);
  options_.max_num_batched_tokens = 5;
  ExpectRefusal("a token and its 5 drafts need 6");
}

TEST_F(Planning, NamesWhatWouldFit) {
  options_.max_num_seqs = 2;
  options_.max_model_len = 32768;
  device_.gpu_memory = {.total = 80 * kGiB, .free = 80 * kGiB};
  const RankPlan roomy = Rank();
  const size_t fixed = roomy.Total() - roomy.cache;
  device_.gpu_memory->free = fixed + 100 * roomy.page;
  options_.max_model_len = std::nullopt;
  const int longest = Plan().capacity.context;
  EXPECT_GT(longest, 100 * kPageTokens) << "A shorter context needs less workspace.";
  options_.max_model_len = longest;
  EXPECT_TRUE(Plan().Fits());
  options_.max_model_len = longest + 1;
  ExpectRemedy(fmt::format("--max-model-len {}", longest));

  options_.max_model_len = 640;
  options_.max_num_seqs = 32;
  options_.num_gpu_blocks_override = 101;
  device_.gpu_memory->free = Rank().Total() - 1;
  ExpectRemedy("--num-gpu-blocks-override 100");
  ExpectRemedy("no --num-gpu-blocks-override");
  options_.num_gpu_blocks_override = std::nullopt;
  options_.kv_cache_memory_bytes = 101 * roomy.page;
  ExpectRemedy(fmt::format("--kv-cache-memory-bytes {}", 100 * roomy.page));

  device_.gpu_memory->free = kMiB;
  ExpectRemedy("1 GiB of free GPU memory");
  EXPECT_EQ(Plan().remedies.size(), 1);
}

TEST_F(Planning, RefusesOptionsOutOfRange) {
  const std::vector<std::pair<EngineOptions, std::string>> cases{
      {{.max_model_len = 32769}, "only 32768 positions"},
      {{.max_model_len = 0}, "--max-model-len"},
      {{.max_num_seqs = 0}, "--max-num-seqs"},
      {{.max_num_batched_tokens = -1}, "--max-num-batched-tokens"},
      {{.gpu_memory_utilization = 1.1}, "--gpu-memory-utilization"},
      {{.kv_cache_memory_bytes = 1}, "--kv-cache-memory-bytes"},
      {{.num_gpu_blocks_override = 0}, "--num-gpu-blocks-override"},
      {{.block_size = 0}, "--block-size"},
      {{.layer_partition = "2,2"}, "VLLM_PP_LAYER_PARTITION"},
      {{.num_speculative_tokens = -1}, "num_speculative_tokens"},
      {{.max_logprobs = -1}, "--max-logprobs"},
  };
  for (const auto& [options, words] : cases) {
    options_ = options;
    ExpectRefusal(words);
  }
}

}  // namespace
}  // namespace winnow::test
