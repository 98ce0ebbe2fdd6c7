#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "server/generation/served_model.h"
#include "server/http/server.h"
#include "server/request_log.h"

namespace winnow {

// The routes of `winnow serve`. Until it has a model, and once it drains, all but the probes answer 503.
class Api : public HttpHandler {
 public:
  explicit Api(const ApiOptions& options) : options_(options), log_(new RequestLog{options.log}) {}

  // Any thread may call these. The model must outlive all replies.
  void Open(ServedModel& model) { model_ = &model; }
  void Drain() { draining_ = true; }

  HttpHeaders Begin(HttpRequest& request) override;
  std::optional<HttpResponse> Screen(const HttpRequest& request) override;
  HttpReply Handle(const HttpRequest& request, const std::function<void()>& wake) override;
  HttpResponse Refuse(const HttpRequest& request, int status, const std::string& message) override;

 private:
  // Without --root-path.
  std::string_view PathOf(const HttpRequest& request) const;
  // Why no request can be served now, if none can.
  std::optional<std::string> WhyNotReady() const;

  const ApiOptions options_;
  const std::shared_ptr<RequestLog> log_;
  std::atomic<ServedModel*> model_ = nullptr;
  std::atomic<bool> draining_ = false;
};

}  // namespace winnow
