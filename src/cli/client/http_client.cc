#include "cli/client/http_client.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <memory>
#include <regex>
#include <utility>

#include "base/curl.h"
#include "base/error.h"
#include "base/process.h"

namespace winnow {
namespace {

using Clock = std::chrono::steady_clock;

double SecondsSince(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

// An exchange under way.
class Transfer {
 public:
  Transfer(CURLM* multi, const std::string& url, curl_slist* headers, int patience, Clock::time_point start,
           Exchange& exchange)
      : multi_(multi), start_(start), exchange_(exchange) {
    curl_.Reset(url);
    curl_.Set(CURLOPT_HTTPHEADER, headers);
    curl_.ReceiveWith([this](std::string_view bytes) { Receive(bytes); }, std::chrono::seconds(patience));
    if (exchange.request) curl_.Set(CURLOPT_POSTFIELDS, exchange.request->c_str());
    exchange.sent = SecondsSince(start);
    curl_multi_add_handle(multi, handle());
  }
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer() { curl_multi_remove_handle(multi_, handle()); }

  CURL* handle() const { return curl_.handle(); }

  void End(CURLcode result) {
    exchange_.ended = SecondsSince(start_);
    const int status = curl_.Status();
    if (result != CURLE_OK) {
      exchange_.error = curl_easy_strerror(result);
    } else if (status != 200) {
      exchange_.error = fmt::format("status {}: {:.400}", status, exchange_.response);
    }
  }

 private:
  void Receive(std::string_view bytes) {
    exchange_.arrivals.push_back({SecondsSince(start_), exchange_.response.append(bytes).size()});
  }

  CurlRequest curl_;
  CURLM* multi_;
  Clock::time_point start_;
  Exchange& exchange_;
};

}  // namespace

std::string BaseUrl(std::string url) {
  for (const std::string_view end : {"/", "/v1"}) {
    if (url.ends_with(end)) url.resize(url.size() - end.size());
  }
  return url;
}

std::string WithoutCredentials(const std::string& url) {
  return std::regex_replace(url, std::regex("^([^/]*//)?[^/]*@"), "$1");
}

CurlPtr<curl_slist, curl_slist_free_all> JsonHeaders(const std::optional<std::string>& api_key) {
  // Without the second, a long prompt would wait for leave to be sent.
  CurlPtr<curl_slist, curl_slist_free_all> headers(
      curl_slist_append(curl_slist_append(nullptr, "Content-Type: application/json"), "Expect:"));
  if (api_key) curl_slist_append(headers.get(), ("Authorization: Bearer " + *api_key).c_str());
  return headers;
}

HttpClient::HttpClient(std::string base_url, std::optional<std::string> api_key, int patience)
    : base_url_(std::move(base_url)), api_key_(std::move(api_key)), patience_(patience) {
  RaiseOpenFileLimit();
}

void HttpClient::Send(std::span<Exchange> batch, size_t concurrency, const std::function<void(size_t)>& ended) const {
  const auto headers = JsonHeaders(api_key_);
  const CurlPtr<CURLM, curl_multi_cleanup> multi(curl_multi_init());
  std::map<CURL*, std::unique_ptr<Transfer>> open;

  const Clock::time_point start = Clock::now();
  size_t next = 0;
  const auto has_room = [&] { return next < batch.size() && open.size() < concurrency; };
  while (next < batch.size() || !open.empty()) {
    const double idle = has_room() ? std::clamp(batch[next].due - SecondsSince(start), 0.0, 1.0) : 1;
    curl_multi_poll(multi.get(), nullptr, 0, static_cast<int>(1000 * idle), nullptr);
    for (; has_room() && batch[next].due <= SecondsSince(start); ++next) {
      auto transfer = std::make_unique<Transfer>(multi.get(), base_url_ + batch[next].path, headers.get(), patience_,
                                                 start, batch[next]);
      CURL* const handle = transfer->handle();
      open[handle] = std::move(transfer);
    }
    int count = 0;
    if (const CURLMcode failure = curl_multi_perform(multi.get(), &count)) {
      throw Error("libcurl has failed: {}", curl_multi_strerror(failure));
    }
    while (const CURLMsg* done = curl_multi_info_read(multi.get(), &count)) {
      open.extract(done->easy_handle).mapped()->End(done->data.result);
      if (ended) ended(next - open.size());
    }
  }
}

Exchange HttpClient::Get(std::string path) const {
  Exchange exchange{.path = std::move(path)};
  Send({&exchange, 1}, 1, nullptr);
  return exchange;
}

}  // namespace winnow
