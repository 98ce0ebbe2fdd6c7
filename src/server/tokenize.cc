#include "server/tokenize.h"

#include <nlohmann/json.hpp>

#include <vector>

#include "base/file.h"
#include "server/reply/outbox.h"
#include "server/request_fields.h"

namespace winnow {
namespace {

std::vector<int32_t> Encode(const ServedModel& model, const JsonObject& fields) {
  if (fields.Find("messages") == nullptr) {
    return model.RequireTokenizer("prompt").Encode(fields.Get<std::string>("prompt"),
                                                   fields.Find<bool>("add_special_tokens").value_or(true));
  }
  if (fields.Find("prompt") != nullptr) throw FieldError("prompt", "prompt and messages cannot both be given");
  fields.Refuse({{"chat_template"}, {"documents", "[]"}});
  return model.EncodeChat(fields);
}

}  // namespace

HttpResponse Tokenize(const ServedModel& model, const JsonObject& fields) {
  const std::vector<int32_t> tokens = Encode(model, fields);
  Outbox outbox;
  Json body = {{"count", tokens.size()}, {"max_model_len", model.info().max_model_len}};
  body["tokens"] = outbox.Array(tokens.size(), [&](size_t i) { return tokens[i]; });
  Json& texts = body["token_strs"];
  if (fields.Find<bool>("return_token_strs").value_or(false)) {
    texts = outbox.Array(tokens.size(), [&](size_t i) { return model.TokenText(tokens[i]); });
  }
  outbox.AddJson(body);
  HttpResponse response;
  outbox.Take(SIZE_MAX, response.body);
  return response;
}

HttpResponse Detokenize(const ServedModel& model, const JsonObject& fields) {
  const std::vector<int32_t> tokens = ReadTokenIds(fields.Require("tokens"), "tokens", model.info().vocabulary);
  const std::string text = model.RequireTokenizer("tokens").Decode(tokens, /*skip_special_tokens=*/false);
  return {.body = DumpJson({{"prompt", text}})};
}

HttpResponse DescribeTokenizer(const ServedModel& model) {
  model.RequireTokenizer("/tokenizer_info");
  const std::filesystem::path path = model.tokenizer_folder() / "tokenizer_config.json";
  Json info = exists(path) ? ParseJsonObject(ReadPythonJson(path), path.filename()) : Json::object();
  for (const auto& item : info.items()) {
    Json& value = item.value();
    if (item.key().ends_with("_token") && value.contains("content")) value = Json(value["content"]);
  }
  return {.body = DumpJson(info)};
}

}  // namespace winnow
