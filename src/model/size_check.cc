#include "model/size_check.h"

#include "base/error.h"
#include "device/tensors.h"

namespace winnow {

void SizeCheck::Equals(std::string_view key, int value, int wanted) const {
  if (value != wanted) Refuse(key, value, std::to_string(wanted));
}

void SizeCheck::IsEither(std::string_view key, int value, int first, int second) const {
  if (value != first && value != second) Refuse(key, value, fmt::format("{} or {}", first, second));
}

void SizeCheck::AtMost(std::string_view key, int value, int limit) const {
  if (value > limit) Refuse(key, value, fmt::format("at most {}", limit));
}

void SizeCheck::IsAligned(std::string_view key, int value) const {
  if (value % kColumnStep != 0) Refuse(key, value, fmt::format("a multiple of {}", kColumnStep));
}

void SizeCheck::HeadsDivide(std::string_view key, int heads) const {
  if (heads % ranks_ != 0) RefuseRanks(key, heads);
}

void SizeCheck::WidthDivides(std::string_view key, int width) const {
  if (Shard{ranks_ - 1, ranks_}.Slice(width).count <= 0) RefuseRanks(key, width);
}

void SizeCheck::Refuse(std::string_view key, int value, const std::string& rule) const {
  throw Error("{}: {} is {}; it must be {}", file_.string(), key, value, rule);
}

void SizeCheck::RefuseRanks(std::string_view key, int value) const {
  throw Error("--tensor-parallel-size is {}, which does not divide the model's {} of {}", ranks_, key, value);
}

}  // namespace winnow
