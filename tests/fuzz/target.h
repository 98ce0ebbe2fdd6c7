#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "base/error.h"

// The one source file of each fuzzer includes this. Any exception that leaves Fuzz is a finding, so its checks are
// WINNOW_CHECKs.
namespace winnow::test {

void Fuzz(std::string_view input);

// Removes the start of `input`, through the first `separator`, and returns it without that.
inline std::string_view PopUntil(std::string_view separator, std::string_view& input) {
  const std::string_view start = input.substr(0, input.find(separator));
  input.remove_prefix(std::min(start.size() + separator.size(), input.size()));
  return start;
}

// The parts of an input have a line of three dashes between them.
inline std::string_view PopPart(std::string_view& input) { return PopUntil("\n---\n", input); }

}  // namespace winnow::test

// NOLINTNEXTLINE(misc-definitions-in-headers)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  winnow::test::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
