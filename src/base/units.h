#pragma once

#include <fmt/core.h>

#include <cstddef>
#include <string>

namespace winnow {

// For people to read: "18.2 MiB" or "1.5 GiB".
inline std::string Bytes(size_t bytes) {
  const auto mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 1024 ? fmt::format("{:.1f} MiB", mebibytes) : fmt::format("{:.1f} GiB", mebibytes / 1024);
}

}  // namespace winnow
