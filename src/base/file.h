#pragma once

#include <filesystem>
#include <string>

namespace winnow {

// A text file's contents, without a byte-order mark. Throws Error naming the file and the cause.
std::string ReadTextFile(const std::filesystem::path& path);

}  // namespace winnow
