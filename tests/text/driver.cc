// Lets the Python tests call the text layer: one JSON request a line on standard input, one reply a line on standard
// output. A reply is {"result": ...}, or {"error": message} if the call threw Error.

#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <string>

#include "base/error.h"
#include "text/chat_template.h"
#include "text/detokenizer.h"
#include "text/reply/parser.h"
#include "text/tokenizer.h"

namespace winnow {
namespace {

using Json = nlohmann::ordered_json;

const Tokenizer& TokenizerOf(const std::string& folder) {
  static std::map<std::string, Tokenizer> tokenizers;
  return tokenizers.try_emplace(folder, folder).first->second;
}

Json Decode(const Tokenizer& tokenizer, const std::vector<int32_t>& ids, bool skip_special_tokens) {
  Detokenizer detokenizer(tokenizer, skip_special_tokens);
  Json pieces = Json::array();
  for (const int32_t id : ids) pieces.push_back(detokenizer.Push(id));
  pieces.push_back(detokenizer.Finish());
  return {{"text", tokenizer.Decode(ids, skip_special_tokens)}, {"pieces", pieces}};
}

Json Render(const std::string& folder, const Json& request) {
  const Json& source = request.at("source");
  const auto chat = source.is_null() ? ChatTemplate::Load(folder) : ChatTemplate(source.get<std::string>(), folder);
  if (!chat) return nullptr;
  return chat->Render(request.at("messages"), request.at("tools"), request.at("add_generation_prompt"),
                      request.at("kwargs"));
}

// Each part is its kind, or its tool's name, and its text.
Json Parse(const Tokenizer& tokenizer, const Json& request) {
  const std::map<std::string, CallFormat> formats = {{"glm", kGlmCalls}, {"dsml", kDsmlCalls}, {"json", kJsonCalls}};
  ReplySyntax syntax{.reasoning = true, .calls = formats.at(request.at("calls")), .max_calls = request.at("max_calls")};
  for (const auto& tool : request.at("tools").items()) syntax.tools.Add(tool.key(), &tool.value());
  ReplyParser parser(syntax, tokenizer, tokenizer.Encode(request.at("prompt").get<std::string>(), false));
  for (const size_t offset : request.at("marks")) parser.MarkControlToken(offset);
  std::vector<ReplyPart> parts;
  for (const Json& piece : request.at("pieces")) parser.Push(piece.get<std::string>(), parts);
  parser.Finish(request.at("cut"), parts);

  Json listed = Json::array();
  for (const ReplyPart& part : parts) {
    const std::string kind = part.kind == ReplyPart::Kind::kReasoning ? "reasoning" : "content";
    listed.push_back(Json::array({part.name.empty() ? kind : part.name, part.text}));
  }
  return {{"parts", listed}, {"whole", parser.has_whole_calls()}};
}

Json Answer(const Json& request) {
  const std::string call = request.at("call");
  const std::string folder = request.at("folder");
  if (call == "render") return Render(folder, request);
  const Tokenizer& tokenizer = TokenizerOf(folder);
  if (call == "parse") return Parse(tokenizer, request);
  if (call == "decode") return Decode(tokenizer, request.at("ids"), request.at("skip_special_tokens"));
  WINNOW_CHECK(call == "encode");
  return tokenizer.Encode(request.at("text").get<std::string>(), request.at("add_special_tokens"));
}

void Serve() {
  for (std::string line; std::getline(std::cin, line);) {
    Json reply;
    try {
      reply["result"] = Answer(Json::parse(line));
    } catch (const Error& error) {
      reply = {{"error", error.what()}};
    }
    std::cout << reply << '\n' << std::flush;
  }
}

}  // namespace
}  // namespace winnow

int main() {
  std::ios::sync_with_stdio(false);
  winnow::Serve();
}
