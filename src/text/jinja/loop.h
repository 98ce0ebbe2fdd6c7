#pragma once

#include <cstddef>
#include <functional>
#include <string_view>

#include "text/jinja/value.h"

namespace winnow::jinja {

// The variable `loop`. As in Jinja, an item meets the filter only when it is reached or an attribute needs it, so a
// filter sees what earlier rounds assigned to a namespace.
class Loop : public Object {
 public:
  using Filter = std::function<bool(const Value&)>;

  // `items` is a list.
  Loop(Value items, Filter filter) : source_(std::move(items)), filter_(std::move(filter)) {}

  // Moves to the next item, at first to the first. False at the end.
  bool Advance() { return Has(round_++); }
  const Value& item() const { return accepted_[round_ - 1]; }

  // Drops the filter, and with it the scope that it refers to, in case the template has kept `loop`.
  void Close() { filter_ = nullptr; }

  Value Attribute(std::string_view name) override;

 private:
  bool Has(size_t index);

  Value source_;
  Filter filter_;
  size_t examined_ = 0;  // Items of `source_` that have met the filter.
  List accepted_;
  size_t round_ = 0;  // Counts from 1.
};

}  // namespace winnow::jinja
