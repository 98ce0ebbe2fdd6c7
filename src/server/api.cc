#include "server/api.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <ctime>
#include <string_view>

#include "base/cancellation.h"
#include "server/anthropic/messages.h"
#include "server/http/access.h"
#include "server/openai/chat_completions.h"
#include "server/openai/common.h"
#include "server/openai/completions.h"
#include "server/openai/responses.h"
#include "server/tokenize.h"

namespace winnow {
namespace {

struct Call {
  ServedModel& model;
  const HttpRequest& request;
  std::string_view path;
  const std::function<void()>& wake;
};

// In the words of the protocol that `path` belongs to.
HttpResponse Fail(std::string_view path, const Failure& failure) {
  return path.starts_with("/v1/messages") ? AnthropicError(failure) : OpenAiError(failure);
}

HttpResponse EngineIsDead(const Call& call, const std::string& failure) {
  return Fail(call.path, {503, fmt::format("The engine has failed: {}", failure)});
}

using Endpoint = std::function<HttpReply(const JsonObject&)>;

HttpReply ReadBody(const Call& call, const Endpoint& endpoint) {
  const Json body = ParseJsonObject(call.request.body, "body");
  const JsonObject fields(body);
  const std::string name = fields.Find<std::string>("model").value_or("");
  if (name.empty() || call.model.IsNamed(name)) return endpoint(fields);
  return Fail(
      call.path,
      {404,
       fmt::format(
           "The model `{}` does not exist. This server has `{}`. With --served-model-name '*' it takes any name.", name,
           call.model.names().front()),
       "model"});
}

template <auto kStart>
HttpReply Generate(const Call& call) {
  if (const auto failure = call.model.engine().Failure()) return EngineIsDead(call, *failure);
  return ReadBody(call, [&](const JsonObject& fields) { return kStart(call.model, fields, call.wake); });
}

template <auto kAnswer>
HttpReply Answer(const Call& call) {
  return ReadBody(call, [&](const JsonObject& fields) { return kAnswer(call.model, fields); });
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
  if (const auto failure = call.model.engine().Failure()) return EngineIsDead(call, *failure);
  return HttpResponse{.content_type = "text/plain"};
}

HttpReply ShowVersion(const Call& /*call*/) { return HttpResponse{.body = DumpJson({{"version", WINNOW_VERSION}})}; }

HttpReply ShowMetrics(const Call& call) {
  return HttpResponse{.body = call.model.metrics().Render(call.model.info(), call.model.engine().Stats()),
                      .content_type = "text/plain; version=0.0.4; charset=utf-8"};
}

HttpReply ShowTokenizer(const Call& call) {
  if (call.model.api().tokenizer_info_endpoint) return DescribeTokenizer(call.model);
  return OpenAiError({404, "/tokenizer_info is off: see --enable-tokenizer-info-endpoint"});
}

struct Route {
  std::string_view method;
  std::string_view path;
  HttpReply (*answer)(const Call&);
};

constexpr std::array kRoutes = {
    Route{"POST", "/v1/chat/completions", Generate<StartChatCompletion>},
    Route{"POST", "/v1/completions", Generate<StartCompletion>},
    Route{"POST", "/v1/responses", Generate<StartResponse>},
    Route{"POST", "/v1/messages", Generate<StartMessage>},
    Route{"POST", "/v1/messages/count_tokens", Answer<CountMessageTokens>},
    Route{"POST", "/tokenize", Answer<Tokenize>},
    Route{"POST", "/detokenize", Answer<Detokenize>},
    Route{"GET", "/tokenizer_info", ShowTokenizer},
    Route{"GET", "/v1/models", ListModels},
    Route{"GET", "/health", CheckHealth},
    Route{"GET", "/version", ShowVersion},
    Route{"GET", "/metrics", ShowMetrics},
};

}  // namespace

HttpHeaders Api::Headers(const HttpRequest& request) {
  constexpr size_t kMaxIdBytes = 256;
  HttpHeaders headers = CorsHeaders(request, model_.api());
  if (model_.api().request_id_headers) {
    const std::string_view given = request.Header("x-request-id").substr(0, kMaxIdBytes);
    headers["x-request-id"] = given.empty() ? NewId("") : std::string(given);
  }
  return headers;
}

std::optional<HttpResponse> Api::Screen(const HttpRequest& request) {
  const std::vector<std::string>& keys = model_.api().api_keys;
  const std::string_view path = PathOf(request);
  if (const auto why = WhyForbidden(request, model_.api())) return Fail(path, {403, *why});
  const bool is_open = keys.empty() || path == "/health" || path == "/metrics" || IsPreflight(request);
  if (is_open || HasKey(request, keys)) return std::nullopt;
  return Fail(path, {401, "The API key is missing or wrong"});
}

HttpReply Api::Handle(const HttpRequest& request, const std::function<void()>& wake) {
  const ApiOptions& options = model_.api();
  const std::string_view path = PathOf(request);
  if (IsPreflight(request)) {
    if (IsAllowedPreflight(request, options)) return HttpResponse{.content_type = "text/plain"};
    return Fail(path, {400, "See --allowed-origins, --allowed-methods and --allowed-headers, which rule this out"});
  }

  const auto* route = std::ranges::find(kRoutes, path, &Route::path);
  if (route == kRoutes.end()) return Fail(path, {404, fmt::format("There is no route {}", request.path)});
  if (route->method != request.method) return Fail(path, {405, fmt::format("{} takes only {}", path, route->method)});
  try {
    const CancellationScope scope(request.hang_up);
    CancellationScope::Check();
    return route->answer({model_, request, path, wake});
  } catch (const std::exception& error) {
    return Fail(path, Failure::From(error));
  }
}

HttpResponse Api::Refuse(const HttpRequest& request, int status, const std::string& message) {
  return Fail(PathOf(request), {status, message});
}

std::string_view Api::PathOf(const HttpRequest& request) const {
  const std::string& root = model_.api().root_path;
  return std::string_view(request.path).substr(request.path.starts_with(root + "/") ? root.size() : 0);
}

}  // namespace winnow
