#include "text/schema/known_patterns.h"

#include <fmt/core.h>

namespace winnow {

std::optional<std::string> FormatPattern(std::string_view format) {
  constexpr std::string_view kDate =
      R"([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31))";
  constexpr std::string_view kTime = R"(([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d))";
  constexpr std::string_view kLabel = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?";
  constexpr std::string_view kByte = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  if (format == "date") return fmt::format("^{}$", kDate);
  if (format == "time") return fmt::format("^{}$", kTime);
  if (format == "date-time") return fmt::format("^{}T{}$", kDate, kTime);
  if (format == "hostname") return fmt::format(R"(^({0}\.){{0,5}}{0}$)", kLabel);
  if (format == "email") return fmt::format(R"(^[\w+-]+(\.[\w+-]+){{0,3}}@({}\.){{1,4}}[A-Za-z]{{2,24}}$)", kLabel);
  if (format == "ipv4") return fmt::format(R"(^({0}\.){{3}}{0}$)", kByte);
  if (format == "uuid") return "^[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}$";
  if (format == "uri") return R"(^[A-Za-z][A-Za-z0-9+.-]{0,31}:[\w.~!$&'()*+,;=:@/?#%-]+$)";
  return std::nullopt;
}

std::string WithoutKnownLookahead(std::string_view pattern) {
  constexpr std::string_view kZodsEmail =
      R"(^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$)";
  constexpr std::string_view kPydanticsDecimal = R"(^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$)";
  if (pattern == kZodsEmail) return FormatPattern("email").value_or("");
  return std::string(pattern == kPydanticsDecimal ? R"(^[+-]?\d+(\.\d+)?$)" : pattern);
}

}  // namespace winnow
