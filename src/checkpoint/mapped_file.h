#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>

namespace winnow {

// A whole file, for reading. If a page of it is gone when it is touched, because the file was cut short or its disk has
// failed, the process ends with status 1 and a message that names the file.
class MappedFile {
 public:
  // Throws Error.
  explicit MappedFile(std::filesystem::path path);

  std::span<const std::byte> bytes() const { return {static_cast<const std::byte*>(mapping_.get()), size_}; }

  // Throws Error if it has been written since it was mapped. What was read may then be partly old and partly new.
  void RequireUnchanged() const;

 private:
  std::filesystem::path path_;
  std::filesystem::file_time_type written_;
  size_t size_ = 0;
  std::shared_ptr<void> mapping_;
};

// Starts to read that part of a mapped file into the page cache, in large requests. Page faults would read it a little
// at a time, each after the last.
void ReadAhead(std::span<const std::byte> bytes);

}  // namespace winnow
