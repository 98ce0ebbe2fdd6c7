#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace winnow {

// Throws Error if these are the contents of a Git LFS pointer, which a clone without LFS has in place of a large file.
void RefuseLfsPointer(std::string_view contents, const std::filesystem::path& path);

// A text file's contents in UTF-8, without a byte-order mark. Throws Error naming the file and the cause.
std::string ReadTextFile(const std::filesystem::path& path);

// The same for JSON, in which Python may have written Infinity or NaN. Those become strings.
std::string ReadPythonJson(const std::filesystem::path& path);

// Throws Error naming the file and the cause.
void WriteTextFile(const std::filesystem::path& path, std::string_view text);

// A fresh folder, removed with its contents.
class TempFolder {
 public:
  TempFolder();  // Throws Error.
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  const std::filesystem::path& path() const { return path_; }
  // Replaces a link of that name, and does not write through it.
  std::filesystem::path Write(const std::filesystem::path& name, std::string_view contents) const;

 private:
  std::filesystem::path path_;
};

// Throws Error with the cause if anything that was printed has been lost.
void FlushStandardOutput();

// Whether `name` is a path to something within a folder. It is judged by the name alone, because the hub's cache links
// each file to a blob elsewhere.
bool StaysInFolder(const std::filesystem::path& name);

}  // namespace winnow
