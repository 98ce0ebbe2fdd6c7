#include "server/chat/content_parts.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "server/request_fields.h"

namespace winnow {
namespace {

// The types of part that hold no text, each with its medium.
constexpr auto kMedia = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"image", "image"},
    {"image_url", "image"},
    {"input_image", "image"},
    {"computer_screenshot", "image"},
    {"audio_url", "audio"},
    {"input_audio", "audio"},
    {"audio", "audio"},
    {"video_url", "video"},
    {"input_video", "video"},
    {"video", "video"},
    {"file", "file"},
    {"input_file", "file"},
    {"container_upload", "file"},
});

std::string Note(std::string_view medium) {
  return fmt::format("[This {} was left out, since the model reads only text.]", medium);
}

std::string Titled(const JsonObject& part, std::initializer_list<const char*> headings, const std::string& text) {
  std::vector<std::string> lines;
  for (const char* name : headings) {
    if (auto heading = part.Find<std::string>(name)) lines.push_back(std::move(*heading));
  }
  lines.push_back(text);
  return JoinLines(lines);
}

}  // namespace

ContentParts::ContentParts(const std::function<std::string(std::string_view)>& stand_in) {
  for (const char* medium : {"image", "audio", "video", "file"}) {
    const std::string own = stand_in(medium);
    notes_[medium] = own.empty() ? Note(medium) : own;
  }
}

std::string ContentParts::Text(const JsonObject& part) const {
  const std::string type = part.Get<std::string>("type");
  if (const auto* media = std::ranges::find(kMedia, type, &decltype(kMedia)::value_type::first);
      media != kMedia.end()) {
    return notes_.find(media->second)->second;
  }
  if (type == "document") return Titled(part, {"title", "context"}, DocumentText(part));
  if (type == "search_result") return Titled(part, {"title", "source"}, Text(part, "content"));
  if (type == "browser_state") return DumpJson(part.Require("tabs"));
  if (type == "refusal") return part.Get<std::string>("refusal");
  if (type == "encrypted_content") {  // Codex passes one agent's message to another so. Only OpenAI encrypts it.
    const std::string text = part.Get<std::string>("encrypted_content");
    return text.starts_with("gAAAA") ? Note("encrypted message") : text;
  }
  part.RequireOneOf("type", {"text", "input_text", "output_text", "reasoning_text", "summary_text"});
  return part.Get<std::string>("text");
}

std::string ContentParts::Text(const JsonObject& holder, std::string_view name) const {
  if (const Json* value = holder.Find(name); value != nullptr && value->is_string()) return value->get<std::string>();
  std::vector<std::string> texts;
  for (const JsonObject& part : holder.Objects(name)) texts.push_back(Text(part));
  return JoinLines(texts);
}

std::string ContentParts::DocumentText(const JsonObject& document) const {
  const JsonObject source(document.Require("source"), document.Path("source"));
  const std::string type = source.Get<std::string>("type");
  if (type == "text") return source.Get<std::string>("data");
  return type == "content" ? Text(source, "content") : notes_.at("file");
}

}  // namespace winnow
