#include "base/curl.h"

#include <utility>

#include "base/ascii.h"
#include "base/error.h"

namespace winnow {

CurlRequest::CurlRequest() {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  curl_.reset(curl_easy_init());
  if (started != CURLE_OK || !curl_) throw Error("libcurl failed to start");
}

void CurlRequest::Reset(const std::string& url) {
  curl_easy_reset(handle());
  Set(CURLOPT_URL, url.c_str());
  Set(CURLOPT_PROTOCOLS_STR, "http,https");
  Set(CURLOPT_USERAGENT, "winnow");
  Set(CURLOPT_NOSIGNAL, 1L);
}

void CurlRequest::ReceiveWith(Sink sink, std::chrono::seconds patience) {
  sink_ = std::move(sink);
  Set(CURLOPT_WRITEFUNCTION, Write);
  Set(CURLOPT_WRITEDATA, this);
  Set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  Set(CURLOPT_LOW_SPEED_TIME, static_cast<long>(patience.count()));
}

CURLcode CurlRequest::Perform() {
  const CURLcode code = curl_easy_perform(handle());
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  return code;
}

int CurlRequest::Status() const {
  long status = 0;
  curl_easy_getinfo(handle(), CURLINFO_RESPONSE_CODE, &status);
  return static_cast<int>(status);
}

std::map<std::string, std::string> CurlRequest::Headers() const {
  std::map<std::string, std::string> headers;
  for (curl_header* each = nullptr; (each = curl_easy_nextheader(handle(), CURLH_HEADER, -1, each)) != nullptr;) {
    headers[AsciiLower(each->name)] = each->value;
  }
  return headers;
}

// No exception may pass through libcurl.
size_t CurlRequest::Write(char* bytes, size_t /*one*/, size_t size, void* self) {
  auto& request = *static_cast<CurlRequest*>(self);
  try {
    request.sink_({bytes, size});
    return size;
  } catch (...) {
    request.failure_ = std::current_exception();
    return 0;
  }
}

std::string UrlDecode(std::string_view text) {
  if (text.empty()) return {};  // To libcurl, a length of 0 means that a NUL ends it.
  int length = 0;
  const std::unique_ptr<char, void (*)(void*)> decoded(
      curl_easy_unescape(nullptr, text.data(), static_cast<int>(text.size()), &length), curl_free);
  if (decoded == nullptr) throw std::bad_alloc();
  return {decoded.get(), static_cast<size_t>(length)};
}

}  // namespace winnow
