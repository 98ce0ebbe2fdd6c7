#include "server/reply/outbox.h"

#include <nlohmann/json.hpp>

#include <iterator>
#include <utility>

namespace winnow {

Json Outbox::Array(size_t size, Element element) {
  constexpr size_t kLongestAtOnce = 8;
  if (size > kLongestAtOnce) {
    promised_.push_back({std::move(element), size});
    ++unplaced_;
    return Json::binary({}, promised_.size() - 1);
  }
  Json array = Json::array();
  for (size_t i = 0; i < size; ++i) array.push_back(element(i));
  return array;
}

Json Outbox::Compact(const Json& value) {
  has_compact_ = true;
  const std::string text = DumpJson(value);
  return Json::binary({text.begin(), text.end()});
}

void Outbox::AddText(std::string_view text) {
  if (text.empty()) return;
  if (pieces_.empty() || !std::holds_alternative<std::string>(pieces_.back())) pieces_.emplace_back();
  std::get<std::string>(pieces_.back()) += text;
}

void Outbox::AddJson(const Json& value) {
  AddParts(value);
  if (unplaced_ == 0) promised_.clear();
}

void Outbox::AddParts(const Json& value) {
  if (value.is_binary() && !value.get_binary().has_subtype()) {
    return AddText({reinterpret_cast<const char*>(value.get_binary().data()), value.get_binary().size()});
  }
  if (value.is_binary()) {
    AddText("[");
    pieces_.emplace_back(std::move(promised_.at(value.get_binary().subtype())));
    --unplaced_;
    return AddText("]");
  }
  if ((unplaced_ == 0 && !has_compact_) || !value.is_structured()) return AddText(DumpJson(value));
  AddText(value.is_array() ? "[" : "{");
  for (auto member = value.begin(); member != value.end(); ++member) {
    if (member != value.begin()) AddText(",");
    if (value.is_object()) AddText(DumpJson(member.key()) + ':');
    AddParts(*member);
  }
  AddText(value.is_array() ? "]" : "}");
}

void Outbox::AddEvent(std::string_view name, const Json& data) {
  AddText(name.empty() ? "data: " : fmt::format("event: {}\ndata: ", name));
  AddJson(data);
  AddText("\n\n");
}

void Outbox::Take(size_t enough, std::string& bytes) {
  while (bytes.size() < enough && !pieces_.empty()) {
    if (const auto* text = std::get_if<std::string>(&pieces_.front())) {
      bytes += *text;
      pieces_.pop_front();
    } else if (auto& array = std::get<Elements>(pieces_.front()); array.next == array.size) {
      pieces_.pop_front();
    } else {  // The next element's pieces go to the front.
      if (array.next > 0) bytes += ',';
      const Json element = array.element(array.next++);
      if (!element.is_structured() && !element.is_binary()) {
        bytes += DumpJson(element);
        continue;
      }
      auto pieces = std::exchange(pieces_, {});
      AddJson(element);
      pieces.insert(pieces.begin(), std::move_iterator(pieces_.begin()), std::move_iterator(pieces_.end()));
      pieces_ = std::move(pieces);
    }
  }
}

}  // namespace winnow
