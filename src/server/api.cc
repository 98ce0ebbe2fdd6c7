#include "server/api.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <ctime>
#include <string_view>

#include "server/chat_completions.h"
#include "server/completions.h"
#include "server/openai.h"
#include "server/tokenize.h"

namespace winnow {
namespace {

struct Call {
  ServedModel& model;
  const HttpRequest& request;
  const std::function<void()>& wake;
};

HttpResponse EngineIsDead(const std::string& failure) {
  return OpenAiError({503, fmt::format("The engine has failed: {}", failure)});
}

using Endpoint = std::function<HttpReply(const Fields&)>;

HttpReply ReadBody(const Call& call, const Endpoint& endpoint) {
  const Json body = ParseJsonObject(call.request.body, "body");
  const Fields fields(body);
  const std::string name = fields.String("model").value_or("");
  if (name.empty() || std::ranges::count(call.model.names(), name) > 0) return endpoint(fields);
  return OpenAiError(
      {404, fmt::format("The model `{}` does not exist. This server has `{}`.", name, call.model.names().front()),
       "model"});
}

template <auto kStart>
HttpReply Generate(const Call& call) {
  if (const auto failure = call.model.engine().Failure()) return EngineIsDead(*failure);
  return ReadBody(call, [&](const Fields& fields) { return kStart(call.model, fields, call.wake); });
}

template <auto kAnswer>
HttpReply Answer(const Call& call) {
  return ReadBody(call, [&](const Fields& fields) { return kAnswer(call.model, fields); });
}

HttpReply ListModels(const Call& call) {
  Json models = Json::array();
  for (const std::string& name : call.model.names()) {
    models.push_back({{"id", name},
                      {"object", "model"},
                      {"created", std::time(nullptr)},
                      {"owned_by", "winnow"},
                      {"root", call.model.root()},
                      {"parent", nullptr},
                      {"max_model_len", call.model.info().max_model_len}});
  }
  return HttpResponse{.body = DumpJson({{"object", "list"}, {"data", models}})};
}

HttpReply CheckHealth(const Call& call) {
  if (const auto failure = call.model.engine().Failure()) return EngineIsDead(*failure);
  return HttpResponse{.content_type = "text/plain"};
}

HttpReply ShowVersion(const Call& /*call*/) { return HttpResponse{.body = DumpJson({{"version", WINNOW_VERSION}})}; }

HttpReply ShowMetrics(const Call& call) {
  return HttpResponse{.body = call.model.metrics().Render(call.model.info(), call.model.engine().Stats()),
                      .content_type = "text/plain; version=0.0.4; charset=utf-8"};
}

struct Route {
  std::string_view method;
  std::string_view path;
  HttpReply (*answer)(const Call&);
};

constexpr std::array kRoutes = {
    Route{"POST", "/v1/chat/completions", Generate<StartChatCompletion>},
    Route{"POST", "/v1/completions", Generate<StartCompletion>},
    Route{"POST", "/tokenize", Answer<Tokenize>},
    Route{"POST", "/detokenize", Answer<Detokenize>},
    Route{"GET", "/v1/models", ListModels},
    Route{"GET", "/health", CheckHealth},
    Route{"GET", "/version", ShowVersion},
    Route{"GET", "/metrics", ShowMetrics},
};

}  // namespace

HttpReply Api::Handle(const HttpRequest& request, const std::function<void()>& wake) {
  const auto* route = std::ranges::find(kRoutes, request.path, &Route::path);
  if (route == kRoutes.end()) return Refuse(404, fmt::format("There is no route {}", request.path));
  if (route->method != request.method) return Refuse(405, fmt::format("{} takes only {}", route->path, route->method));
  try {
    return route->answer({model_, request, wake});
  } catch (const std::exception& error) {
    return OpenAiError(Failure::From(error));
  }
}

HttpResponse Api::Refuse(int status, const std::string& message) { return OpenAiError({status, message}); }

}  // namespace winnow
