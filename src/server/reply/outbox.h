#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/json.h"

namespace winnow {

// What a reply has still to send. A long array in it is made an element at a time, as the client takes them: as JSON
// values, a token's logprobs take fifty times the memory that the engine gives them.
class Outbox {
 public:
  using Element = std::function<Json(size_t index)>;

  // Stands for an array in the next value that is added. `element` is called for each index in turn, at once or later,
  // and may itself use this.
  Json Array(size_t size, Element element);

  // Stands for `value` in any number of those that are added, and holds only its text.
  Json Compact(const Json& value);

  void AddText(std::string_view text);
  void AddJson(const Json& value);
  // One server-sent event, which has a name unless that is empty.
  void AddEvent(std::string_view name, const Json& data);

  bool empty() const { return pieces_.empty(); }
  // Appends to `bytes` until they number `enough`, or nothing is left.
  void Take(size_t enough, std::string& bytes);

 private:
  struct Elements {
    Element element;
    size_t size = 0;
    size_t next = 0;
  };

  void AddParts(const Json& value);

  std::deque<std::variant<std::string, Elements>> pieces_;
  std::vector<Elements> promised_;  // By Array. Each stands in a value as a binary one, whose subtype is its index.
  size_t unplaced_ = 0;             // Of those.
  bool has_compact_ = false;        // Each is a binary value without a subtype.
};

}  // namespace winnow
