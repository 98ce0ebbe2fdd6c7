#pragma once

namespace winnow {

// Such as "0.1.0 (commit be49656a1b2c)". cmake/version.cmake defines it.
const char* VersionAndCommit();

}  // namespace winnow
