#include "support/files.h"

#include <cstdlib>
#include <fstream>
#include <string>

#include "base/error.h"

namespace winnow::test {

TempFolder::TempFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "winnow-XXXXXX";
  WINNOW_CHECK(mkdtemp(pattern.data()) != nullptr);
  path_ = pattern;
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path TempFolder::Write(const std::filesystem::path& name, std::string_view contents) const {
  std::filesystem::path file = path_ / name;
  std::filesystem::remove(file);  // It may be a link into a checkpoint.
  std::ofstream(file, std::ios::binary) << contents;
  return file;
}

}  // namespace winnow::test
