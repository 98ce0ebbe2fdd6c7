#include "server/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <array>
#include <utility>
#include <vector>

#include "device/tensors.h"

namespace winnow {
namespace {

using prometheus::Counter;
using prometheus::Family;
using prometheus::Histogram;
using prometheus::Labels;

constexpr std::array kFinishReasons = {"stop", "length", "abort", "error"};

// vLLM's bucket bounds, with finer ones below, where winnow's steps fall.
std::vector<double> FirstTokenBuckets() {
  return {0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75,
          1,     2.5,   5,    7.5,  10,   20,   40,   80,  160,  640, 2560};
}

std::vector<double> TokenGapBuckets() {
  return {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3,
          0.4,   0.5,    0.75,  1,    2.5,   5,    7.5,   10,  20,   40,  80};
}

std::vector<double> RequestBuckets() {
  return {0.01, 0.03, 0.1, 0.3, 0.5, 0.8, 1,   1.5, 2,   2.5, 5,    10,
          15,   20,   30,  40,  50,  60,  120, 240, 480, 960, 1920, 7680};
}

std::vector<double> TokenCountBuckets() {
  std::vector<double> bounds;
  for (int decade = 1; decade <= 1'000'000; decade *= 10) {
    for (const int multiple : {1, 2, 5}) bounds.push_back(decade * multiple);
  }
  return bounds;
}

// Makes series that share vLLM's prefix and labels.
class Registry {
 public:
  explicit Registry(Labels labels) : labels_(std::move(labels)) {}

  const Labels& labels() const { return labels_; }
  std::string Render() const { return prometheus::TextSerializer().Serialize(registry_.Collect()); }

  Histogram& AddHistogram(const char* name, const char* help, const std::vector<double>& bounds) {
    return Add(prometheus::BuildHistogram(), name, help).Add({}, bounds);
  }
  Family<Counter>& AddCounters(const char* name, const char* help) {
    return Add(prometheus::BuildCounter(), name, help);
  }
  void AddTotal(const char* name, const char* help, int64_t value) {
    AddCounters(name, help).Add({}).Increment(static_cast<double>(value));
  }
  void AddGauge(const char* name, const char* help, double value, const Labels& labels = {}) {
    Add(prometheus::BuildGauge(), name, help).Add(labels).Set(value);
  }

 private:
  template <typename Kind>
  Family<Kind>& Add(prometheus::detail::Builder<Kind> builder, const char* name, const char* help) {
    return builder.Name(std::string("vllm:") + name).Help(help).Labels(labels_).Register(registry_);
  }

  Labels labels_;
  prometheus::Registry registry_;
};

// Clients find these by substring, so no other name may resemble them.
void AddSpeculation(Registry& registry, const EngineStats& stats) {
  registry.AddTotal("spec_decode_num_drafts_total", "Rounds of verification, one a request a step.", stats.drafts);
  registry.AddTotal("spec_decode_num_draft_tokens_total", "Draft tokens verified.", stats.draft_tokens);
  registry.AddTotal("spec_decode_num_accepted_tokens_total", "Draft tokens accepted.", stats.accepted_tokens);
  auto& by_position = registry.AddCounters("spec_decode_num_accepted_tokens_per_pos_total", "Accepted, by position.");
  for (size_t i = 0; i < stats.accepted_per_position.size(); ++i) {
    by_position.Add({{"position", std::to_string(i)}}).Increment(static_cast<double>(stats.accepted_per_position[i]));
  }
}

void AddSteps(Registry& registry, const EngineStats& stats) {
  std::vector<double> bounds(stats.steps.size() - 1);
  for (size_t i = 0; i < bounds.size(); ++i) bounds[i] = 1 << i;
  registry.AddHistogram("iteration_tokens_total", "Tokens in a step, drafts included.", bounds)
      .ObserveMultiple({stats.steps.begin(), stats.steps.end()}, static_cast<double>(stats.step_rows));
}

void AddHostCache(Registry& registry, const EngineStats& stats, int page_tokens) {
  registry.AddTotal("external_prefix_cache_queries_total", "Prompt tokens that were then looked up in host memory.",
                    stats.prefix_queries - stats.prefix_hits);
  registry.AddTotal("external_prefix_cache_hits_total", "Prompt tokens found in host memory.", stats.host_hits);
  auto& tokens = registry.AddCounters("kv_offload_tokens_total", "Tokens copied to and from host memory.");
  tokens.Add({{"direction", "store"}}).Increment(static_cast<double>(stats.stored_pages * page_tokens));
  tokens.Add({{"direction", "load"}}).Increment(static_cast<double>(stats.loaded_pages * page_tokens));
}

void AddOffloading(Registry& registry, const ExpertTraffic& traffic) {
  auto& bytes =
      registry.AddCounters("offloaded_expert_bytes_total", "Offloaded experts that steps have used, by path.");
  const std::pair<const char*, int64_t> paths[] = {
      {"cache", traffic.cache}, {"cpu", traffic.cpu}, {"fetched", traffic.fetched}, {"streamed", traffic.streamed}};
  for (const auto& [path, total] : paths) bytes.Add({{"path", path}}).Increment(static_cast<double>(total));
  registry.AddGauge("expert_cache_hit_rate", "Share of them that was cached, leaving out those streamed.",
                    traffic.HitRate());
}

}  // namespace

// What is observed as requests run. The engine keeps its own totals, which are read at each scrape.
struct Metrics::Series {
  Registry registry;
  Family<Counter>& finished = registry.AddCounters("request_success_total", "Requests that have ended.");
  Histogram& first_token =
      registry.AddHistogram("time_to_first_token_seconds", "From arrival to the first token.", FirstTokenBuckets());
  Histogram& token_gap =
      registry.AddHistogram("inter_token_latency_seconds", "Between a request's steps.", TokenGapBuckets());
  Histogram& time_per_token =
      registry.AddHistogram("request_time_per_output_token_seconds", "Decode time a token.", TokenGapBuckets());
  Histogram& latency =
      registry.AddHistogram("e2e_request_latency_seconds", "From arrival to the end.", RequestBuckets());
  Histogram& queue = registry.AddHistogram("request_queue_time_seconds", "Before the first step.", RequestBuckets());
  Histogram& prefill = registry.AddHistogram("request_prefill_time_seconds", "From the first step to the first token.",
                                             RequestBuckets());
  Histogram& decode =
      registry.AddHistogram("request_decode_time_seconds", "From the first token to the end.", RequestBuckets());
  Histogram& inference =
      registry.AddHistogram("request_inference_time_seconds", "From the first step to the end.", RequestBuckets());
  Histogram& prompt_tokens = registry.AddHistogram("request_prompt_tokens", "Prompt length.", TokenCountBuckets());
  Histogram& generation_tokens =
      registry.AddHistogram("request_generation_tokens", "Output length.", TokenCountBuckets());
  Histogram& longest_choice =
      registry.AddHistogram("request_max_num_generation_tokens", "Of a request's longest choice.", TokenCountBuckets());
  Histogram& max_tokens = registry.AddHistogram("request_params_max_tokens", "Output limit.", TokenCountBuckets());
};

const char* FinishReasonName(FinishReason reason) { return kFinishReasons.at(static_cast<size_t>(reason)); }

Metrics::Metrics(const std::string& model_name)
    : series_(new Series{Registry({{"model_name", model_name}, {"engine", "0"}})}) {
  for (const char* reason : kFinishReasons) series_->finished.Add({{"finished_reason", reason}});
}

Metrics::~Metrics() = default;

void Metrics::ObserveTokens(const ChoiceHistory& history, Clock::time_point when) {
  if (history.first_token) {
    series_->token_gap.Observe(Seconds(when - history.last_update));
  } else {
    series_->first_token.Observe(Seconds(when - history.arrived));
  }
}

void Metrics::ObserveFinish(const ChoiceHistory& history, FinishReason reason) {
  Series& series = *series_;
  series.finished.Add({{"finished_reason", FinishReasonName(reason)}}).Increment();
  if (reason == FinishReason::kError) return;

  const Clock::time_point end = history.last_update;
  const Clock::time_point scheduled = history.scheduled.value_or(end);
  const Clock::time_point first_token = history.first_token.value_or(end);
  series.latency.Observe(Seconds(end - history.arrived));
  series.queue.Observe(Seconds(scheduled - history.arrived));
  series.prefill.Observe(Seconds(first_token - scheduled));
  series.decode.Observe(Seconds(end - first_token));
  series.inference.Observe(Seconds(end - scheduled));
  if (history.generation_tokens > 1) {
    series.time_per_token.Observe(Seconds(end - first_token) / (history.generation_tokens - 1));
  }
  series.prompt_tokens.Observe(history.prompt_tokens);
  series.generation_tokens.Observe(history.generation_tokens);
  series.max_tokens.Observe(history.max_tokens);
}

void Metrics::ObserveLongestChoice(int tokens) { series_->longest_choice.Observe(tokens); }

std::string Metrics::Render(const EngineInfo& info, const EngineStats& stats) const {
  Registry engine(series_->registry.labels());
  engine.AddGauge("num_requests_running", "Requests that hold cache pages.", stats.running);
  engine.AddGauge("num_requests_waiting", "Requests in the queue.", stats.waiting);
  engine.AddGauge("kv_cache_usage_perc", "Share of the cache in use, from 0 to 1.", stats.cache_usage);
  engine.AddGauge("cache_config_info", "The cache's size, in the labels.", 1,
                  {{"block_size", std::to_string(info.page_tokens)},
                   {"num_gpu_blocks", std::to_string(info.cache_pages)},
                   {"enable_prefix_caching", info.prefix_caching ? "True" : "False"}});
  engine.AddTotal("prefix_cache_queries_total", "Prompt tokens looked up in the cache.", stats.prefix_queries);
  engine.AddTotal("prefix_cache_hits_total", "Prompt tokens found there.", stats.prefix_hits);
  engine.AddTotal("num_preemptions_total", "Requests sent back to the queue for want of pages.", stats.preemptions);
  engine.AddTotal("prompt_tokens_total", "Prompt tokens processed.", stats.prompt_tokens);
  engine.AddTotal("generation_tokens_total", "Tokens generated.", stats.generation_tokens);
  AddSteps(engine, stats);
  if (info.num_speculative_tokens > 0) AddSpeculation(engine, stats);
  if (info.host_pages > 0) AddHostCache(engine, stats, info.page_tokens);
  if (info.offloads) AddOffloading(engine, stats.experts);
  return engine.Render() + series_->registry.Render();
}

struct HttpMetrics::Series {
  prometheus::Registry registry;
  Family<Counter>& requests =
      prometheus::BuildCounter().Name("http_requests_total").Help("HTTP requests that have ended.").Register(registry);
  Family<Histogram>& durations = prometheus::BuildHistogram()
                                     .Name("http_request_duration_seconds")
                                     .Help("Until the response has gone.")
                                     .Register(registry);
  prometheus::Gauge& ready =
      prometheus::BuildGauge().Name("winnow:ready").Help("1 while /health answers 200.").Register(registry).Add({});
};

HttpMetrics::HttpMetrics() : series_(std::make_unique<Series>()) {}

HttpMetrics::~HttpMetrics() = default;

// No label takes a client's text, which could make any number of series.
void HttpMetrics::Observe(std::string_view method, std::string_view route, int status, double seconds) {
  const bool is_usual = method == "GET" || method == "POST" || method == "OPTIONS";
  Labels labels = {{"handler", route.empty() ? "none" : std::string(route)},
                   {"method", is_usual ? std::string(method) : "other"}};
  series_->durations.Add(labels, RequestBuckets()).Observe(seconds);
  labels.insert({{"status", std::to_string(status / 100) + "xx"}, {"code", std::to_string(status)}});
  series_->requests.Add(labels).Increment();
}

std::string HttpMetrics::Render(bool is_ready) const {
  series_->ready.Set(is_ready ? 1 : 0);
  return prometheus::TextSerializer().Serialize(series_->registry.Collect());
}

}  // namespace winnow
