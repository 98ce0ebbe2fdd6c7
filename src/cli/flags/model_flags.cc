#include "cli/flags/model_flags.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>

#include "base/environment.h"
#include "base/error.h"
#include "base/log.h"
#include "cli/flags/compilation_config.h"
#include "cli/flags/kv_cache_flags.h"
#include "cli/flags/protocol_flags.h"
#include "cli/flags/speculative_config.h"
#include "cli/flags/values.h"
#include "cli/flags/vllm_flags.h"
#include "comm/communicator.h"
#include "engine/capacity.h"

namespace winnow {
namespace {

using Text = const std::string&;

// "8.6" is 86.
int ParseCapability(Text text) {
  const size_t dot = text.find('.');
  if (dot == std::string::npos) throw Error("must be a compute capability such as 8.0, not '{}'", text);
  return ParseInt(text.substr(0, dot), 1, 99) * 10 + ParseInt(text.substr(dot + 1), 0, 9);
}

void RequireOneRank(Text size) {
  if (ParseInt(size, 1) > 1) throw Error("{} is not supported: only 1 is", size);
}

void DeclareOffload(const Flags& flags, OffloadOptions& options) {
  flags.Value("--cpu-offload-gb", "GIB",
              "Routed experts of each GPU to keep in host memory, or auto to fit the model and caches (0)",
              [&](Text value) {
                options.automatic = value == "auto";
                options.bytes = options.automatic ? 0 : ParseGibibytes(value);
              });
  flags.Value("--expert-cache-gb", "GIB", "Of each GPU, to cache those experts (most of what is spare)",
              [&](Text value) { options.cache_bytes = ParseGibibytes(value); });
}

void DeclareSource(const Flags& flags, ModelSource& source) {
  const auto set_model = [&source](Text name) {
    if (!source.model.empty()) throw Error("is given twice: '{}' and '{}'", source.model, name);
    source.model = name;
  };
  flags.Positional("MODEL", "A folder in Hugging Face's layout, or a hub id", set_model);
  flags.Value("--model", "MODEL", "Another way to give MODEL", set_model);
  flags.Value("--revision", "REVISION", "A hub id's branch, tag or commit (main)",
              [&](Text value) { source.revision = value; });
  flags.Value("--download-dir", "FOLDER", "Keep hub models here (Hugging Face's cache)",
              [&](Text value) { source.download_dir = value; });
}

void DeclareWeights(const Flags& flags, EngineOptions& options) {
  flags.Value("--load-format", "FORMAT", "auto, safetensors, or dummy for random weights from config.json alone",
              [&](Text value) {
                options.dummy_weights = ParseChoice(value, {"dummy", "auto", "safetensors", "hf", "fastsafetensors",
                                                            "runai_streamer", "instanttensor"}) == 0;
              });
  flags.Value("--hf-overrides", "JSON", R"(Replace keys of config.json: {"num_hidden_layers":4})",
              [&](Text value) { options.hf_overrides = value; });
  flags.Value("--dtype", "TYPE", "Of activations: auto or bfloat16",
              [](Text value) { ParseChoice(value, {"auto", "bfloat16"}); });
  flags.Value("--seed", "N", "Makes requests without a seed repeat from run to run",
              [&](Text value) { options.seed = ParseUnsigned(value); });
}

void DeclareDevice(const Flags& flags, EngineOptions& engine) {
  DeviceOptions& options = engine.device;
  flags.Value("--device", "KIND", "auto, cpu or cuda. auto takes a GPU if there is one", [&](Text value) {
    constexpr std::array kKinds = {DeviceKind::kAuto, DeviceKind::kCpu, DeviceKind::kCuda};
    options.kind = kKinds.at(ParseChoice(value, {"auto", "cpu", "cuda"}));
  });
  flags.Value("--cuda-capability", "X.Y,...", "Choose kernels as on that older GPU. A list has one for each GPU",
              [&](Text value) {
                if (value.find(',') == std::string::npos) {
                  options.cuda_capability = ParseCapability(value);
                  return;
                }
                for (const std::string_view each : SplitList(value)) {
                  engine.cuda_capabilities.push_back(ParseCapability(std::string(each)));
                }
              });
  flags.Value("--threads", "N", "CPU threads of each rank (the ranks divide the cores)",
              [&](Text value) { options.threads = ParseInt(value, 1, 1024); });
}

void DeclareOneStage(const Flags& flags, DeviceOptions& options) {
  flags.Value("--pipeline-parallel-size", "1", "Also -pp. Only 1 is supported", RequireOneRank);
  flags.Value("--device-ids", "ID", "The GPU to use (0)", [&](Text value) {
    if (value.find(',') != std::string::npos) throw Error("{} is not supported: a step is timed on one device", value);
    options.gpu = ParseInt(value, 0);
  });
}

void DeclareTensorRanks(const Flags& flags, EngineOptions& options, const char* help) {
  flags.Value("--tensor-parallel-size", "N", help,
              [&](Text value) { options.tensor_parallel_size = ParseInt(value, 1, 1024); });
  flags.Value("--decode-context-parallel-size", "N", "Also -dcp. Of those ranks, so many divide each KV cache (1)",
              [&](Text value) { options.decode_context_parallel_size = ParseInt(value, 1, 1024); });
}

// vLLM's ranks then each keep their own requests' caches, and share the experts. Flags are read in the order of their
// declarations, so this must follow those that it scales.
void DeclareDataParallel(const Flags& flags, EngineOptions& options) {
  flags.Value("--data-parallel-size", "N", "Also -dp. Served as N times the -tp, the -dcp and --max-num-seqs (1)",
              [&](Text value) {
                const int replicas = ParseInt(value, 1, 1024);
                if (replicas == 1) return;
                const int ranks = options.tensor_parallel_size *= replicas;
                if (ranks > kMaxGroupRanks) {
                  throw Error("{} would be served as -tp {}, but the most is {}. Use -pp, or run several servers",
                              replicas, ranks, kMaxGroupRanks);
                }
                options.decode_context_parallel_size *= replicas;
                std::optional<int>& seqs = options.max_num_seqs;
                if (seqs) seqs = static_cast<int>(std::min<int64_t>(int64_t{*seqs} * replicas, Capacity::kMaxSize));
                LogInfo("-dp {} is served as -tp {} -dcp {}{}, which divides the experts and the KV cache as many ways",
                        replicas, ranks, options.decode_context_parallel_size,
                        seqs ? fmt::format(" --max-num-seqs {}", *seqs) : "");
              });
}

void DeclarePipeline(const Flags& flags, EngineOptions& options) {
  DeclareTensorRanks(flags, options, "Also -tp. Ranks that share the work of each layer (1)");
  flags.Switch("--disable-custom-all-reduce", "Use NCCL for small all-reduces too", options.disable_custom_all_reduce);
  flags.Value("--pipeline-parallel-size", "N", "Also -pp. Stages, each on GPUs of its own (1)",
              [&](Text value) { options.pipeline_parallel_size = ParseInt(value, 1, 1024); });
  flags.Value("--device-ids", "ID,...", "The GPU of each rank, which may repeat (0,1,...)", [&](Text value) {
    for (const std::string_view id : SplitList(value)) options.device_ids.push_back(ParseInt(id, 0));
  });
  flags.Value("--stall-timeout", "SECONDS",
              fmt::format("Fail if a rank holds up a step for so long ({}, or {} if the CPU computes)",
                          EngineOptions::kGpuStallTimeout.count(), EngineOptions::kCpuStallTimeout.count()),
              [&](Text value) { options.stall_timeout = std::chrono::seconds(ParseInt(value, 1)); });
}

void DeclareStep(const Flags& flags, ModelSource& source, EngineOptions& options) {
  flags.Value("--speculative-config", "JSON", R"(Draft with MTP: {"method":"mtp","num_speculative_tokens":3})",
              [&](Text value) { ParseSpeculativeConfig(value, source, options); });
  flags.Value("--max-model-len", "SIZE", "Prompt plus output, or auto for as much as fits (auto)", [&](Text value) {
    if (value != "auto" && value != "-1") options.max_model_len = ParseCount(value);
  });
  flags.Value("--max-num-batched-tokens", "SIZE", "Tokens in one step (by device)",
              [&](Text value) { options.max_num_batched_tokens = ParseCount(value); });
  flags.Value("--kv-cache-dtype", "TYPE", "auto, bfloat16, or fp8 (also fp8_e4m3, fp8_ds_mla) (auto)", [&](Text value) {
    using enum CacheFormat;
    constexpr std::optional<CacheFormat> kFormats[] = {std::nullopt, kBf16, kFp8, kFp8, kFp8};
    options.kv_cache_dtype = kFormats[ParseChoice(value, {"auto", "bfloat16", "fp8", "fp8_e4m3", "fp8_ds_mla"})];
  });
  flags.Value("--activation-dtype", "TYPE", "bfloat16, or auto for prefill in the checkpoint's FP8 or FP4 (auto)",
              [&](Text value) { options.bf16_activations = ParseChoice(value, {"auto", "bfloat16"}) == 1; });
  flags.Switch("--enforce-eager", "Launch kernels one by one, without CUDA graphs", options.enforce_eager);
  if (Variable("VLLM_USE_BREAKABLE_CUDAGRAPH") == "0") options.cudagraph_mode = GraphMode::kFullDecodeOnly;
  flags.Value("--compilation-config", "JSON",
              R"(Also -cc. Which steps run from graphs: {"cudagraph_mode":"PIECEWISE"})",
              [&](Text value) { ParseCompilationConfig(value, options); });
}

void DeclareCapacity(const Flags& flags, EngineOptions& options) {
  flags.Value("--max-num-seqs", "SIZE", "Requests that run at once (by device)",
              [&](Text value) { options.max_num_seqs = ParseCount(value); });
  flags.Value("--max-logprobs", "N", fmt::format("Alternatives that a request may ask for ({})", options.max_logprobs),
              [&](Text value) { options.max_logprobs = ParseInt(value, 0); });
}

void DeclareScheduling(const Flags& flags, SchedulingOptions& options) {
  flags.Value("--scheduling-policy", "POLICY", "fcfs, or priority to serve requests by their priority field (fcfs)",
              [&](Text value) {
                constexpr std::array kPolicies = {SchedulingPolicy::kFcfs, SchedulingPolicy::kPriority};
                options.policy = kPolicies.at(ParseChoice(value, {"fcfs", "priority"}));
              });
  flags.Value("--long-prefill-token-threshold", "N", "The most of one prompt's tokens in a step, or 0 for no limit (0)",
              [&](Text value) { options.long_prefill_token_threshold = ParseInt(value, 0); });
}

void DeclareText(const Flags& flags, ModelSource& source, ServingOptions& options) {
  flags.Value("--tokenizer", "MODEL", "Take the tokenizer and chat template from this folder or hub id",
              [&](Text value) { source.tokenizer = value; });
  flags.Value("--tokenizer-revision", "REVISION", "Their branch, tag or commit (MODEL's, or main of another id)",
              [&](Text value) { source.tokenizer_revision = value; });
  flags.Switch("--skip-tokenizer-init", "Take token ids alone, and return no text", options.skip_tokenizer_init);
  flags.Value("--chat-template", "JINJA", "A file or a template, in place of the model's",
              [&](Text value) { options.chat_template = value; });
  flags.Value("--default-chat-template-kwargs", "JSON", R"(Template variables, such as {"enable_thinking":false})",
              [&](Text value) { options.default_chat_template_kwargs = value; });
  flags.Value("--generation-config", "SOURCE", "Sampling defaults: auto (the model's), vllm (neutral) or a folder",
              [&](Text value) { options.generation_config = value; });
  flags.Value("--override-generation-config", "JSON", R"(Sampling defaults over those: {"temperature":0.6})",
              [&](Text value) { options.override_generation_config = value; });
}

void DeclareHosts(const Flags& flags, ServerOptions& server) {
  constexpr int kMaxHosts = 1024;
  ClusterOptions& cluster = server.cluster;
  cluster.key = Variable(ClusterOptions::kKeyVariable);
  flags.Value("--nnodes", "N", "Hosts, which divide the stages of -pp equally (1)",
              [&](Text value) { cluster.hosts = ParseInt(value, 1, kMaxHosts); });
  flags.Value("--node-rank", "N", "This host's number (0)",
              [&](Text value) { cluster.host = ParseInt(value, 0, kMaxHosts - 1); });
  flags.Value("--master-addr", "ADDRESS", fmt::format("Where host 0 waits for the others ({})", cluster.address),
              [&](Text value) { cluster.address = value; });
  flags.Value("--master-port", "N", fmt::format("And on which port ({})", cluster.port),
              [&](Text value) { cluster.port = ParseInt(value, 1, 65535); });
  flags.Switch("--headless", "Serve no HTTP. For every host but the first", server.headless);
}

void DeclareTls(const Flags& flags, TlsOptions& tls) {
  const auto declare = [&](const char* name, const char* kind, const char* help, std::optional<std::string>& option) {
    flags.Value(name, kind, help, [&option](Text value) { option = value; });
  };
  declare("--ssl-certfile", "FILE", "Serve HTTPS with this certificate and its chain", tls.certfile);
  declare("--ssl-keyfile", "FILE", "Its key (in the same file)", tls.keyfile);
  declare("--ssl-ca-certs", "FILE", "The authorities by which to check clients' certificates", tls.ca_certs);
  flags.Value("--ssl-cert-reqs", "N", "A client's certificate is 0: ignored, 1: checked if given, 2: required (0)",
              [&](Text value) { tls.cert_reqs = ParseInt(value, 0, 2); });
  declare("--ssl-ciphers", "LIST", "For TLS 1.2, in OpenSSL's form", tls.ciphers);
}

void DeclareModel(const Flags& flags, ModelSource& source, EngineOptions& options) {
  DeclareSource(flags.Under("Model"), source);
  DeclareWeights(flags.Under("Model"), options);
  DeclareDevice(flags.Under("Device"), options);
  DeclareOffload(flags.Under("Device"), options.offload);
  DeclareStep(flags.Under("Engine"), source, options);
}

}  // namespace

void DeclareStepFlags(const Flags& flags, ModelSource& source, EngineOptions& options) {
  DeclareModel(flags, source, options);
  DeclareTensorRanks(flags.Under("Device"), options, "Also -tp. Time rank 0 of so many, without the wire (1)");
  DeclareOneStage(flags.Under("Device"), options.device);
  DeclareDataParallel(flags.Under("Device"), options);
}

void DeclareModelFlags(const Flags& flags, ModelSource& source, ServingOptions& options) {
  options.engine.layer_partition = Variable("VLLM_PP_LAYER_PARTITION");
  DeclareModel(flags, source, options.engine);
  DeclarePipeline(flags.Under("Device"), options.engine);
  DeclareCapacity(flags.Under("Engine"), options.engine);
  DeclareDataParallel(flags.Under("Device"), options.engine);
  DeclareKvCacheFlags(flags.Under("KV cache"), options.engine);
  DeclareScheduling(flags.Under("Engine"), options.engine.scheduling);
  DeclareText(flags.Under("Text"), source, options);
  DeclareOtherVllmFlags(flags);
}

void DeclareServerFlags(const Flags& flags, ServerOptions& server, ServingOptions& options) {
  const Flags listening = flags.Under("Server");
  server.host = Variable("WINNOW_HOST").value_or("127.0.0.1");
  listening.Value("--host", "ADDRESS", "Where to listen: 0.0.0.0 is everywhere ($WINNOW_HOST, or 127.0.0.1)",
                  [&](Text value) { server.host = value; });
  listening.Value("--port", "N", fmt::format("0 takes any free one ({})", server.port),
                  [&](Text value) { server.port = ParseInt(value, 0, 65535); });
  listening.List("--served-model-name", "NAME",
                 "Names that requests may use, or '*' for any; replies use the first (MODEL)",
                 options.served_model_names);
  DeclareProtocolFlags(flags, options);
  listening.Value("--shutdown-timeout", "SECONDS",
                  fmt::format("For open requests to finish after a signal ({})", server.shutdown_timeout.count()),
                  [&](Text value) { server.shutdown_timeout = std::chrono::seconds(ParseInt(value, 0)); });
  listening.Value("--idle-timeout", "SECONDS",
                  fmt::format("Hang up on a client that neither sends nor reads ({})", server.idle_timeout.count()),
                  [&](Text value) { server.idle_timeout = std::chrono::seconds(ParseInt(value, 1)); });
  listening.Value("--sse-keep-alive-interval", "SECONDS",
                  fmt::format("A stream is silent for at most so long; 0 sends nothing ({})",
                              server.sse_keep_alive_interval.count()),
                  [&](Text value) { server.sse_keep_alive_interval = std::chrono::seconds(ParseInt(value, 0)); });
  DeclareKvEventsFlag(flags.Under("KV cache"), server.host, options.engine);
  DeclareTls(flags.Under("TLS"), server.tls);
  DeclareHosts(flags.Under("Several hosts"), server);
}

}  // namespace winnow
