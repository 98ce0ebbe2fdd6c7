#pragma once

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

// The flags on whom the server answers, and on what its replies hold.
struct ApiOptions {
  std::vector<std::string> api_keys;       // Without any, none is asked for.
  std::vector<std::string> allowed_hosts;  // Without a key, a Host header must name one of these or this machine.
  CorsOptions cors;
  std::string root_path;  // A prefix that a proxy may leave on each route.

  bool request_id_headers = false;
  bool tokenizer_info_endpoint = false;
  bool force_include_usage = false;
  bool prompt_tokens_details = false;
  bool return_tokens_as_token_ids = false;
};

}  // namespace winnow
