#include "cli/flags/kv_cache_flags.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "cli/flags/values.h"

namespace winnow {
namespace {

using Text = const std::string&;

constexpr auto kEventKeys =
    std::to_array<std::string_view>({"enable_kv_cache_events", "publisher", "endpoint", "replay_endpoint",
                                     "buffer_steps", "hwm", "max_queue_size", "topic"});

std::optional<PublisherOptions> ParseKvEventsConfig(Text json, Text host) {
  const Json config = ParseJsonObject(json, "the value");
  for (const auto& item : config.items()) {
    if (std::ranges::count(kEventKeys, item.key()) > 0) continue;
    throw FieldError(item.key(), "the key {} is not supported. The keys are {}", item.key(),
                     fmt::join(kEventKeys, ", "));
  }
  const JsonObject fields(config);
  if (fields.Find("max_queue_size") != nullptr) {
    LogInfo("max_queue_size in --kv-events-config has no effect. Events never wait for a subscriber");
  }
  // Events hold users' text, so by default they go no further than the server's replies do.
  const std::optional<std::string> endpoint = fields.Find<std::string>("endpoint");
  const bool is_public = host == "0.0.0.0" || host == "::";
  PublisherOptions options{.endpoint = endpoint.value_or(is_public ? "tcp://*:5557" : "tcp://127.0.0.1:5557"),
                           .listens = !endpoint,
                           .replay_endpoint = fields.Find<std::string>("replay_endpoint"),
                           .topic = fields.Find<std::string>("topic").value_or("")};
  options.buffer_steps = fields.FindInt("buffer_steps", 0, 1 << 24).value_or(options.buffer_steps);
  options.hwm = fields.FindInt("hwm", 0).value_or(options.hwm);
  const bool publishes = fields.OneOf("publisher", {"zmq", "null"}) != "null";
  if (fields.Find<bool>("enable_kv_cache_events").value_or(false) && publishes) return options;
  LogInfo("--kv-events-config has no effect unless enable_kv_cache_events is true and the publisher is zmq");
  return std::nullopt;
}

}  // namespace

void DeclareKvCacheFlags(const Flags& flags, EngineOptions& options) {
  flags.Value("--gpu-memory-utilization", "SHARE",
              fmt::format("Of the GPU's memory, for everything ({})", options.gpu_memory_utilization), [&](Text value) {
                const double share = ParseNumber(value);
                if (share <= 0 || share > 1) throw Error("must be above 0 and at most 1, not {}", value);
                options.gpu_memory_utilization = share;
              });
  flags.Value("--kv-cache-memory-bytes", "SIZE", "The cache's size, in place of that share",
              [&](Text value) { options.kv_cache_memory_bytes = ParseBytes(value); });
  flags.Value("--num-gpu-blocks-override", "N", "The cache's size in blocks, in place of both",
              [&](Text value) { options.num_gpu_blocks_override = ParseCount(value); });
  flags.Value("--block-size", "N", fmt::format("Tokens in one of those blocks ({})", options.block_size),
              [&](Text value) {
                options.block_size = ParseCount(value);
                if (options.block_size == kPageTokens) return;
                LogInfo("--block-size is only the unit of --num-gpu-blocks-override. A page always holds {} tokens",
                        kPageTokens);
              });
  flags.Switch("--enable-prefix-caching", "Reuse the cache of prompts that start alike (on)",
               options.enable_prefix_caching);
  flags.Value("--num-state-snapshots", "N", "Of a recurrent model, for prefix caching (by the memory that is left)",
              [&](Text value) { options.num_state_snapshots = ParseCount(value); });
  flags.Value("--kv-offloading-size", "GIB", "Host memory for the pages that the cache evicts, over all ranks (0)",
              [&](Text value) { options.kv_offloading_bytes = ParseGibibytes(value); });
}

void DeclareKvEventsFlag(const Flags& flags, const std::string& host, EngineOptions& options) {
  flags.Value("--kv-events-config", "JSON", R"(Tell routers what is cached: {"enable_kv_cache_events":true})",
              [&](Text value) { options.kv_events = ParseKvEventsConfig(value, host); });
}

}  // namespace winnow
