#include "checkpoint/hub/http.h"

#include <algorithm>
#include <cctype>
#include <regex>
#include <utility>

namespace winnow::hub {
namespace {

constexpr int kMostRedirects = 10;

// The scheme, host and port. Messages show no more of a URL, which may hold a password or a signature.
std::string Origin(const std::string& url) {
  const CurlPtr<CURLU, curl_url_cleanup> parsed(curl_url());
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) {
    throw Error("HF_ENDPOINT, or a redirect from it, is not a valid URL");
  }
  const auto part = [&](CURLUPart which) {
    char* text = nullptr;
    curl_url_get(parsed.get(), which, &text, CURLU_NO_DEFAULT_PORT);
    const CurlPtr<char, curl_free> owner(text);
    return std::string(text != nullptr ? text : "");
  };
  const std::string port = part(CURLUPART_PORT);
  return part(CURLUPART_SCHEME) + "://" + part(CURLUPART_HOST) + (port.empty() ? "" : ":" + port);
}

Reply ReadReply(const CurlRequest& request) { return {request.Status(), request.Headers()}; }

// Passes a successful body to a sink.
struct Receiver {
  const CurlRequest& request;
  const HttpClient::Sink& sink;
  size_t offset;
  int status = 0;

  void operator()(std::string_view bytes) {
    if (status == 0) {
      const Reply reply = ReadReply(request);
      status = reply.status;
      if (status == 200) offset = 0;
      if (status == 206 && !reply.Header("content-range").starts_with(fmt::format("bytes {}-", offset))) {
        throw Error("the server sent another range than the one from byte {}", offset);
      }
    }
    if (status != 200 && status != 206) return;
    sink(offset, bytes);
    offset += bytes.size();
  }
};

int AbortIfStopped(void* stop, curl_off_t /*unused*/, curl_off_t /*unused*/, curl_off_t /*unused*/,
                   curl_off_t /*unused*/) {
  return static_cast<std::stop_token*>(stop)->stop_requested() ? 1 : 0;
}

bool IsPermanent(CURLcode code) {
  return code == CURLE_UNSUPPORTED_PROTOCOL || code == CURLE_URL_MALFORMAT || code == CURLE_PEER_FAILED_VERIFICATION ||
         code == CURLE_SSL_CACERT_BADFILE;
}

// The hub's RateLimit header, such as `"resolvers";r=0;t=55`, has the requests that remain and the seconds until more
// do.
std::chrono::seconds TimeToReset(const Reply& reply) {
  static const std::regex kUsedUp(R"(;\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9}))");
  const std::string header = reply.Header("ratelimit").substr(0, 256);
  std::smatch found;
  return std::chrono::seconds(std::regex_search(header, found, kUsedUp) ? std::stoi(found[1]) + 1 : 0);
}

void ThrowIfBusy(CURL* curl, const Reply& reply, const std::string& origin) {
  if (reply.status != 408 && reply.status != 429 && reply.status < 500) return;
  curl_off_t seconds = 0;
  curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &seconds);
  TransientError error("{} answered HTTP {}", origin, reply.status);
  error.retry_after = std::max(std::chrono::seconds(seconds), TimeToReset(reply));
  throw TransientError(error);
}

}  // namespace

std::string Reply::Header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

HttpClient::HttpClient(const Settings& settings, std::stop_token stop) : settings_(settings), stop_(std::move(stop)) {}

Reply HttpClient::Head(const std::string& path) { return Follow(path, std::nullopt, nullptr); }

Reply HttpClient::Get(const std::string& path, std::optional<ByteRange> range, const Sink& sink) {
  return Follow(path, range, &sink);
}

Reply HttpClient::Follow(const std::string& path, std::optional<ByteRange> range, const Sink* sink) {
  std::string url = settings_.endpoint + path;
  std::map<std::string, std::string> carried;
  for (int redirects = 0; redirects <= kMostRedirects; ++redirects) {
    Reply reply = Request(url, range, sink);
    reply.headers.merge(carried);
    const char* target = nullptr;
    curl_easy_getinfo(curl_.handle(), CURLINFO_REDIRECT_URL, &target);
    if (target == nullptr || (sink == nullptr && reply.headers.contains("x-linked-size"))) return reply;
    url = target;
    carried = std::move(reply.headers);
    std::erase_if(carried, [](const auto& header) { return !header.first.starts_with("x-"); });
  }
  throw Error("{} redirects in a loop", Origin(url));
}

Reply HttpClient::Request(const std::string& url, std::optional<ByteRange> range, const Sink* sink) {
  const std::string origin = Origin(url);
  const std::chrono::seconds timeout = sink != nullptr ? settings_.download_timeout : settings_.metadata_timeout;

  curl_.Reset(url);
  curl_.Set(CURLOPT_NOPROGRESS, 0L);
  curl_.Set(CURLOPT_XFERINFOFUNCTION, AbortIfStopped);
  curl_.Set(CURLOPT_XFERINFODATA, &stop_);
  curl_.Set(CURLOPT_CONNECTTIMEOUT, static_cast<long>(timeout.count()));
  if (settings_.ca_file) curl_.Set(CURLOPT_CAINFO, settings_.ca_file->c_str());
  if (settings_.ca_folder) curl_.Set(CURLOPT_CAPATH, settings_.ca_folder->c_str());
  if (!settings_.token.empty() && origin == Origin(settings_.endpoint)) {
    curl_.Set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_.Set(CURLOPT_XOAUTH2_BEARER, settings_.token.c_str());
  }
  if (sink == nullptr) {
    curl_.Set(CURLOPT_NOBODY, 1L);
    curl_.Set(CURLOPT_TIMEOUT, static_cast<long>(timeout.count()));
  } else {
    curl_.ReceiveWith(Receiver{curl_, *sink, range ? range->begin : 0}, timeout);
    curl_.Set(CURLOPT_BUFFERSIZE, 512L << 10);
    if (range) curl_.Set(CURLOPT_RANGE, fmt::format("{}-{}", range->begin, range->end - 1).c_str());
  }

  const CURLcode code = curl_.Perform();
  if (IsPermanent(code)) throw Error("{}: {}", origin, curl_easy_strerror(code));
  if (code != CURLE_OK) throw TransientError("{}: {}", origin, curl_easy_strerror(code));
  Reply reply = ReadReply(curl_);
  ThrowIfBusy(curl_.handle(), reply, origin);
  return reply;
}

std::string EscapeUrl(std::string_view text, std::string_view kept) {
  std::string escaped;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    const bool plain = (byte < 128 && std::isalnum(byte) != 0) ||
                       std::string_view("-._~").find(letter) != std::string_view::npos ||
                       kept.find(letter) != std::string_view::npos;
    escaped += plain ? std::string(1, letter) : fmt::format("%{:02X}", byte);
  }
  return escaped;
}

}  // namespace winnow::hub
