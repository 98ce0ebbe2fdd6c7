#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "engine/engine.h"

namespace winnow {

using Clock = std::chrono::steady_clock;

inline double Seconds(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

// The course of one choice. vLLM's metrics call each choice a request.
struct ChoiceHistory {
  Clock::time_point arrived;
  std::optional<Clock::time_point> scheduled;
  std::optional<Clock::time_point> first_token;
  Clock::time_point last_update;
  int prompt_tokens = 0;
  int generation_tokens = 0;
  int max_tokens = 0;
};

// vLLM's Prometheus metrics. Any thread may call any method.
class Metrics {
 public:
  explicit Metrics(const std::string& model_name);
  Metrics(const Metrics&) = delete;
  Metrics& operator=(const Metrics&) = delete;
  ~Metrics();

  // A step has given tokens to a choice, whose history does not include them yet.
  void ObserveTokens(const ChoiceHistory& history, Clock::time_point when);
  void ObserveFinish(const ChoiceHistory& history, FinishReason reason);
  // Of a request that has ended.
  void ObserveLongestChoice(int tokens);

  // The text of /metrics.
  std::string Render(const EngineInfo& info, const EngineStats& stats) const;

 private:
  struct Series;
  std::unique_ptr<Series> series_;
};

// The metrics of HTTP requests, under the names that vLLM's web framework gives them. They need no engine.
class HttpMetrics {
 public:
  HttpMetrics();
  HttpMetrics(const HttpMetrics&) = delete;
  HttpMetrics& operator=(const HttpMetrics&) = delete;
  ~HttpMetrics();

  // `route` is empty if there is none.
  void Observe(std::string_view method, std::string_view route, int status, double seconds);
  std::string Render(bool is_ready) const;

 private:
  struct Series;
  std::unique_ptr<Series> series_;
};

// "stop", "length", "abort" or "error".
const char* FinishReasonName(FinishReason reason);

}  // namespace winnow
