#include "server/request_log.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <utility>

#include "base/json.h"
#include "base/log.h"
#include "server/reply/reply.h"

namespace winnow {
namespace {

constexpr size_t kMaxTextBytes = 256;

// A client's text is quoted unless it is plain, so that it cannot pose as other fields.
std::string Word(std::string_view text) {
  const auto is_plain = [](char letter) { return letter > ' ' && letter <= '~' && letter != '"' && letter != '='; };
  return !text.empty() && std::ranges::all_of(text, is_plain) ? std::string(text) : DumpJson(Json(text));
}

}  // namespace

RequestRecord::RequestRecord(std::shared_ptr<RequestLog> log, std::string method, std::string_view path,
                             std::string_view route, std::string_view id)
    : log_(std::move(log)),
      method_(std::move(method)),
      path_(path.substr(0, kMaxTextBytes)),
      route_(route),
      has_given_id_(!id.empty()),
      id_(id.empty() ? NewId("") : std::string(id.substr(0, kMaxTextBytes))) {}

RequestRecord::~RequestRecord() {
  const Clock::duration took = Clock::now() - arrived_;
  log_->metrics.Observe(method_, route_, status_, Seconds(took));
  const LogOptions& options = log_->options;
  const bool is_poll = route_ == "/status" && (status_ == 200 || status_ == 503);  // An open page makes two a second.
  if (options.requests && !is_poll && std::ranges::count(options.quiet_paths, path_) == 0)
    LogInfo("{}", Describe(took));
}

void RequestRecord::SuggestId(std::string_view id) {
  if (!has_given_id_ && !id.empty()) id_ = id.substr(0, kMaxTextBytes);
}

void RequestRecord::LogBody(std::string_view body) const {
  const LogOptions& options = log_->options;
  if (options.bodies) LogInfo("Received id={} {}", Word(id_), body.substr(0, options.body_bytes));
}

std::string RequestRecord::Describe(Clock::duration took) const {
  std::string line =
      fmt::format("{} {} {} id={}", Word(method_.substr(0, kMaxTextBytes)), Word(path_), status_, Word(id_));
  if (const auto& made = generation_) {
    line += fmt::format(" finish={} prompt={} cached={} output={}", FinishReasonName(made->finish), made->prompt_tokens,
                        made->cached_tokens, made->completion_tokens);
    if (made->scheduled) line += fmt::format(" queue={:.3f}s", Seconds(*made->scheduled - arrived_));
    if (made->first_token) line += fmt::format(" ttft={:.3f}s", Seconds(*made->first_token - arrived_));
  }
  return line + fmt::format(" total={:.3f}s", Seconds(took));
}

}  // namespace winnow
