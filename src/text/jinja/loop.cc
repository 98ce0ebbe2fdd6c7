#include "text/jinja/loop.h"

#include <cstdint>

#include "text/jinja/budget.h"

namespace winnow::jinja {

bool Loop::Has(size_t index) {
  while (index >= accepted_.size() && examined_ < source_.AsList().size()) {
    SpendSteps(1);
    const Value& item = source_.AsList()[examined_++];
    if (!filter_ || filter_(item)) accepted_.push_back(item);
  }
  return index < accepted_.size();
}

Value Loop::Attribute(std::string_view name) {
  const auto length = [&] {
    Has(SIZE_MAX);
    return static_cast<Integer>(accepted_.size());
  };
  if (name == "index0") return round_ - 1;
  if (name == "index") return round_;
  if (name == "first") return round_ == 1;
  if (name == "last") return !Has(round_);
  if (name == "length") return length();
  if (name == "revindex") return length() - round_ + 1;
  if (name == "revindex0") return length() - round_;
  if (name == "depth") return 1;
  if (name == "depth0") return 0;
  if (name == "previtem" && round_ > 1) return accepted_[round_ - 2];
  if (name == "nextitem" && Has(round_)) return accepted_[round_];
  return Value::Undefined(name);
}

}  // namespace winnow::jinja
