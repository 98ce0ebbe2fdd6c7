#include "base/file.h"

#include <cerrno>
#include <fstream>
#include <sstream>
#include <string_view>
#include <system_error>

#include "base/error.h"

namespace winnow {

std::string ReadTextFile(const std::filesystem::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) throw Error("cannot read {}: {}", path.string(), std::generic_category().message(errno));
  if (std::filesystem::is_directory(path)) throw Error("cannot read {}: it is a folder", path.string());
  std::ostringstream contents;
  contents << file.rdbuf();
  std::string text = std::move(contents).str();
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  return text;
}

}  // namespace winnow
