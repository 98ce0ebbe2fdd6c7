#include "cli/flags/kv_cache_flags.h"

#include <string>

#include "base/error.h"
#include "base/log.h"
#include "cli/flags/values.h"

namespace winnow {

void DeclareKvCacheFlags(const Flags& flags, EngineOptions& options) {
  using Text = const std::string&;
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
}

}  // namespace winnow
