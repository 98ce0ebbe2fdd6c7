#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>

#include "base/curl.h"
#include "base/error.h"
#include "checkpoint/hub/settings.h"

// Requests to the hub, and to wherever it redirects them.
namespace winnow::hub {

// A failure that may pass: a broken or silent connection, or a busy server.
class TransientError : public Error {
 public:
  using Error::Error;
  std::optional<std::chrono::seconds> retry_after;  // If a server has answered, the pause that it asks for.
};

struct ByteRange {
  size_t begin = 0;
  size_t end = 0;
};

struct Reply {
  int status = 0;
  std::map<std::string, std::string> headers;  // By lower-case name. Those that start with "x-" outlast a redirect.

  std::string Header(const std::string& name) const;  // Empty if it is absent.
};

// For one thread. It keeps its connections open, and shows the token to the endpoint's origin alone. A request throws
// TransientError for the statuses that ask for another try, and also once `stop` is requested.
class HttpClient {
 public:
  // Takes the next bytes of a body, which start at `offset` in the whole file.
  using Sink = std::function<void(size_t offset, std::string_view bytes)>;

  explicit HttpClient(const Settings& settings, std::stop_token stop = {});

  // Ends at a redirect that describes its target, since storage need not answer HEAD.
  Reply Head(const std::string& path);
  // A server may send the whole file instead of the range. Only a successful body reaches `sink`.
  Reply Get(const std::string& path, std::optional<ByteRange> range, const Sink& sink);

 private:
  Reply Follow(const std::string& path, std::optional<ByteRange> range, const Sink* sink);
  Reply Request(const std::string& url, std::optional<ByteRange> range, const Sink* sink);

  const Settings& settings_;
  std::stop_token stop_;
  CurlRequest curl_;
};

// Percent-encodes all but unreserved characters and those of `kept`.
std::string EscapeUrl(std::string_view text, std::string_view kept = "");

}  // namespace winnow::hub
