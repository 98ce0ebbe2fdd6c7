#pragma once

#include <functional>
#include <string>

#include "server/http.h"
#include "server/served_model.h"

namespace winnow {

// The routes of `winnow serve`.
class Api : public HttpHandler {
 public:
  explicit Api(ServedModel& model) : model_(model) {}

  HttpReply Handle(const HttpRequest& request, const std::function<void()>& wake) override;
  HttpResponse Refuse(int status, const std::string& message) override;

 private:
  ServedModel& model_;
};

}  // namespace winnow
