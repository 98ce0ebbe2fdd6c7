#include "base/log.h"

#include <poll.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "base/ascii.h"

namespace winnow {
namespace {

std::atomic<bool> status_is_shown = false;

spdlog::logger& Logger() {
  static spdlog::logger logger = [] {
    spdlog::logger made("winnow", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
    made.set_pattern("%^%-7l%$ %m-%d %H:%M:%S %v");
    return made;
  }();
  return logger;
}

spdlog::level::level_enum ToSpdlog(LogLevel level) {
  constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn, spdlog::level::err};
  return kLevels.at(static_cast<size_t>(level));
}

// A message may quote a request, which must neither start a line of its own nor drive the terminal.
std::string EscapeControls(std::string_view message) {
  std::string text;
  unsigned char before = 0;
  for (const unsigned char byte : message) {
    const bool is_c1 = before == 0xC2 && byte >= 0x80 && byte < 0xA0;  // Two bytes in UTF-8.
    if (is_c1) text.pop_back();
    if (is_c1 || byte < ' ' || byte == 0x7F) {
      text += fmt::format("\\x{:02x}", byte);
    } else {
      text += static_cast<char>(byte);
    }
    before = byte;
  }
  return text;
}

// A pipe that is ready takes PIPE_BUF bytes without blocking.
constexpr size_t kMaxMessageBytes = 3800;

bool IsWritable(int patience_ms) {
  pollfd log{.fd = STDERR_FILENO, .events = POLLOUT};
  return poll(&log, 1, patience_ms) != 0;
}

}  // namespace

void SetLogLevel(LogLevel level) { Logger().set_level(ToSpdlog(level)); }

std::optional<LogLevel> FindLogLevel(std::string_view name) {
  const auto is = [name](std::string_view known) { return EqualButForCase(name, known); };
  if (is("NOTSET") || is("DEBUG")) return LogLevel::kDebug;
  if (is("INFO")) return LogLevel::kInfo;
  if (is("WARNING") || is("WARN")) return LogLevel::kWarning;
  if (is("ERROR") || is("CRITICAL") || is("FATAL")) return LogLevel::kError;
  return std::nullopt;
}

void WriteLog(LogLevel level, std::string_view message) {
  if (!Logger().should_log(ToSpdlog(level))) return;
  static std::mutex mutex;
  static int64_t lost_lines = 0;
  const std::scoped_lock lock(mutex);
  if (!IsWritable(/*patience_ms=*/lost_lines == 0 ? 100 : 0)) {
    ++lost_lines;
    return;
  }
  ShowStatus("");
  if (lost_lines > 0) Logger().warn("{} lines were lost, since nothing read the log", std::exchange(lost_lines, 0));
  Logger().log(ToSpdlog(level), EscapeControls(message.substr(0, kMaxMessageBytes)).substr(0, kMaxMessageBytes));
}

bool LogIsTerminal() {
  static const bool terminal = isatty(STDERR_FILENO) != 0;
  return terminal;
}

void ShowStatus(std::string_view status) {
  const bool was_shown = status_is_shown.exchange(!status.empty());
  if ((was_shown || !status.empty()) && IsWritable(0)) std::fputs(fmt::format("\r{}\x1B[K", status).c_str(), stderr);
}

}  // namespace winnow
