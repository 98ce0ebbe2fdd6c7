#include "cli/flags/vllm_flags.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/log.h"
#include "cli/flags/values.h"

namespace winnow {
namespace {

// Names are set apart by spaces. One that ends in = takes a value, and one that ends in * several. Values that
// follow the = are accepted, since they ask for what winnow does anyway.
struct Group {
  std::string_view names;
  const char* why;
};

constexpr Group kIdle[] = {
    {"trust-remote-code code-revision=", "No code from a model is ever run"},
    {"quantization=", "The checkpoint says how it is quantised, and is served as it is"},
    {"enable-chunked-prefill max-num-partial-prefills= max-long-partial-prefills=",
     "Prefill is always chunked, by --max-num-batched-tokens"},
    {"async-scheduling", "Steps are always queued ahead"},
    {"sparse-indexer-topk-backend= "
     "kernel-config= attention-backend= attention-config= moe-backend= linear-backend= all2all-backend= "
     "enable-flashinfer-autotune disable-cascade-attn model-impl= performance-mode=",
     "It chooses among vLLM's kernels"},
    {"optimization-level= max-cudagraph-capture-size= cudagraph-capture-sizes* max-seq-len-to-capture=",
     "Nothing is compiled at start-up, and the graphs' sizes follow from --max-num-seqs"},
    {"distributed-executor-backend= api-server-count= disable-frontend-multiprocessing",
     "There is one process on each host"},
    {"enable-expert-parallel", "Every rank holds a slice of every expert"},
    {"dcp-comm-backend= dcp-q-replicate cp-kv-cache-interleave-size= dcp-kv-cache-interleave-size=",
     "It tunes vLLM's -dcp"},
    {"ignore-patterns* pt-load-map-location= enable-ep-weight-filter shuffle-safetensors-files "
     "release-weight-page-cache safetensors-prefetch-block-size= safetensors-prefetch-num-threads= "
     "safetensors-load-strategy= model-loader-extra-config= max-parallel-loading-workers= use-tqdm-on-load",
     "It tunes vLLM's loader"},
    {"swap-space= disable-hybrid-kv-cache-manager prefix-caching-hash-algo=", "It tunes vLLM's cache"},
    {"structured-outputs-config= guided-decoding-backend=", "Grammars always run on XGrammar"},
    {"stream-interval=", "Each step is sent as it ends"},
    {"limit-mm-per-prompt= language-model-only skip-mm-profiling mm-encoder-tp-mode= mm-processor-cache-gb= "
     "mm-processor-cache-type=",
     "Prompts are only text"},
    {"disable-log-requests", "Requests' text is logged only with --enable-log-requests"},
    {"enable-log-outputs enable-log-deltas", "Replies are never logged"},
    {"log-config-file= log-error-stack", "It tunes Python's logging"},
    {"enable-server-load-tracking", "/load always answers"},
    {"disable-fastapi-docs enable-offline-docs h11-max-incomplete-event-size= h11-max-header-count=",
     "It tunes vLLM's web framework"},
};

constexpr Group kRefused[] = {
    {"enable-ssl-refresh", "Restart the server when its certificate changes"},
    {"uds=", "The server listens only on TCP"},
    {"data-parallel-size-local= data-parallel-hybrid-lb data-parallel-rank= data-parallel-start-rank= "
     "data-parallel-address= data-parallel-rpc-port=",
     "Run one server for each replica, behind a load balancer"},
    {"prefill-context-parallel-size=1 enable-eplb eplb-config=",
     "Ranks divide layers, heads and the KV cache, and nothing else"},
    {"kv-transfer-config= enable-sleep-mode", "The cache and the weights stay in this process"},
    {"kv-offloading-backend=native", "Evicted pages go only to host memory"},
    {"calculate-kv-scales", "An FP8 cache always finds each token's own scales"},
    {"enable-lora lora-modules* max-loras= max-lora-rank=", "Merge the adapter into the checkpoint"},
    {"logits-processors* middleware= tool-parser-plugin= reasoning-parser-plugin= tool-server=", "No Python is run"},
    {"trust-request-chat-template", "Only --chat-template replaces the template"},
    {"logprobs-mode=raw_logprobs", "Logprobs are always the model's own"},
    {"runner=auto|generate convert=auto|none", "Models only generate text"},
    {"config-format=auto|hf", "Only Hugging Face's config.json is read"},
    {"response-role=assistant", "Replies are always the assistant's"},
    {"rope-scaling= rope-theta=", "Put it in --hf-overrides"},
    {"hf-token=", "Set HF_TOKEN, which the list of processes does not show"},
    {"otlp-traces-endpoint= profiler-config= enable-per-request-metrics", "There are only the metrics"},
};

template <typename Declare>
void ForEachFlag(std::span<const Group> groups, Declare declare) {
  for (const Group& group : groups) {
    for (const std::string_view name : SplitList(group.names, ' ')) {
      const size_t end = std::min(name.find_first_of("=*"), name.size());
      const Arity arity = end == name.size() ? Arity::kSwitch : name[end] == '*' ? Arity::kList : Arity::kValue;
      declare(fmt::format("--{}", name.substr(0, end)), arity, name.substr(std::min(end + 1, name.size())), group.why);
    }
  }
}

}  // namespace

void DeclareOtherVllmFlags(const Flags& flags) {
  ForEachFlag(kIdle, [&](const std::string& name, Arity arity, std::string_view /*accepted*/, const char* why) {
    flags.Idle(name, arity, why);
  });
  ForEachFlag(kRefused, [&](const std::string& name, Arity arity, std::string_view accepted, const char* why) {
    accepted.empty() ? flags.Refuse(name, arity, why) : flags.RefuseUnless(name, SplitList(accepted, '|'), why);
  });
}

void LogIdleVariables() {
  constexpr std::string_view kRead[] = {"VLLM_API_KEY", "VLLM_LOGGING_LEVEL", "VLLM_LOG_STATS_INTERVAL",
                                        "VLLM_PP_LAYER_PARTITION", "VLLM_USE_BREAKABLE_CUDAGRAPH"};
  std::vector<std::string_view> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view name = SplitList(*entry, '=').front();
    if (name.starts_with("VLLM_") && std::ranges::count(kRead, name) == 0) names.push_back(name);
  }
  if (!names.empty()) LogInfo("These variables have no effect: {}", fmt::join(names, ", "));
}

}  // namespace winnow
