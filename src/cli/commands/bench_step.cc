#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <memory>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "cli/commands/commands.h"
#include "cli/flags/model_flags.h"
#include "cli/flags/values.h"
#include "engine/diagnostics/step_benchmark.h"

namespace winnow {
namespace {

std::pair<int, int> ParseLayers(const std::string& text) {
  const size_t colon = text.find(':');
  if (colon == std::string::npos) throw Error("must be a range such as 30:40, not '{}'", text);
  return {ParseInt(text.substr(0, colon), 0), ParseInt(text.substr(colon + 1), 0)};
}

void PrintJson(const StepTiming& timing) {
  Json line = {{"device", timing.device},
               {"ms_per_step", timing.ms_per_step},
               {"repeats_ms", timing.repeats_ms},
               {"spread_ms", timing.spread_ms},
               {"steps", timing.steps},
               {"floor_bytes", timing.floor_bytes},
               {"read_gb_per_s", timing.read_gb_per_s},
               {"distinct_experts", timing.distinct_experts},
               {"kernels_per_layer", timing.kernels_per_layer ? Json(*timing.kernels_per_layer) : Json()}};
  if (const auto& host = timing.host) {
    line.update({{"host_bytes", host->bytes},
                 {"host_gb_per_s", host->gb_per_s},
                 {"bus_gb_per_s", host->bus_gb_per_s},
                 {"bus_share", host->bus_share},
                 {"expert_hit_rate", host->hit_rate},
                 {"expert_threads", host->threads}});
  }
  fmt::print("{}\n", DumpJson(line));
}

void PrintStepTiming(const StepTiming& timing) {
  const double floor_mb = static_cast<double>(timing.floor_bytes) / 1e6;
  const double floor_ms = floor_mb / timing.read_gb_per_s;
  fmt::print("Device    {}\n", timing.device);
  fmt::print("Step      {:.3f} ms (medians of {} steps: {:.3f})\n", timing.ms_per_step, timing.steps,
             fmt::join(timing.repeats_ms, ", "));
  fmt::print("Floor     {:.3f} ms, {:.0f}% of the step: {:.1f} MB at {:.0f} GB/s\n", floor_ms,
             100 * floor_ms / timing.ms_per_step, floor_mb, timing.read_gb_per_s);
  if (const auto& host = timing.host) {
    const double host_mb = static_cast<double>(host->bytes) / 1e6;
    const double host_ms = host_mb / host->gb_per_s;
    fmt::print("Host      {:.3f} ms, {:.0f}% of the step: {:.1f} MB at {:.0f} GB/s, by {} threads and the bus\n",
               host_ms, 100 * host_ms / timing.ms_per_step, host_mb, host->gb_per_s, host->threads);
    fmt::print("Bus       {:.0f}% of those bytes; alone it brings {:.0f} GB/s\n", 100 * host->bus_share,
               host->bus_gb_per_s);
    fmt::print("Hits      {:.0f}% of offloaded experts\n", 100 * host->hit_rate);
  }
  if (timing.distinct_experts > 0) fmt::print("Experts   {:.1f} distinct a layer\n", timing.distinct_experts);
  if (timing.kernels_per_layer) fmt::print("Kernels   {:.1f} a layer\n", *timing.kernels_per_layer);
}

class BenchStep : public Command {
 public:
  void Declare(const Flags& flags) override {
    using Text = const std::string&;
    flags.Value("--layers", "A:B", "Layers A to B-1, as one pipeline stage (all)",
                [this](Text value) { step_.layers = ParseLayers(value); });
    flags.Value("--context", "SIZE", fmt::format("Cached tokens a sequence ({})", step_.context),
                [this](Text value) { step_.context = ParseCount(value); });
    flags.Value("--batch", "N", "Sequences (1)", [this](Text value) { step_.batch = ParseCount(value); });
    flags.Value("--rows", "N", "Rows a sequence (1)", [this](Text value) { step_.rows = ParseCount(value); });
    flags.Switch("--prefill", "Time the prefill of --context tokens instead", step_.prefill);
    flags.Value("--steps", "N", "Steps in each repeat (50, or 3 of prefill)",
                [this](Text value) { step_.steps = ParseCount(value); });
    Sampling& sampling = step_.sampling;
    flags.Value("--temperature", "N", "Of the sampling (0)",
                [&](Text value) { sampling.temperature = static_cast<float>(ParseNumber(value)); });
    flags.Value("--top-p", "N", "(1)", [&](Text value) { sampling.top_p = static_cast<float>(ParseNumber(value)); });
    flags.Value("--top-k", "N", "(0, for no limit)", [&](Text value) { sampling.top_k = ParseInt(value, 0); });
    flags.Switch("--json", "Print one line of JSON", json_);
    DeclareStepFlags(flags, source_, options_);
  }

  void Run() override {
    source_.Locate(options_);
    (json_ ? PrintJson : PrintStepTiming)(BenchmarkStep(options_, step_));
  }

 private:
  ModelSource source_;
  EngineOptions options_;
  TimedStep step_;
  bool json_ = false;
};

}  // namespace

CommandEntry BenchStepCommand() {
  return {"step", "Time one step of the code that serves requests", std::make_shared<BenchStep>()};
}

}  // namespace winnow
