#include "base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <memory>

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

}  // namespace

void SetLogLevel(LogLevel level) { Logger().set_level(ToSpdlog(level)); }

void WriteLog(LogLevel level, std::string_view message) {
  ShowStatus("");
  Logger().log(ToSpdlog(level), message);
}

bool LogIsTerminal() {
  static const bool terminal = isatty(STDERR_FILENO) != 0;
  return terminal;
}

void ShowStatus(std::string_view status) {
  const bool was_shown = status_is_shown.exchange(!status.empty());
  if (was_shown || !status.empty()) std::fputs(fmt::format("\r{}\x1B[K", status).c_str(), stderr);
}

}  // namespace winnow
