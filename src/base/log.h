#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

// The log goes to standard error, so that standard output carries only a command's result.
namespace winnow {

enum class LogLevel : uint8_t { kDebug, kInfo, kWarning, kError };

void SetLogLevel(LogLevel level);
// By Python's name for it, in any case. Those beyond either end give the nearest.
std::optional<LogLevel> FindLogLevel(std::string_view name);

// Drops the line rather than wait for a reader that has stopped.
void WriteLog(LogLevel level, std::string_view message);

bool LogIsTerminal();
// For a terminal: one line, which the next status or log line replaces. An empty one only erases.
void ShowStatus(std::string_view status);

template <typename... Args>
void LogDebug(fmt::format_string<Args...> format, Args&&... args) {
  WriteLog(LogLevel::kDebug, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void LogInfo(fmt::format_string<Args...> format, Args&&... args) {
  WriteLog(LogLevel::kInfo, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void LogWarning(fmt::format_string<Args...> format, Args&&... args) {
  WriteLog(LogLevel::kWarning, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void LogError(fmt::format_string<Args...> format, Args&&... args) {
  WriteLog(LogLevel::kError, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace winnow
