#include "cli/flags/compilation_config.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <string>

#include "base/ascii.h"
#include "base/json.h"
#include "base/log.h"

namespace winnow {
namespace {

constexpr const char* kModeKey = "cudagraph_mode";

GraphMode ReadMode(const Json& value) {
  const std::string name = value.is_string() ? AsciiUpper(value.get<std::string>()) : "";
  // In vLLM it also covers mixed steps, which here take pieces.
  if (name == "FULL") return GraphMode::kFullAndPiecewise;
  const auto* found = std::ranges::find(kGraphModeNames, name);
  if (found == kGraphModeNames.end()) {
    throw WrongValue(kModeKey, fmt::format("{} or FULL", fmt::join(kGraphModeNames, ", ")), value);
  }
  return static_cast<GraphMode>(found - kGraphModeNames.begin());
}

}  // namespace

void ParseCompilationConfig(std::string_view json, EngineOptions& options) {
  const auto ignore = [](std::string_view what) {
    LogInfo("{} in --compilation-config has no effect. Nothing is compiled at start-up", what);
  };
  if (json.size() == 1 && json[0] >= '0' && json[0] <= '3') return ignore("A level");  // As older vLLM takes it.
  const Json config = ParseJsonObject(json, "the value");
  for (const auto& item : config.items()) {
    if (item.key() != kModeKey) ignore(item.key());
  }
  if (const Json* mode = JsonObject(config).Find(kModeKey)) options.cudagraph_mode = ReadMode(*mode);
}

}  // namespace winnow
