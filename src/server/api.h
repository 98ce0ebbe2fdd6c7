#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "server/generation/served_model.h"
#include "server/http/server.h"

namespace winnow {

// The routes of `winnow serve`.
class Api : public HttpHandler {
 public:
  explicit Api(ServedModel& model) : model_(model) {}

  HttpHeaders Headers(const HttpRequest& request) override;
  std::optional<HttpResponse> Screen(const HttpRequest& request) override;
  HttpReply Handle(const HttpRequest& request, const std::function<void()>& wake) override;
  HttpResponse Refuse(const HttpRequest& request, int status, const std::string& message) override;

 private:
  // Without --root-path.
  std::string_view PathOf(const HttpRequest& request) const;

  ServedModel& model_;
};

}  // namespace winnow
