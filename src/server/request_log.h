#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "server/api_options.h"
#include "server/metrics.h"

namespace winnow {

// What is kept of all HTTP requests.
struct RequestLog {
  const LogOptions options;
  HttpMetrics metrics;
};

// What a request's choices came to.
struct GenerationSummary {
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t completion_tokens = 0;
  std::optional<Clock::time_point> scheduled;  // These are of the earliest choice.
  std::optional<Clock::time_point> first_token;
  FinishReason finish = FinishReason::kStop;  // The worst.
};

// One HTTP request. Its connection and its generation share it and each fill in their part. When both have let it go,
// it is counted and logged.
class RequestRecord {
 public:
  // `route` is the pattern that `path` matches, or empty. Without an `id` it makes one.
  RequestRecord(std::shared_ptr<RequestLog> log, std::string method, std::string_view path, std::string_view route,
                std::string_view id);
  RequestRecord(const RequestRecord&) = delete;
  RequestRecord& operator=(const RequestRecord&) = delete;
  ~RequestRecord();

  const std::string& id() const { return id_; }
  // Takes the id that the body gives, unless a header gave one.
  void SuggestId(std::string_view id);
  // Only with --enable-log-requests.
  void LogBody(std::string_view body) const;

  void set_status(int status) { status_ = status; }
  void set_generation(const GenerationSummary& generation) { generation_ = generation; }

 private:
  std::string Describe(Clock::duration took) const;

  std::shared_ptr<RequestLog> log_;
  std::string method_;
  std::string path_;
  std::string_view route_;
  bool has_given_id_;
  std::string id_;
  Clock::time_point arrived_ = Clock::now();
  int status_ = 499;  // As nginx says that the client left before any was sent.
  std::optional<GenerationSummary> generation_;
};

}  // namespace winnow
