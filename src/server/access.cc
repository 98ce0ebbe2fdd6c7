#include "server/access.h"

#include <algorithm>
#include <string_view>

#include "base/ascii.h"
#include "text/jinja/strings.h"

namespace winnow {
namespace {

constexpr const char* kAskedMethod = "access-control-request-method";
constexpr const char* kAskedHeaders = "access-control-request-headers";

// Its time depends on the length of the guess alone, and so tells nothing of the key.
bool IsKey(std::string_view guess, std::string_view key) {
  size_t difference = guess.size() ^ key.size();
  for (size_t i = 0; i < guess.size(); ++i) difference |= static_cast<unsigned char>(guess[i] ^ key[i % key.size()]);
  return difference == 0;
}

bool IsListed(std::string_view item, std::span<const std::string> list) {
  return std::ranges::any_of(list, [&](const std::string& each) { return each == "*" || EqualButForCase(each, item); });
}

bool AreAllowed(std::string_view headers, const CorsOptions& cors) {
  while (!headers.empty()) {
    const size_t comma = std::min(headers.find(','), headers.size());
    const std::string_view name = jinja::Strip(headers.substr(0, comma), jinja::Side::kBoth, " \t");
    if (!EqualButForCase(name, "content-type") && !IsListed(name, cors.headers)) return false;
    headers.remove_prefix(std::min(comma + 1, headers.size()));
  }
  return true;
}

}  // namespace

bool HasKey(const HttpRequest& request, std::span<const std::string> keys) {
  constexpr std::string_view kScheme = "Bearer ";
  const std::string_view authorization = request.Header("authorization");
  const bool bearer = EqualButForCase(authorization.substr(0, kScheme.size()), kScheme);
  return std::ranges::any_of(keys, [&](const std::string& key) {
    return (bearer && IsKey(authorization.substr(kScheme.size()), key)) || IsKey(request.Header("x-api-key"), key);
  });
}

bool IsPreflight(const HttpRequest& request) {
  return request.method == "OPTIONS" && !request.Header("origin").empty() && !request.Header(kAskedMethod).empty();
}

bool IsAllowedPreflight(const HttpRequest& request, const CorsOptions& cors) {
  return IsListed(request.Header("origin"), cors.origins) && IsListed(request.Header(kAskedMethod), cors.methods) &&
         AreAllowed(request.Header(kAskedHeaders), cors);
}

HttpHeaders CorsHeaders(const HttpRequest& request, const CorsOptions& cors) {
  const std::string_view origin = request.Header("origin");
  if (origin.empty()) return {};
  HttpHeaders headers = {{"vary", "Origin"}};
  if (IsPreflight(request) ? !IsAllowedPreflight(request, cors) : !IsListed(origin, cors.origins)) return headers;

  const bool any = std::ranges::count(cors.origins, "*") > 0 && !cors.credentials;  // Browsers refuse the two together.
  headers["access-control-allow-origin"] = any ? "*" : origin;
  if (cors.credentials) headers["access-control-allow-credentials"] = "true";
  if (IsPreflight(request)) {
    headers["access-control-allow-methods"] = request.Header(kAskedMethod);
    headers["access-control-allow-headers"] = request.Header(kAskedHeaders);
    headers["access-control-max-age"] = "600";
  }
  return headers;
}

}  // namespace winnow
