// An input is a route on one line, and a body. A request that is accepted is cancelled at once.

#include <nlohmann/json.hpp>

#include <string>
#include <variant>

#include "base/log.h"
#include "fuzz/target.h"
#include "server/api.h"
#include "support/files.h"

namespace winnow::test {
namespace {

// The bundled model's text, before an engine whose steps are as short as can be.
ServingOptions Options() {
  SetLogLevel(LogLevel::kError);
  return {.engine = {.model = kTinyModel,
                     .hf_overrides = R"({"num_hidden_layers": 1})",
                     .device = {.kind = DeviceKind::kCpu, .threads = 1},
                     .max_model_len = 1024,
                     .max_num_seqs = 1,
                     .max_num_batched_tokens = 1},
          .root = "tiny",
          .program = WINNOW_PROGRAM};
}

}  // namespace

void Fuzz(std::string_view input) {
  static ServedModel model(Options());
  const std::string path(PopUntil("\n", input));
  Api api({});
  api.Open(model);
  HttpRequest request{.method = "POST", .path = path, .body = std::string(input)};
  api.Begin(request);
  const HttpReply reply = api.Handle(request, [] {});
  if (const auto* response = std::get_if<HttpResponse>(&reply)) {
    WINNOW_CHECK(response->status != 500 && !model.engine().Failure());
    WINNOW_CHECK(path == "/ping" || Json::accept(response->body));
  }
}

}  // namespace winnow::test
