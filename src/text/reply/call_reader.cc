#include "text/reply/call_reader.h"

#include <algorithm>

namespace winnow {

bool CallFormat::HasInTag(std::string_view text) const {
  const auto tags = {open, close, key_open, key_close, value_open, value_close};
  return std::ranges::any_of(tags, [&](std::string_view tag) { return tag.find(text) != std::string_view::npos; });
}

std::unique_ptr<CallReader> CallReader::For(const CallFormat& format, const Tools& tools, bool well_formed) {
  return format.key_open.empty() ? MakeJsonCallReader(format, tools) : MakeTaggedCallReader(format, tools, well_formed);
}

}  // namespace winnow
