#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/curl.h"

namespace winnow {

// Without the /v1 or the slash that it may end in.
std::string BaseUrl(std::string url);
// For messages and saved results.
std::string WithoutCredentials(const std::string& url);
// The headers of a request with a JSON body.
CurlPtr<curl_slist, curl_slist_free_all> JsonHeaders(const std::optional<std::string>& api_key);

// One request and its response. Times are in seconds from the start of the batch.
struct Exchange {
  struct Arrival {
    double time;
    size_t end;  // The size of the response once it had come.
  };

  std::string path;
  std::optional<std::string> request;  // JSON, for a POST.
  double due = 0;                      // It is not sent before.

  double sent = 0;
  double ended = 0;
  std::string response;
  std::vector<Arrival> arrivals;
  std::string error;  // Empty if the whole response came, with status 200.
};

// Sends many requests at once from one thread, which does nothing with a response but note when its bytes came.
class HttpClient {
 public:
  // A request fails once nothing has come for `patience` seconds.
  HttpClient(std::string base_url, std::optional<std::string> api_key, int patience);

  // Starts `batch` in order, with at most `concurrency` open. `ended` is told how many have.
  void Send(std::span<Exchange> batch, size_t concurrency, const std::function<void(size_t)>& ended) const;
  Exchange Get(std::string path) const;

 private:
  std::string base_url_;
  std::optional<std::string> api_key_;
  int patience_;
};

}  // namespace winnow
