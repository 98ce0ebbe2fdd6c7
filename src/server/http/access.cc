#include "server/http/access.h"

#include <arpa/inet.h>
#include <fmt/format.h>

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

// Of "name", "name:port" or "[address]:port".
std::string_view WithoutPort(std::string_view authority) {
  return authority.substr(0, authority.find(':', authority.starts_with('[') ? authority.find(']') : 0));
}

// No website can make a browser take one of these for its own name.
bool IsLocal(std::string_view host) {
  std::string name = AsciiLower(host);
  if (name.ends_with('.')) name.pop_back();
  in_addr address{};
  if (inet_pton(AF_INET, name.c_str(), &address) == 1) return name.starts_with("127.") || name == "0.0.0.0";
  return name == "localhost" || name.ends_with(".localhost") || name == "[::1]" || name == "[::]";
}

// The origin "null" is not, since any site can give it to a sandboxed frame.
bool IsOwnOrLocal(std::string_view origin, std::string_view host_header) {
  static const std::string kDesktopSchemes[] = {"app", "file", "tauri", "vscode-file", "vscode-webview"};
  const size_t end = origin.find("://");
  if (end == std::string_view::npos) return false;
  const std::string_view authority = origin.substr(end + 3);
  return IsListed(origin.substr(0, end), kDesktopSchemes) || IsLocal(WithoutPort(authority)) ||
         (!host_header.empty() && EqualButForCase(authority, host_header));
}

bool AllowsAnyOrigin(const ApiOptions& options) {
  return options.cors.origins ? IsListed("*", *options.cors.origins) : !options.api_keys.empty();
}

bool AllowsOrigin(const HttpRequest& request, const ApiOptions& options) {
  const std::string_view origin = request.Header("origin");
  return AllowsAnyOrigin(options) || (options.cors.origins && IsListed(origin, *options.cors.origins)) ||
         (options.api_keys.empty() && IsOwnOrLocal(origin, request.Header("host")));
}

}  // namespace

std::optional<std::string> WhyForbidden(const HttpRequest& request, const ApiOptions& options) {
  if (!options.api_keys.empty()) return std::nullopt;
  // A site can point its own name at 127.0.0.1, and its pages then count as this server's.
  const std::string_view host = request.Header("host");
  const std::string_view name = WithoutPort(host);
  if (!host.empty() && !IsLocal(name) && !IsListed(name, options.allowed_hosts) &&
      !IsListed(host, options.allowed_hosts)) {
    return fmt::format(
        R"(This server has no key, so it answers only to local names. Start it with --api-key, or with --allowed-hosts '["{:.256}"]')",
        name);
  }
  if (!request.headers.contains("origin") || AllowsOrigin(request, options)) return std::nullopt;
  return fmt::format(
      R"(This server has no key, so it answers only local pages. Start it with --api-key, or with --allowed-origins '["{:.256}"]')",
      request.Header("origin"));
}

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

bool IsAllowedPreflight(const HttpRequest& request, const ApiOptions& options) {
  return AllowsOrigin(request, options) && IsListed(request.Header(kAskedMethod), options.cors.methods) &&
         AreAllowed(request.Header(kAskedHeaders), options.cors);
}

HttpHeaders CorsHeaders(const HttpRequest& request, const ApiOptions& options) {
  const CorsOptions& cors = options.cors;
  const std::string_view origin = request.Header("origin");
  if (origin.empty()) return {};
  HttpHeaders headers = {{"vary", "Origin"}};
  if (IsPreflight(request) ? !IsAllowedPreflight(request, options) : !AllowsOrigin(request, options)) return headers;

  const bool any = AllowsAnyOrigin(options) && !cors.credentials;  // Browsers refuse the two together.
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
