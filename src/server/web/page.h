#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "server/http/server.h"

// The web page, whose files are built into the program. They hold nothing of the server's, so they need no key.
namespace winnow {

struct EmbeddedFile {
  std::string_view name;
  std::string_view contents;
};

// cmake/embed.cmake defines it.
std::span<const EmbeddedFile> PageFiles();

// For / and /web/NAME.
std::optional<HttpResponse> FindPageFile(std::string_view path);

// With these, the browser loads nothing from elsewhere, runs no inline script, and shows the page in no frame.
HttpHeaders PageHeaders();

}  // namespace winnow
