// Lets the Python tests call the text layer: one JSON request a line on standard input, one reply a line on standard
// output. A reply is {"result": ...}, or {"error": message} if the call threw Error.

#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <string>

#include "base/error.h"
#include "text/chat_template.h"
#include "text/detokenizer.h"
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

Json Answer(const Json& request) {
  const std::string call = request.at("call");
  const std::string folder = request.at("folder");
  if (call == "render") return Render(folder, request);
  const Tokenizer& tokenizer = TokenizerOf(folder);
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
