// Times the host's work for one decode step of many sequences: planning it, packing it, and taking in its results. The
// device is left out, and accepts every draft.
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <numeric>
#include <optional>
#include <vector>

#include "engine/executor/step_tables.h"
#include "engine/scheduler/scheduler.h"

namespace winnow {
namespace {

constexpr int kVocabulary = 154'880;
constexpr int kPromptTokens = 8192;
constexpr int kSteps = 1000;
constexpr int kContext = 32'768;

// Of each step that only decodes, in order of time.
std::vector<double> TimeSteps(int sequences, int drafts) {
  const Capacity capacity{.slots = sequences,
                          .rows = kPromptTokens * sequences,
                          .context = kContext,
                          .pages = CeilDiv(kContext, kPageTokens) * sequences,
                          .chain = 1 + drafts,
                          .drafts = drafts,
                          .prefix_caching = true};
  const EngineInfo info{.vocabulary = kVocabulary, .max_model_len = kContext, .num_speculative_tokens = drafts};
  Scheduler scheduler(capacity);
  for (int id = 0; id < sequences; ++id) {
    Request request{.prompt = std::vector<int32_t>(kPromptTokens - id % kPageTokens)};
    std::iota(request.prompt.begin(), request.prompt.end(), id);
    scheduler.Add(id, Sequence(std::move(request), info, 0));
  }

  std::vector<double> microseconds;
  std::vector<std::byte> inputs;
  std::vector<std::byte> outputs;  // Every token and every draft is 0.
  while (microseconds.size() < kSteps) {
    const auto start = std::chrono::steady_clock::now();
    const Step step = scheduler.Plan().value();
    const StepSize size = StepSize::Of(step);
    inputs.resize(StepInputs(nullptr, size).bytes);
    StepInputs(inputs.data(), size).Write(step, size);
    outputs.assign(StepOutputs(nullptr, size, capacity).bytes, {});
    const StepOutputs results(outputs.data(), size, capacity);
    std::fill_n(results.emitted, size.runs, step.entries.front().samples);
    scheduler.Finish(step, results.Read(step));
    scheduler.Stats();
    scheduler.TakeDeliveries();
    const std::chrono::duration<double, std::micro> taken = std::chrono::steady_clock::now() - start;
    if (step.IsDecodeOnly()) microseconds.push_back(taken.count());
  }
  std::ranges::sort(microseconds);
  return microseconds;
}

}  // namespace
}  // namespace winnow

int main() {
  for (const int sequences : {1, 256, 1024}) {
    for (const int drafts : {0, 3}) {
      const std::vector<double> times = winnow::TimeSteps(sequences, drafts);
      fmt::print("{:4} sequences, {} drafts: median {:6.1f} us, 99th percentile {:6.1f} us\n", sequences, drafts,
                 times[times.size() / 2], times[times.size() * 99 / 100]);
    }
  }
}
