#pragma once

#include <chrono>
#include <cstddef>
#include <limits>
#include <optional>
#include <string>
#include <vector>

namespace winnow {

// Which web pages may use the server. In each list, "*" stands for anything.
struct CorsOptions {
  std::optional<std::vector<std::string>>
      origins;  // By default all, if they need a key. Without one, local pages always may.
  std::vector<std::string> methods = {"*"};
  std::vector<std::string> headers = {"*"};
  bool credentials = false;
};

struct LogOptions {
  bool requests = true;                  // A line for each, without its text.
  std::vector<std::string> quiet_paths;  // But for these.
  bool bodies = false;
  size_t body_bytes = std::numeric_limits<size_t>::max();
  bool stats = true;
  std::chrono::duration<double> stats_interval{10};
};

// The flags on whom the server answers, and on what its replies hold.
struct ApiOptions {
  std::vector<std::string> api_keys;       // Without any, none is asked for.
  std::vector<std::string> allowed_hosts;  // Without a key, a Host header must name one of these or this machine.
  CorsOptions cors;
  LogOptions log;
  std::string root_path;  // A prefix that a proxy may leave on each route.

  bool request_id_headers = false;
  bool tokenizer_info_endpoint = false;
  bool force_include_usage = false;
  bool prompt_tokens_details = false;
  bool return_tokens_as_token_ids = false;
};

}  // namespace winnow
