#include "server/chat/plain_text.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <utility>

#include "text/jinja/strings.h"
#include "text/reply/parser.h"

namespace winnow {
namespace {

constexpr size_t kNone = std::string_view::npos;

// The text around a call is marked apart from it, so `call` starts and ends with tags.
std::string MarkAllButTags(const Tokenizer& tokenizer, std::string_view call, const CallFormat& format) {
  const std::array tags = {format.open,       format.close,       format.key_open,   format.key_close,
                           format.value_open, format.value_close, format.block_open, format.block_close};
  std::string marked;
  size_t done = 0;
  for (size_t at = call.find('<'); at != kNone; at = call.find('<', at + 1)) {
    const auto* tag = std::ranges::find_if(
        tags, [&](std::string_view each) { return !each.empty() && call.substr(at).starts_with(each); });
    if (tag == tags.end()) continue;
    marked.append(tokenizer.MarkAsText(call.substr(done, at - done))).append(*tag);
    done = at + tag->size();
  }
  return marked;
}

std::string MarkAllButCalls(const Tokenizer& tokenizer, std::string_view text) {
  for (const CallFormat& format : {kDsmlCalls, kGlmCalls}) {  // GLM's tags include those of JSON calls.
    const bool has_block = !format.block_open.empty() && text.find(format.block_open) != kNone;
    const std::string_view close = has_block ? format.block_close : format.close;
    const size_t start = text.find(has_block ? format.block_open : format.open);
    const size_t last = text.rfind(close);
    if (last == kNone || last < start) continue;
    const size_t end = last + close.size();
    return tokenizer.MarkAsText(text.substr(0, start)) +
           MarkAllButTags(tokenizer, text.substr(start, end - start), format) + tokenizer.MarkAsText(text.substr(end));
  }
  return tokenizer.MarkAsText(text);
}

}  // namespace

void MarkAsText(const Tokenizer& tokenizer, Json& value) {
  if (value.is_string()) {
    value = tokenizer.MarkAsText(value.get_ref<const std::string&>());
  } else if (value.is_array()) {
    for (Json& item : value) MarkAsText(tokenizer, item);
  } else if (value.is_object()) {
    Json::object_t marked;
    marked.reserve(value.size());
    for (auto& [key, member] : value.get_ref<Json::object_t&>()) {
      MarkAsText(tokenizer, marked.emplace_back(tokenizer.MarkAsText(key), std::move(member)).second);
    }
    value = std::move(marked);
  }
}

std::string MarkReplyAsText(const Tokenizer& tokenizer, std::string_view content, MarkupInContent markup) {
  std::string marked;
  if (const std::string_view bare = jinja::Strip(content, jinja::Side::kLeft);
      markup.opened_reasoning && bare.starts_with(kThinkOpen)) {
    marked = content.substr(0, content.size() - bare.size() + kThinkOpen.size());
    content.remove_prefix(marked.size());
    markup.reasoning = true;
  }
  if (const size_t end = content.find(kThinkClose); markup.reasoning && end != kNone) {
    marked.append(tokenizer.MarkAsText(content.substr(0, end))).append(kThinkClose);
    content.remove_prefix(end + kThinkClose.size());
  }
  return marked + (markup.calls ? MarkAllButCalls(tokenizer, content) : tokenizer.MarkAsText(content));
}

}  // namespace winnow
