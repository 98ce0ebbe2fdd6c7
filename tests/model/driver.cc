// Gives the Python tests a checkpoint's draft logprobs, which no route of the server shows, beside its own.
//
// Standard input has {"model", "device", "capability", "ranks", "dcp", "cache", "activations", "overrides", "runs"}, of
// which each is {"ids", "chunk"}. Standard output gets [{"logprobs", "draft_logprobs"}], one for each run, and the log
// names the kernels that ran.

#include <algorithm>
#include <exception>
#include <future>
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "model/runner.h"

namespace winnow::test {
namespace {

using Json = nlohmann::json;

DeviceOptions ReadDevice(const Json& job) {
  DeviceOptions options{.kind = job.at("device") == "cpu" ? DeviceKind::kCpu : DeviceKind::kAuto};
  if (job.at("device") == "cuda") options.kind = DeviceKind::kCuda;
  if (!job.at("capability").is_null()) options.cuda_capability = job.at("capability");
  if (job.at("ranks") > 1) options.threads = 1;
  return options;
}

Json ScoreRuns(const Json& job) {
  const Checkpoint checkpoint(job.at("model").get<std::string>(), LoadFormat::kSafetensors, job.at("overrides").dump());
  const int ranks = job.at("ranks");
  RunOptions options{.chunk = 1, .cache_format = job.at("cache") == "fp8" ? CacheFormat::kFp8 : CacheFormat::kBf16};
  options.bf16_activations = job.at("activations") == "bfloat16";
  int longest = 0;
  for (const Json& run : job.at("runs")) {
    options.chunk = std::max<int>(options.chunk, run.at("chunk"));
    longest = std::max(longest, static_cast<int>(run.at("ids").size()));
  }

  if (ranks > 1) ExpectSharedGpus();
  std::vector<std::unique_ptr<Device>> owned;
  std::vector<Device*> devices(ranks);
  for (Device*& device : devices) device = owned.emplace_back(OpenDevice(ReadDevice(job))).get();
  const Group group =
      ranks > 1 ? ConnectGroup(devices, {.timeout = std::chrono::seconds(job.at("device") == "cuda" ? 20 : 600),
                                         .subgroup_ranks = job.at("dcp"),
                                         .shared_gpus = true,
                                         .fast_link_rate = 0})
                : Group(1);

  // On a shared GPU, no rank may allocate or free memory while another waits for it.
  const auto on_each_rank = [&](const auto& work) {
    std::vector<std::future<void>> tasks(ranks);
    for (int rank = 0; rank < ranks; ++rank) tasks[rank] = std::async(std::launch::async, work, rank);
    for (std::future<void>& task : tasks) task.get();
  };
  std::vector<std::optional<Scorer>> scorers(ranks);
  on_each_rank([&](int rank) {
    RunOptions own = options;
    own.shard = {rank, ranks, job.at("dcp")};
    scorers[rank].emplace(*devices[rank], checkpoint, longest, own, group[rank].get());
  });

  Json results = Json::array();
  for (const Json& run : job.at("runs")) {
    std::vector<Scores> scores(ranks);
    on_each_rank([&](int rank) { scores[rank] = scorers[rank]->Score(run.at("ids"), run.at("chunk")); });
    if (ranks > 1) group.front()->ThrowIfBroken();
    if (!std::equal(scores.begin() + 1, scores.end(), scores.begin())) throw Error("the ranks' scores differ");
    results.push_back({{"logprobs", scores[0].target}, {"draft_logprobs", scores[0].drafts}});
  }
  return results;
}

}  // namespace
}  // namespace winnow::test

int main() try {
  winnow::SetLogLevel(winnow::LogLevel::kDebug);
  std::cout << winnow::test::ScoreRuns(nlohmann::json::parse(std::cin));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
