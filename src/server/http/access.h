#pragma once

#include <optional>
#include <span>
#include <string>

#include "server/api_options.h"
#include "server/http/server.h"

// Who may use the server: keys, and the rules by which browsers let other sites' pages reach it.
namespace winnow {

// Whether the request has one of `keys`, as a bearer token or in Anthropic's x-api-key.
bool HasKey(const HttpRequest& request, std::span<const std::string> keys);

// Why a server without a key must refuse the request: some website may have sent it through its visitor's browser.
std::optional<std::string> WhyForbidden(const HttpRequest& request, const ApiOptions& options);

// A browser's question whether it may send a request. It never has a key.
bool IsPreflight(const HttpRequest& request);
bool IsAllowedPreflight(const HttpRequest& request, const ApiOptions& options);

// For the response to any request, a preflight included.
HttpHeaders CorsHeaders(const HttpRequest& request, const ApiOptions& options);

}  // namespace winnow
