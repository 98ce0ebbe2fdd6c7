#include "cli/flags/protocol_flags.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "base/environment.h"
#include "cli/flags/values.h"
#include "text/jinja/strings.h"
#include "text/reply/parser.h"

namespace winnow {
namespace {

using Text = const std::string&;

void DeclarePrompt(const Flags& flags, ChatOptions& options) {
  flags.Value("--tokenizer-mode", "MODE", "auto, hf, or deepseek_v32 for its encoder in place of a template (auto)",
              [&](Text value) {
                options.tokenizer_mode = static_cast<TokenizerMode>(ParseChoice(value, {"auto", "hf", "deepseek_v32"}));
              });
  flags.Value("--chat-template-content-format", "FORMAT",
              "Text parts reach it as one string, or as openai's list (auto)", [&](Text value) {
                constexpr std::optional<bool> kAsParts[] = {std::nullopt, false, true};
                options.content_as_parts = kAsParts[ParseChoice(value, {"auto", "string", "openai"})];
              });
  flags.Switch("--trust-control-tokens", "Take strings such as <|user|> from users and tools for tokens, as vLLM does",
               options.trust_control_tokens);
  flags.Switch("--exclude-tools-when-tool-choice-none", "Leave tools that may not be called out of the prompt",
               options.exclude_tools_when_tool_choice_none);
}

void DeclareReply(const Flags& flags, ChatOptions& options) {
  flags.Value(
      "--reasoning-parser", "NAME", "glm45, deepseek_v3, deepseek_r1, qwen3 or none (the model's)", [&](Text value) {
        options.parse_reasoning = ParseChoice(value, {"none", "glm45", "deepseek_v3", "deepseek_r1", "qwen3"}) != 0;
      });
  flags.Value(
      "--tool-call-parser", "NAME", "glm45, glm47, deepseek_v32, hermes or none (the model's)", [&](Text value) {
        constexpr CallFormat kFormats[] = {{}, kGlmCalls, kGlmCalls, kDsmlCalls, kJsonCalls};
        options.call_format = kFormats[ParseChoice(value, {"none", "glm45", "glm47", "deepseek_v32", "hermes"})];
      });
  flags.Switch("--enable-auto-tool-choice", "Let the model call tools (on)", options.enable_auto_tool_choice);
}

std::vector<std::string> ParseStrings(Text text) {
  const Json list = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!list.is_array() || !std::ranges::all_of(list, &Json::is_string)) {
    throw Error(R"(must be a JSON list of strings, such as ["*"], not '{}')", text);
  }
  return list.get<std::vector<std::string>>();
}

void DeclareAccess(const Flags& flags, ApiOptions& options) {
  if (const auto key = VariableEvenIfEmpty("VLLM_API_KEY")) options.api_keys = {*key};
  flags.List("--api-key", "KEY", "All but the page, /health, /ping and /metrics need one ($VLLM_API_KEY)",
             options.api_keys);
  const auto list = [&](const char* name, const char* help, auto& values) {
    flags.Value(name, "JSON", help, [&values](Text value) { values = ParseStrings(value); });
  };
  list("--allowed-hosts", "Names, besides local ones, by which a server on loopback without a key may be reached",
       options.allowed_hosts);
  list("--allowed-origins", "Sites whose pages may use the server (all with a key, and else only local ones)",
       options.cors.origins);
  list("--allowed-methods", R"(The methods of those pages' requests (["*"]))", options.cors.methods);
  list("--allowed-headers", R"(Their headers (["*"]))", options.cors.headers);
  flags.Switch("--allow-credentials", "Let those requests carry cookies", options.cors.credentials);
  flags.Value("--root-path", "PATH", "A prefix that a proxy may leave on each route", [&](Text value) {
    if (!value.empty() && !value.starts_with('/')) throw Error("must start with /, but is '{}'", value);
    options.root_path = value.substr(0, value.find_last_not_of('/') + 1);
  });
}

void DeclareExtras(const Flags& flags, ApiOptions& options) {
  flags.Switch("--enable-prompt-tokens-details", "Count cached tokens in usage", options.prompt_tokens_details);
  flags.Switch("--enable-force-include-usage", "Put usage in every chunk of a stream", options.force_include_usage);
  flags.Switch("--enable-tokenizer-info-endpoint", "Answer GET /tokenizer_info", options.tokenizer_info_endpoint);
  flags.Switch("--enable-request-id-headers", "Send each request's X-Request-Id back, or a new one",
               options.request_id_headers);
  flags.Switch("--return-tokens-as-token-ids", "Show tokens in logprobs as token_id:N",
               options.return_tokens_as_token_ids);
}

void DeclareLog(const Flags& flags, LogOptions& options) {
  flags.Disabling("--disable-uvicorn-access-log", "Log no line for each request", options.requests);
  flags.Value("--uvicorn-log-level", "LEVEL", "From warning up, the same (info)", [&](Text value) {
    if (ParseChoice(value, {"trace", "debug", "info", "warning", "error", "critical"}) > 2) options.requests = false;
  });
  flags.Value("--disable-access-log-for-endpoints", "PATH,...", "Or none for these paths", [&](Text value) {
    for (const std::string_view path : SplitList(value)) {
      const std::string_view bare = jinja::Strip(path, jinja::Side::kBoth, " ");
      if (!bare.empty()) options.quiet_paths.emplace_back(bare);
    }
  });
  flags.Switch("--enable-log-requests", "Also log the start of each request's body, with users' text", options.bodies);
  flags.Value("--max-log-len", "N", "At most so many bytes of it",
              [&](Text value) { options.body_bytes = ParseInt(value, 0); });
  flags.Disabling("--disable-log-stats", "Log no throughput every $VLLM_LOG_STATS_INTERVAL seconds (10)",
                  options.stats);
}

// vLLM needs to be told the marks that winnow always takes.
void CheckReasoningConfig(Text text) {
  const Json config = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!config.is_object()) throw Error("must be a JSON object, not '{}'", text);
  const Json usual = {{"reasoning_start_str", kThinkOpen}, {"reasoning_end_str", kThinkClose}};
  for (const auto& [key, value] : config.items()) {
    if (value == "" || (usual.contains(key) && usual[key] == value)) continue;
    throw Error("is supported only as {}, but has {}", DumpJson(usual), key);
  }
}

}  // namespace

void DeclareProtocolFlags(const Flags& flags, ServingOptions& options) {
  DeclarePrompt(flags.Under("Text"), options.chat);
  DeclareReply(flags.Under("Replies"), options.chat);
  DeclareAccess(flags.Under("Access"), options.api);
  DeclareExtras(flags.Under("Replies"), options.api);
  DeclareLog(flags.Under("Log"), options.api.log);
  flags.Under("Replies").Value("--reasoning-config", "JSON",
                               "Only with the marks <think> and </think>, which are always used", CheckReasoningConfig);
}

}  // namespace winnow
