#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "base/json.h"

namespace winnow {

// Reads the parts of a message's content, in any of the three protocols, for a model that knows only text. Agents send
// their whole history with each request, so a part that was refused once would end the conversation for good.
class ContentParts {
 public:
  // `stand_in` gives what the chat template writes for a part of this type, or nothing.
  explicit ContentParts(const std::function<std::string(std::string_view type)>& stand_in);

  // A part's own text, or else a note that it was left out. Throws FieldError for a type that no protocol has.
  std::string Text(const JsonObject& part) const;
  // Of a field that is a string or a list of parts, which are joined by newlines.
  std::string Text(const JsonObject& holder, std::string_view name) const;

 private:
  std::string DocumentText(const JsonObject& document) const;

  std::map<std::string, std::string, std::less<>> notes_;  // By medium.
};

}  // namespace winnow
