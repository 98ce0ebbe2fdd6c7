// The engine on several emulated GPUs. The emulator ends the program at a call that breaks one of CUDA's rules, so each
// test also checks those.
#include <fcntl.h>
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <sched.h>
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <cstdlib>
#include <thread>

#include "base/error.h"
#include "base/file.h"
#include "comm/group_tester.h"
#include "device/cuda/emulator/machine.h"
#include "engine/diagnostics/doctor.h"
#include "engine/harness.h"

namespace winnow::test {
namespace {

using emulator::NcclState;
using emulator::Peers;
using emulator::ReadCounts;

class MultiGpu : public testing::Test {
 protected:
  void SetUp() override { Install({}); }

  static void Install(const emulator::Machine& machine) {
    unsetenv("NCCL_P2P_DISABLE");
    emulator::Install(machine);
  }

  // A dense layer and a sparse one of the bundled model, and its MTP layer.
  static EngineOptions Options(int ranks, int stages, int drafts = 0) {
    EngineOptions options = TinyOptions(DeviceKind::kCuda, drafts);
    options.hf_overrides = R"({"num_hidden_layers": 2})";
    options.tensor_parallel_size = ranks;
    options.pipeline_parallel_size = stages;
    options.max_model_len = 64;
    options.max_num_seqs = 2;
    options.max_num_batched_tokens = 16;
    options.stall_timeout = std::chrono::minutes(10);
    return options;
  }

  static std::vector<Request> Requests(int count, int prompt, int answer) {
    std::vector<Request> requests;
    requests.reserve(count);
    for (int i = 0; i < count; ++i) requests.push_back(Seeded(NoisyPrompt(i, prompt), {.temperature = 1}, answer));
    return requests;
  }

  static std::vector<Completion> Answers(const EngineOptions& options,
                                         const std::vector<Request>& requests = Requests(2, 5, 4)) {
    Engine engine(options);
    return Generate(engine, requests);
  }

  static const std::vector<Completion>& AnswersOfTwoRanks() {
    static const auto kAnswers = [] {
      Install({});
      EngineOptions plain = Options(2, 1);
      plain.enforce_eager = true;
      return Answers(plain);
    }();
    return kAnswers;
  }
};

TEST_F(MultiGpu, TensorParallelismMatchesTheCpu) {
  const std::vector<Request> scoring = {{.prompt = StoryPrompt(0), .max_tokens = 0, .prompt_logprobs = 0}};
  EngineOptions on_cpu = Options(1, 1);
  on_cpu.device.kind = DeviceKind::kCpu;
  ScoredText expected;
  const std::vector<Completion> scored = Answers(on_cpu, scoring);
  for (const Logprobs& each : scored[0].prompt_logprobs) expected.logprobs.push_back(each.chosen.logprob);
  const LogprobError error = expected.Compare(Answers(Options(4, 1), scoring)[0]);
  EXPECT_TRUE(error.IsWithin(kTargetLimit)) << error.Text();
}

TEST_F(MultiGpu, StagesWithDraftsChangeNoBit) {
  Install({.peers = Peers::kAbsent});
  EngineOptions pipeline = Options(1, 2, 2);
  pipeline.device_ids = {5, 2};
  ExpectSameResults(Answers(pipeline), Answers(Options(1, 1)));
}

// The prompt is long enough for chunks, and its second use starts from a snapshot among them.
TEST_F(MultiGpu, ARecurrentModelMatchesTheCpu) {
  const TempFolder folder;
  folder.Write("config.json", nlohmann::json::parse(ReadTextFile("tests/data/random_models.json")).at("flash").dump());
  const auto logprobs = [&](DeviceKind kind) {
    EngineOptions options = Options(1, 2);
    options.device.kind = kind;
    options.model = folder.path();
    options.dummy_weights = true;
    options.hf_overrides = R"({"num_hidden_layers": 2, "index_topk": 512})";
    options.max_model_len = options.max_num_batched_tokens = 272;
    options.enable_prefix_caching = true;
    options.enforce_eager = true;
    Engine engine(options);
    const std::vector<Completion> answers = GenerateInTurn(engine, std::vector(2, Seeded(NoisyPrompt(0, 270), {}, 1)));
    EXPECT_EQ(answers[1].updates.back().cached_tokens, 256);
    return std::array{answers[0].logprobs.at(0).chosen.logprob, answers[1].logprobs.at(0).chosen.logprob};
  };
  EXPECT_THAT(logprobs(DeviceKind::kCuda), testing::Pointwise(testing::FloatNear(0.03F), logprobs(DeviceKind::kCpu)));
}

TEST_F(MultiGpu, AnyThreadMayEndTheEngine) {
  auto engine = std::make_unique<Engine>(Options(2, 1));
  EXPECT_EQ(Generate(*engine, Requests(1, 2, 1))[0].tokens.size(), 1);
  std::jthread([&] { engine.reset(); });
}

// With all its layers, the model accepts drafts.
TEST_F(MultiGpu, StagesOfSeveralRanksWithDraftsChangeNoBit) {
  const auto answers = [](int stages, int drafts) {
    EngineOptions options = Options(2, stages, drafts);
    options.hf_overrides.clear();
    options.max_num_batched_tokens = 8;
    options.enforce_eager = drafts == 0;
    if (stages == 2) options.layer_partition = "3,1";  // The second stage is handed a selection.
    Engine engine(options);
    std::vector<Completion> completions = Generate(engine, {Seeded(StoryPrompt(0), {}, 5)});
    EXPECT_EQ(engine.Stats().accepted_tokens > 0, drafts > 0);
    return completions;
  };
  const std::vector<Completion> expected = answers(1, 0);
  ExpectSameResults(answers(1, 2), expected);
  Install({.peers = Peers::kAbsent});
  ExpectSameResults(answers(2, 2), expected);
}

// The prompt's first chunk gathers the cache, and the rest runs from a graph. The second stage is handed a selection.
TEST_F(MultiGpu, RanksThatDivideTheCacheMatchTheCpu) {
  const std::vector<Request> scoring = {{.prompt = NoisyPrompt(0, 290), .max_tokens = 0, .prompt_logprobs = 0}};
  EngineOptions options = WithLargeSteps(Options(1, 1));
  options.hf_overrides = R"({"num_hidden_layers": 2, "indexer_types": ["full", "shared"]})";
  options.max_model_len = 320;
  options.max_num_batched_tokens = kMaxExactRows + 4;
  EngineOptions on_cpu = options;
  on_cpu.device.kind = DeviceKind::kCpu;
  ScoredText expected;
  const std::vector<Completion> scored = Answers(on_cpu, scoring);
  for (const Logprobs& each : scored[0].prompt_logprobs) expected.logprobs.push_back(each.chosen.logprob);
  options.pipeline_parallel_size = options.tensor_parallel_size = options.decode_context_parallel_size = 2;
  const LogprobError error = expected.Compare(Answers(options, scoring)[0]);
  EXPECT_TRUE(error.IsWithin(kTargetLimit)) << error.Text();
}

TEST_F(MultiGpu, RanksShareTheirHostPages) {
  EngineOptions options = Options(2, 1);
  options.hf_overrides = R"({"num_hidden_layers": 1})";
  options.max_model_len = 128;
  options.num_gpu_blocks_override = 2;
  options.enable_prefix_caching = true;
  options.kv_offloading_bytes = size_t{1} << 20;
  Engine engine(options);
  const std::vector<Request> requests = Requests(2, kPageTokens + 2, 2);
  const std::vector<Completion> expected = GenerateInTurn(engine, requests);
  ExpectSameResults(GenerateInTurn(engine, requests), expected);
  EXPECT_EQ(engine.Stats().host_hits, 2 * kPageTokens);
}

// Six requests with five drafts have 36 rows.
TEST_F(MultiGpu, DraftsChangeNoBitOfALargeStep) {
  const auto answers = [](int drafts) {
    EngineOptions options = Options(2, 1, drafts);
    options.max_num_seqs = 6;
    options.max_num_batched_tokens = 36;
    return Answers(options, Requests(6, 2, 2));
  };
  Install({.link_bytes_per_second = 1e9});
  ExpectSameResults(answers(5), answers(0));
}

TEST_F(MultiGpu, BrokenPeerAccessIsAvoidedByNcclToo) {
  const std::vector<Completion>& expected = AnswersOfTwoRanks();
  Install({.peers = Peers::kDropWrites});
  ExpectSameResults(Answers(Options(2, 2)), expected);
  EngineOptions through_nccl = Options(2, 1);
  through_nccl.disable_custom_all_reduce = true;
  for (const bool eager : {false, true}) {
    through_nccl.enforce_eager = eager;
    Engine engine(through_nccl);
    const emulator::Counts ready = ReadCounts();
    EXPECT_EQ(Generate(engine, Requests(1, 5, 2))[0].tokens.size(), 2);
    EXPECT_GT(ReadCounts().nccl_calls, ready.nccl_calls);
    EXPECT_EQ(ReadCounts().allocations, ready.allocations);
  }
}

TEST_F(MultiGpu, AFaultyNcclIsLeftOut) {
  const std::vector<Completion>& expected = AnswersOfTwoRanks();
  for (const NcclState nccl : {NcclState::kFailsToStart, NcclState::kHangs}) {
    Install({.nccl = nccl});
    ExpectSameResults(Answers(Options(2, 1)), expected);
  }
}

TEST_F(MultiGpu, AFullStepHasRunBeforeItIsReady) {
  const auto bytes_to_start = [](int rows) {
    Install({});
    EngineOptions options = Options(2, 1);
    options.max_num_batched_tokens = rows;
    Engine engine(options);
    const emulator::Counts ready = ReadCounts();
    EXPECT_EQ(engine.Stats().generation_tokens, 0);
    Generate(engine, Requests(1, 3, 2));
    EXPECT_EQ(ReadCounts().allocations, ready.allocations);
    return ready.link_bytes;
  };
  // Each of two ranks sends a row of 512 bytes in each of four all-reduces.
  EXPECT_GE(bytes_to_start(24) - bytes_to_start(8), 16 * 2 * 4 * 512);
}

// A row's all-reduces take about 2 s of the 150 that a step may take, so a step holds one page and not two.
TEST_F(MultiGpu, ChunksShrinkOnASlowLink) {
  Install({.nccl = NcclState::kFailsToStart, .link_bytes_per_second = 1000});
  EngineOptions options = Options(2, 1);
  options.hf_overrides = R"({"num_hidden_layers": 1})";
  options.max_model_len = options.max_num_batched_tokens = 128;
  Engine engine(options);
  // The first has its token when the step that holds its prompt ends.
  int64_t tokens_by_then = 0;
  Generate(engine, Requests(2, 40, 1), [&](size_t index, const Completion&, const auto&) {
    if (index == 0) tokens_by_then = engine.Stats().generation_tokens;
  });
  EXPECT_EQ(tokens_by_then, 1);
}

// In multiples of the data, for each rank and collective. LL packets are half data.
TEST_F(MultiGpu, ASlowLinkTakesTheWaysThatSendLeast) {
  const auto traffic = [](double bytes_per_second) {
    Install({.link_bytes_per_second = bytes_per_second});
    const Ranks ranks = OpenRanks(Options(1, emulator::kGpus));
    std::vector<Device*> devices(ranks.devices.size());
    std::ranges::transform(ranks.devices, devices.begin(), [](const auto& device) { return device.get(); });
    const GroupOptions options{.rows = 8, .width = 1024, .check_timeout = std::chrono::minutes(1)};
    const Group group = ConnectGroup(devices, options);
    GroupTester tester(devices, options, options.rows);
    std::vector<double> multiples;
    for (const Collective collective : {Collective::kAllReduce, Collective::kAllGather, Collective::kBroadcast}) {
      const int64_t before = ReadCounts().link_bytes;
      tester.Run(group, collective, options.rows);
      multiples.push_back(static_cast<double>(ReadCounts().link_bytes - before) / GroupTester::kRounds /
                          GroupTester::kLaunches / emulator::kGpus / static_cast<double>(tester.Bytes(options.rows)));
    }
    return multiples;
  };
  EXPECT_THAT(traffic(400e9), testing::ElementsAre(14, 1.75, 3.5));
  EXPECT_THAT(traffic(0.1e9), testing::ElementsAre(3.5, 0.875, 1));
}

TEST_F(MultiGpu, OnlyFastLinksDivideAttentionByRows) {
  const auto has_fast_links = [](const emulator::Machine& machine) {
    Install(machine);
    const Ranks ranks = OpenRanks(Options(1, 2));
    const Group group =
        ConnectGroup(std::array{ranks.devices[0].get(), ranks.devices[1].get()},
                     {.fast_link_rate = 0.2e9, .width = 1024, .check_timeout = std::chrono::minutes(1)});
    EXPECT_EQ(group[0]->HasFastLinks(), group[1]->HasFastLinks());
    return group[0]->HasFastLinks();
  };
  EXPECT_TRUE(has_fast_links({.link_bytes_per_second = 400e9}));
  EXPECT_FALSE(has_fast_links({.link_bytes_per_second = 0.1e9}));
}

TEST_F(MultiGpu, TheDoctorNamesWhatIsWrong) {
  const auto complaints = [](const emulator::Machine& machine) {
    Install(machine);
    const Ranks ranks = OpenRanks(Options(1, 2));
    std::string found;
    int all_reduces = 0;
    CheckLinks(std::array{NamedGpu{0, ranks.devices[0].get()}, NamedGpu{1, ranks.devices[1].get()}}, 64,
               [&](const Finding& finding) {
                 all_reduces += finding.name.starts_with("all-reduce") ? 1 : 0;
                 if (finding.status != Finding::Status::kOk)
                   found += fmt::format("{}: {}\n", finding.name, finding.advice);
               });
    EXPECT_EQ(all_reduces, machine.peers == Peers::kWork ? 5 : 3);
    return found;
  };
  using testing::MatchesRegex;
  EXPECT_EQ(complaints({}), "");
  EXPECT_THAT(complaints({.peers = Peers::kDropWrites}), MatchesRegex("peer access: Turn off PCIe ACS[^\n]*\n"));
  EXPECT_THAT(complaints({.peers = Peers::kAbsent}), MatchesRegex("peer access: Prefer -pp[^\n]*\n"));
  EXPECT_THAT(complaints({.nccl = NcclState::kFailsToStart}), MatchesRegex("all-reduce[^\n]*NCCL_DEBUG[^\n]*\n"));
  EXPECT_THAT(complaints({.link_bytes_per_second = 1e9}), MatchesRegex("(links of GPU .: [^\n]*PCIe[^\n]*\n){2}"));
}

TEST_F(MultiGpu, WaitsYieldTheCore) {
  Answers(Options(1, 1), Requests(1, 2, 2));
  EXPECT_EQ(ReadCounts().busy_polls, 0);
}

TEST_F(MultiGpu, EachRankStaysOnItsGpusNumaNode) {
  cpu_set_t mask;
  sched_getaffinity(0, sizeof mask, &mask);
  std::vector<int> nodes[2];
  for (int core = 0, count = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &mask)) nodes[count++ % 2].push_back(core);
  }
  if (nodes[1].empty()) GTEST_SKIP() << "two nodes need two cores";

  // The GPUs' addresses lead here from sysfs, by a path that has no upper case.
  const TempFolder folder;
  const int descriptor = open(folder.path().c_str(), O_PATH);
  emulator::Machine machine;
  for (const int node : {0, 1, 1, 0}) {
    create_directory(folder.path() / std::to_string(node));
    folder.Write(fmt::format("{}/local_cpulist", node), fmt::format("{}\n", fmt::join(nodes[node], ",")));
    machine.bus_ids.push_back(fmt::format("/proc/self/fd/{}/{}", descriptor, node));
  }
  for (const int stages : {1, 2}) {
    Install(machine);
    Answers(Options(2, stages), Requests(1, 2, 2));
    for (int gpu = 0; gpu < 2 * stages; ++gpu) EXPECT_EQ(emulator::CoresUsedFor(gpu), nodes[(gpu + 1) / 2 % 2]) << gpu;
  }
  close(descriptor);
}

}  // namespace
}  // namespace winnow::test
