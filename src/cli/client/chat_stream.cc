#include "cli/client/chat_stream.h"

#include <nlohmann/json.hpp>

#include <utility>

#include "base/json.h"
#include "text/reply/parser.h"

namespace winnow {

std::vector<AnswerPiece> ChatStream::Push(std::string_view bytes) {
  constexpr std::string_view kData = "data:";
  std::vector<AnswerPiece> pieces;
  for (const char byte : bytes) {
    if (byte != '\n' && byte != '\r') {
      line_ += byte;
      continue;
    }
    const std::string line = std::exchange(line_, {});
    if (!line.starts_with(kData)) continue;
    std::string_view data = std::string_view(line).substr(kData.size());
    if (data.starts_with(' ')) data.remove_prefix(1);
    if (data == "[DONE]") {
      has_ended_ = true;
    } else {
      pieces.push_back(Read(data));
    }
  }
  return pieces;
}

AnswerPiece ChatStream::Read(std::string_view data) {
  const Json json = ParseJsonObject(data, "The server's event");
  const JsonObject chunk(json);
  if (const auto error = chunk.Find<JsonObject>("error")) throw Error("{}", error->Get<std::string>("message"));
  if (const auto usage = chunk.Find<JsonObject>("usage")) {
    prompt_tokens_ = usage->Get<int64_t>("prompt_tokens");
    completion_tokens_ = usage->Get<int64_t>("completion_tokens");
  }
  const std::vector<JsonObject> choices = chunk.Objects("choices");
  if (choices.empty()) return {};
  has_ended_ = has_ended_ || choices.front().Find<std::string>("finish_reason");
  const auto delta = choices.front().Get<JsonObject>("delta");
  const auto field = [&](const char* name) { return delta.Find<std::string>(name).value_or(""); };
  AnswerPiece piece{.reasoning = field(delta.Find("reasoning") != nullptr ? "reasoning" : "reasoning_content"),
                    .content = field("content")};
  in_reasoning_ = in_reasoning_ || !piece.reasoning.empty();
  const bool closes = !piece.content.empty() && std::exchange(in_reasoning_, false);
  piece.text = fmt::format("{}{}{}", piece.reasoning, closes ? kThinkClose : "", piece.content);
  return piece;
}

}  // namespace winnow
