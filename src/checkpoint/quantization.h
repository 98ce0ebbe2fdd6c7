#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "checkpoint/json_object.h"

namespace winnow {

// `quantization_config`, for block FP8.
struct Quantization {
  int block_rows = 0;
  int block_cols = 0;
  std::set<std::string, std::less<>> skipped;

  // Whether a module stays unquantised: its name starts or ends with an entry of `skipped`, in whole dotted parts.
  bool Skips(std::string_view module) const;
};

// `config` is the folder's config.json. Throws Error naming the key, for a scheme that we cannot run.
std::optional<Quantization> ReadQuantization(const std::filesystem::path& folder, const JsonObject& config);

}  // namespace winnow
