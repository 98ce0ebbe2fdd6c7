#include "server/api.h"

#include <nlohmann/json.hpp>

#include <array>
#include <ctime>
#include <string_view>

#include "base/cancellation.h"
#include "base/curl.h"
#include "server/anthropic/messages.h"
#include "server/http/access.h"
#include "server/openai/chat_completions.h"
#include "server/openai/common.h"
#include "server/openai/completions.h"
#include "server/openai/responses.h"
#include "server/tokenize.h"
#include "server/web/page.h"
#include "server/web/status.h"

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

using Endpoint = std::function<HttpReply(const JsonObject&)>;

HttpResponse NoSuchModel(const Call& call, std::string_view name) {
  return Fail(
      call.path,
      {404,
       fmt::format(
           "The model `{}` does not exist. This server has `{}`. With --served-model-name '*' it takes any name.", name,
           call.model.names().front()),
       "model"});
}

HttpReply ReadBody(const Call& call, const Endpoint& endpoint) {
  const Json body = ParseJsonObject(call.request.body, "body");
  const JsonObject fields(body);
  call.request.record->SuggestId(fields.Find<std::string>("request_id").value_or(""));
  call.request.record->LogBody(call.request.body);
  const std::string name = fields.Find<std::string>("model").value_or("");
  return name.empty() || call.model.IsNamed(name) ? endpoint(fields) : NoSuchModel(call, name);
}

template <auto kStart>
HttpReply Generate(const Call& call) {
  return ReadBody(
      call, [&](const JsonObject& fields) { return kStart(call.model, fields, {call.request.record, call.wake}); });
}

template <auto kAnswer>
HttpReply Answer(const Call& call) {
  return ReadBody(call, [&](const JsonObject& fields) { return kAnswer(call.model, fields); });
}

Json DescribeModel(const ServedModel& model, const std::string& name) {
  return {{"id", name},
          {"object", "model"},
          {"created", std::time(nullptr)},
          {"owned_by", "winnow"},
          {"root", model.root()},
          {"parent", nullptr},
          {"max_model_len", model.info().max_model_len}};
}

HttpReply ListModels(const Call& call) {
  Json models = Json::array();
  for (const std::string& name : call.model.names()) models.push_back(DescribeModel(call.model, name));
  return HttpResponse{.body = DumpJson({{"object", "list"}, {"data", models}})};
}

// A name may have slashes, which clients may or may not escape.
HttpReply ShowModel(const Call& call) {
  const std::string name = UrlDecode(call.path.substr(std::string_view("/v1/models/").size()));
  return call.model.IsNamed(name) ? HttpResponse{.body = DumpJson(DescribeModel(call.model, name))}
                                  : NoSuchModel(call, name);
}

HttpReply CheckHealth(const Call& /*call*/) { return HttpResponse{.content_type = "text/plain"}; }

HttpReply ShowLoad(const Call& call) {
  const EngineStats stats = call.model.engine().Stats();
  return HttpResponse{.body = DumpJson({{"server_load", stats.running + stats.waiting}})};
}

HttpReply ReportStatus(const Call& call) { return DescribeStatus(call.model); }

HttpReply ShowVersion(const Call& /*call*/) { return HttpResponse{.body = DumpJson({{"version", WINNOW_VERSION}})}; }

HttpReply ShowTokenizer(const Call& call) {
  if (call.model.api().tokenizer_info_endpoint) return DescribeTokenizer(call.model);
  return OpenAiError({404, "/tokenizer_info is off: see --enable-tokenizer-info-endpoint"});
}

struct Route {
  std::string_view method;
  std::string_view path;  // {id} at its end stands for anything.
  HttpReply (*answer)(const Call&);

  bool Matches(std::string_view asked) const {
    return path.ends_with("{id}") ? asked.starts_with(path.substr(0, path.find('{'))) : asked == path;
  }
};

constexpr std::array kRoutes = {
    Route{"POST", "/v1/chat/completions", Generate<StartChatCompletion>},
    Route{"POST", "/v1/completions", Generate<StartCompletion>},
    Route{"POST", "/v1/responses", Generate<StartResponse>},
    Route{"POST", "/v1/responses/input_tokens", Answer<CountResponseTokens>},
    Route{"POST", "/v1/messages", Generate<StartMessage>},
    Route{"POST", "/v1/messages/count_tokens", Answer<CountMessageTokens>},
    Route{"POST", "/tokenize", Answer<Tokenize>},
    Route{"POST", "/detokenize", Answer<Detokenize>},
    Route{"GET", "/tokenizer_info", ShowTokenizer},
    Route{"GET", "/v1/models", ListModels},
    Route{"GET", "/v1/models/{id}", ShowModel},
    Route{"GET", "/health", CheckHealth},
    Route{"GET", "/ping", CheckHealth},
    Route{"POST", "/ping", CheckHealth},
    Route{"GET", "/load", ShowLoad},
    Route{"GET", "/version", ShowVersion},
    Route{"GET", "/status", ReportStatus},
    // These need no model, so Handle answers them.
    Route{"GET", "/metrics", nullptr},
    Route{"GET", "/", nullptr},
    Route{"GET", "/web/{id}", nullptr},
};

bool IsOfPage(std::string_view path) { return path == "/" || path.starts_with("/web/"); }

// The route for that path, and for the method too if there is one. Null if the path has none.
const Route* FindRoute(std::string_view method, std::string_view path) {
  const Route* found = nullptr;
  for (const Route& route : kRoutes) {
    if (route.Matches(path) && (found == nullptr || route.method == method)) found = &route;
  }
  return found;
}

}  // namespace

HttpHeaders Api::Begin(HttpRequest& request) {
  const std::string_view path = PathOf(request);
  const Route* route = FindRoute(request.method, path);
  request.record = std::make_shared<RequestRecord>(log_, request.method, path, route != nullptr ? route->path : "",
                                                   request.Header("x-request-id"));
  HttpHeaders headers = CorsHeaders(request, options_);
  if (IsOfPage(path)) headers.merge(PageHeaders());
  if (options_.request_id_headers) headers["x-request-id"] = request.record->id();
  return headers;
}

std::optional<HttpResponse> Api::Screen(const HttpRequest& request) {
  const std::vector<std::string>& keys = options_.api_keys;
  const std::string_view path = PathOf(request);
  if (const auto why = WhyForbidden(request, options_)) return Fail(path, {403, *why});
  const bool is_open = keys.empty() || path == "/health" || path == "/ping" || path == "/metrics" || IsOfPage(path) ||
                       IsPreflight(request);
  if (is_open || HasKey(request, keys)) return std::nullopt;
  return Fail(path, {401, "The API key is missing or wrong"});
}

HttpReply Api::Handle(const HttpRequest& request, const std::function<void()>& wake) {
  const std::string_view path = PathOf(request);
  if (IsPreflight(request)) {
    if (IsAllowedPreflight(request, options_)) return HttpResponse{.content_type = "text/plain"};
    return Fail(path, {400, "See --allowed-origins, --allowed-methods and --allowed-headers, which rule this out"});
  }

  const Route* route = FindRoute(request.method, path);
  const auto not_found = [&] { return Fail(path, {404, fmt::format("There is no route {}", request.path)}); };
  if (route == nullptr) return not_found();
  if (route->method != request.method) return Fail(path, {405, fmt::format("{} takes only {}", path, route->method)});
  if (IsOfPage(path)) return FindPageFile(path).value_or(not_found());
  const std::optional<std::string> obstacle = WhyNotReady();
  ServedModel* const model = model_;
  if (route->answer == nullptr) {
    const std::string of_engine =
        model != nullptr ? model->metrics().Render(model->info(), model->engine().Stats()) : "";
    return HttpResponse{.body = of_engine + log_->metrics.Render(!obstacle),
                        .content_type = "text/plain; version=0.0.4; charset=utf-8"};
  }
  if (obstacle) return Fail(path, {503, *obstacle});
  try {
    const CancellationScope scope(request.hang_up);
    CancellationScope::Check();
    return route->answer({*model, request, path, wake});
  } catch (const std::exception& error) {
    return Fail(path, Failure::From(error));
  }
}

HttpResponse Api::Refuse(const HttpRequest& request, int status, const std::string& message) {
  return Fail(PathOf(request), {status, message});
}

std::optional<std::string> Api::WhyNotReady() const {
  ServedModel* const model = model_;
  if (model == nullptr) return "The model is loading.";
  if (const auto failure = model->engine().Failure()) return fmt::format("The engine has failed: {}", *failure);
  if (draining_) return Failure::ShuttingDown().message;
  return std::nullopt;
}

std::string_view Api::PathOf(const HttpRequest& request) const {
  const std::string& root = options_.root_path;
  return std::string_view(request.path).substr(request.path.starts_with(root + "/") ? root.size() : 0);
}

}  // namespace winnow
