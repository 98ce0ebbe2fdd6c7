#include "server/request_fields.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace winnow {

FieldError Renamed(const FieldError& error,
                   std::initializer_list<std::pair<std::string_view, std::string_view>> names) {
  const std::string_view message = error.what();
  for (const auto& [ours, theirs] : names) {
    if (error.field() != ours) continue;
    if (!message.starts_with(ours)) return {std::string(theirs), "{}", message};
    return {std::string(theirs), "{}{}", theirs, message.substr(ours.size())};
  }
  return error;
}

std::string JoinLines(const std::vector<std::string>& texts) { return fmt::format("{}", fmt::join(texts, "\n")); }

std::vector<int32_t> ReadTokenIds(const Json& list, const std::string& field, int vocabulary) {
  if (!list.is_array()) throw WrongValue(field, "a list of token ids", list);
  std::vector<int32_t> ids;
  ids.reserve(list.size());
  for (const Json& item : list) {
    const std::optional<int64_t> id = AsInteger(item);
    if (!id || *id < 0 || *id >= vocabulary) {
      throw WrongValue(field, fmt::format("made of token ids from 0 to {}", vocabulary - 1), item);
    }
    ids.push_back(static_cast<int32_t>(*id));
  }
  return ids;
}

}  // namespace winnow
