#pragma once

#include "base/file.h"

// Tests run in the repository's root.
namespace winnow::test {

inline constexpr const char* kTinyModel = "models/tiny-glm-dsa";
inline constexpr const char* kExpectedValues = "tests/data/expected.json";

// Other people's configs and templates, which are not in the repository. Tests that need them skip if this is absent.
inline constexpr const char* kSharedFolder = "../shared";

}  // namespace winnow::test
