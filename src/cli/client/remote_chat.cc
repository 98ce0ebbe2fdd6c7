#include "cli/client/remote_chat.h"

#include <nlohmann/json.hpp>

#include <chrono>
#include <utility>

#include "base/environment.h"
#include "base/log.h"
#include "cli/client/chat_stream.h"
#include "cli/client/http_client.h"

namespace winnow {
namespace {

constexpr std::chrono::hours kPatience{1};  // Another server may be silent for all of a long prefill.

int AbortIfStopped(void* stop, curl_off_t /*unused*/, curl_off_t /*unused*/, curl_off_t /*unused*/,
                   curl_off_t /*unused*/) {
  return *static_cast<const std::atomic<bool>*>(stop) ? 1 : 0;
}

}  // namespace

RemoteChat::RemoteChat(const std::string& url, const std::optional<std::string>& api_key, std::string model)
    : url_(BaseUrl(url)),
      model_(std::move(model)),
      unsent_key_(api_key ? std::nullopt : Variable("OPENAI_API_KEY")),
      headers_(JsonHeaders(api_key)) {
  std::string body;
  curl_.Reset(url_ + "/v1/models");
  Perform([&](std::string_view bytes) { body += bytes; }, false);
  const Json list = ParseJsonObject(body, "The list of models");
  const std::vector<JsonObject> models = JsonObject(list).Objects("data");
  if (!model_.empty()) return;
  if (models.empty()) throw Error("{} lists no model", ShownUrl());
  model_ = models.front().Get<std::string>("id");
}

std::string RemoteChat::ShownUrl() const { return WithoutCredentials(url_); }

std::string RemoteChat::Reply(Json request, const std::atomic<bool>& stop) {
  using Steady = std::chrono::steady_clock;
  request.update({{"model", model_}, {"stream", true}, {"stream_options", {{"include_usage", true}}}});
  const std::string body = DumpJson(request);
  curl_.Reset(url_ + "/v1/chat/completions");
  curl_.Set(CURLOPT_POSTFIELDS, body.c_str());

  ChatStream stream;
  AnswerPrinter printer;
  const Steady::time_point start = Steady::now();
  std::optional<Steady::time_point> first;
  const auto print = [&](std::string_view bytes) {
    for (const AnswerPiece& piece : stream.Push(bytes)) {
      if (!first && !piece.text.empty()) first = Steady::now();
      printer.Print(piece);
    }
  };
  Perform(print, stop);
  if (!stop && !stream.has_ended()) throw Error("{} closed the connection before the answer ended", ShownUrl());

  const std::chrono::duration<double> waited = first.value_or(Steady::now()) - start;
  const std::chrono::duration<double> written = Steady::now() - start - waited;
  printer.End(stop ? "Stopped"
                   : DescribeSpeed(stream.prompt_tokens(), waited.count(), stream.completion_tokens(),
                                   static_cast<double>(stream.completion_tokens() - 1) / written.count()));
  return printer.content();
}

void RemoteChat::Perform(const CurlRequest::Sink& sink, const std::atomic<bool>& stop) {
  std::string refusal;
  curl_.Set(CURLOPT_HTTPHEADER, headers_.get());
  curl_.Set(CURLOPT_XFERINFOFUNCTION, AbortIfStopped);
  curl_.Set(CURLOPT_XFERINFODATA, &stop);
  curl_.Set(CURLOPT_NOPROGRESS, 0L);
  curl_.ReceiveWith([&](std::string_view bytes) { curl_.Status() == 200 ? sink(bytes) : void(refusal += bytes); },
                    kPatience);
  const CURLcode result = curl_.Perform();
  if (stop) return;
  if (result != CURLE_OK) throw Error("Cannot talk to {}: {}", ShownUrl(), curl_easy_strerror(result));
  if (curl_.Status() == 200) return;
  if (curl_.Status() == 401 && unsent_key_) {
    LogInfo("The server wants a key, and gets $OPENAI_API_KEY");
    headers_ = JsonHeaders(std::exchange(unsent_key_, std::nullopt));
    return Perform(sink, stop);
  }
  const Json error = ParseJsonObjectOrEmpty(refusal).value("error", Json());
  throw Error("{} answered {}: {:.400}{}", ShownUrl(), curl_.Status(),
              error.contains("message") && error["message"].is_string() ? error["message"].get<std::string>() : refusal,
              curl_.Status() == 401 ? ". Give its key in $OPENAI_API_KEY or --api-key" : "");
}

}  // namespace winnow
