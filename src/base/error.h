#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace winnow {

// A failure whose message tells the user what to change.
class Error : public std::runtime_error {
 public:
  template <typename... Args>
  explicit Error(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

// The server has too much to do already. The same request may succeed later.
class Overloaded : public Error {
 public:
  using Error::Error;
};

// A bad value in one request. It fails that request and no other.
class FieldError : public Error {
 public:
  template <typename... Args>
  FieldError(std::string field, fmt::format_string<Args...> format, Args&&... args)
      : Error(format, std::forward<Args>(args)...), field_(std::move(field)) {}

  const std::string& field() const { return field_; }

 private:
  std::string field_;
};

[[noreturn]] void FailCheck(const char* condition, const char* file, int line);

}  // namespace winnow

// Asserts, in every build, what only a bug of ours can break. Throws std::logic_error.
#define WINNOW_CHECK(condition) ((condition) ? void() : ::winnow::FailCheck(#condition, __FILE__, __LINE__))
