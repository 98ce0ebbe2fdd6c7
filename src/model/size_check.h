#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "model/shard.h"

namespace winnow {

// Checks a model's sizes. Each method throws Error, which names the size by its `key` in config.json.
class SizeCheck {
 public:
  SizeCheck(const std::filesystem::path& folder, int ranks) : file_(folder / "config.json"), ranks_(ranks) {}

  // The limits of device/tensors.h.
  void Equals(std::string_view key, int value, int wanted) const;
  void IsEither(std::string_view key, int value, int first, int second) const;
  void AtMost(std::string_view key, int value, int limit) const;
  void IsAligned(std::string_view key, int value) const;  // To kColumnStep.

  // That every tensor-parallel rank gets equally many heads, or a part of a width.
  void HeadsDivide(std::string_view key, int heads) const;
  void WidthDivides(std::string_view key, int width) const;

 private:
  [[noreturn]] void Refuse(std::string_view key, int value, const std::string& rule) const;
  [[noreturn]] void RefuseRanks(std::string_view key, int value) const;

  std::filesystem::path file_;
  int ranks_;
};

}  // namespace winnow
