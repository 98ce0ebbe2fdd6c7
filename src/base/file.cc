#include "base/file.h"

#include <iconv.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace winnow {
namespace {

// As PowerShell's > writes it. The library reads the byte order from the mark.
std::string FromUtf16(std::string bytes, const std::filesystem::path& path) {
  std::string text(2 * bytes.size(), '\0');
  char* from = bytes.data();
  char* to = text.data();
  size_t unread = bytes.size();
  size_t room = text.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  if (unread > 0) throw Error("{} starts as UTF-16, but cannot be read as that; save it as UTF-8", path.string());
  text.resize(text.size() - room);
  return text;
}

}  // namespace

void RefuseLfsPointer(std::string_view contents, const std::filesystem::path& path) {
  if (contents.starts_with("version https://git-lfs")) {
    throw Error("{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder", path.string());
  }
}

std::string ReadTextFile(const std::filesystem::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) throw Error("cannot read {}: {}", path.string(), std::generic_category().message(errno));
  if (std::filesystem::is_directory(path)) throw Error("cannot read {}: it is a folder", path.string());
  std::ostringstream contents;
  contents << file.rdbuf();
  std::string text = std::move(contents).str();
  RefuseLfsPointer(text, path);
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) return FromUtf16(std::move(text), path);
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  return text;
}

std::string ReadPythonJson(const std::filesystem::path& path) {
  static constexpr std::string_view kWords[] = {"NaN", "Infinity", "-Infinity"};
  std::string text = ReadTextFile(path);
  // An index of weights has tens of megabytes, and none of these words.
  const auto is_absent = [&](std::string_view word) { return text.find(word) == std::string::npos; };
  if (std::ranges::all_of(kWords, is_absent)) return text;
  std::string json;
  bool quoted = false;
  for (std::string_view rest = text; !rest.empty();) {
    const auto* word = std::ranges::find_if(kWords, [&](std::string_view each) { return rest.starts_with(each); });
    const bool is_word = !quoted && word != std::end(kWords);
    const std::string_view piece = is_word ? *word : rest.substr(0, rest.front() == '\\' ? 2 : 1);
    quoted ^= piece == "\"";
    if (is_word) json += '"';
    json += piece;
    if (is_word) json += '"';
    rest.remove_prefix(piece.size());
  }
  return json;
}

void WriteTextFile(const std::filesystem::path& path, std::string_view text) {
  std::ofstream file(path, std::ios::binary);
  if (file << text) file.close();
  if (!file) throw Error("cannot write {}: {}", path.string(), std::generic_category().message(errno));
}

TempFolder::TempFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "winnow-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) {
    throw Error("cannot make the folder {}: {}", pattern, std::generic_category().message(errno));
  }
  path_ = pattern;
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path TempFolder::Write(const std::filesystem::path& name, std::string_view contents) const {
  std::filesystem::path file = path_ / name;
  std::filesystem::remove(file);
  WriteTextFile(file, contents);
  return file;
}

void FlushStandardOutput() {
  if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return;
  throw Error("cannot write to standard output: {}", std::generic_category().message(errno));
}

bool StaysInFolder(const std::filesystem::path& name) {
  return name.is_relative() && name.has_filename() && name.native().find('\0') == std::string::npos &&
         std::ranges::none_of(name, [](const std::filesystem::path& part) { return part == ".."; });
}

}  // namespace winnow
