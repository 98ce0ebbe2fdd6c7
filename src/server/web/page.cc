#include "server/web/page.h"

#include <fmt/format.h>

#include <string>

namespace winnow {

std::optional<HttpResponse> FindPageFile(std::string_view path) {
  for (const auto& [name, contents] : PageFiles()) {
    if (path != (name == "index.html" ? "/" : fmt::format("/web/{}", name))) continue;
    const std::string_view extension = name.substr(name.rfind('.') + 1);
    return HttpResponse{
        .body = std::string(contents),
        .content_type = fmt::format("text/{}; charset=utf-8", extension == "js" ? "javascript" : extension)};
  }
  return std::nullopt;
}

HttpHeaders PageHeaders() {
  return {{"content-security-policy",
           "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"},
          {"x-content-type-options", "nosniff"},
          {"cache-control", "no-cache"}};
}

}  // namespace winnow
