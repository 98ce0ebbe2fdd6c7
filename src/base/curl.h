#pragma once

#include <curl/curl.h>

#include <chrono>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

namespace winnow {

// Owns one of libcurl's objects.
template <typename T, auto kFree>
struct CurlDeleter {
  void operator()(T* owned) const { kFree(owned); }
};
template <typename T, auto kFree>
using CurlPtr = std::unique_ptr<T, CurlDeleter<T, kFree>>;

// One HTTP or HTTPS request at a time. It keeps its connections open from one to the next.
class CurlRequest {
 public:
  using Sink = std::function<void(std::string_view bytes)>;

  CurlRequest();
  CurlRequest(const CurlRequest&) = delete;
  CurlRequest& operator=(const CurlRequest&) = delete;

  CURL* handle() const { return curl_.get(); }

  // Forgets the last request's options.
  void Reset(const std::string& url);
  template <typename T>
  void Set(CURLoption option, T value) {
    curl_easy_setopt(handle(), option, value);
  }
  // Passes the body to `sink`, and fails once nothing has come for as long as `patience`.
  void ReceiveWith(Sink sink, std::chrono::seconds patience);

  // Waits for the response, and throws whatever the sink threw. A multi handle can run the request instead.
  CURLcode Perform();

  int Status() const;
  std::map<std::string, std::string> Headers() const;  // By lower-case name.

 private:
  static size_t Write(char* bytes, size_t one, size_t size, void* self);

  CurlPtr<CURL, curl_easy_cleanup> curl_;
  Sink sink_;
  std::exception_ptr failure_;
};

// Undoes a URL's percent-encoding.
std::string UrlDecode(std::string_view text);

}  // namespace winnow
