#include "server/openai.h"

#include <nlohmann/json.hpp>

#include <cmath>
#include <ctime>
#include <iterator>
#include <random>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "server/generation.h"

namespace winnow {
namespace {

const char* ErrorType(int status) {
  if (status == 404) return "NotFoundError";
  if (status == 503) return "ServiceUnavailableError";
  return status < 500 ? "BadRequestError" : "InternalServerError";
}

Json Envelope(const ServedModel& model, std::string_view id_prefix, std::string_view object) {
  thread_local std::mt19937_64 random = [] {
    std::random_device source;
    std::seed_seq seed{source(), source(), source(), source()};
    return std::mt19937_64(seed);
  }();
  return {{"id", fmt::format("{}-{:016x}{:016x}", id_prefix, random(), random())},
          {"object", object},
          {"created", std::time(nullptr)},
          {"model", model.names().front()},
          {"choices", Json::array()}};
}

Json UsageJson(const Usage& usage) {
  return {{"prompt_tokens", usage.prompt_tokens},
          {"completion_tokens", usage.completion_tokens},
          {"total_tokens", usage.prompt_tokens + usage.completion_tokens}};
}

class WholeReply : public DeferredResponse {
 public:
  WholeReply(std::unique_ptr<Generation> generation, std::unique_ptr<ReplyFormat> format, Json envelope)
      : generation_(std::move(generation)),
        format_(std::move(format)),
        body_(std::move(envelope)),
        choices_(generation_->choice_count()) {}

  std::optional<HttpResponse> Poll() override {
    try {
      for (ChoiceEvent& event : generation_->Poll()) {
        ChoiceEvent& whole = choices_[event.index];
        whole.Append(std::move(event));
      }
      if (!generation_->finished()) return std::nullopt;
      body_["usage"] = UsageJson(generation_->usage());
      for (const ChoiceEvent& whole : choices_) format_->AddChoice(whole, body_);
      return HttpResponse{.body = DumpJson(std::exchange(body_, {}))};
    } catch (const std::exception& error) {
      return ErrorResponse(error);
    }
  }

 private:
  std::unique_ptr<Generation> generation_;
  std::unique_ptr<ReplyFormat> format_;
  Json body_;
  std::vector<ChoiceEvent> choices_;
};

enum class StreamUsage : uint8_t { kNone, kAtEnd, kContinuous };

StreamUsage ReadStreamUsage(const Fields& fields) {
  const std::optional<Fields> options = fields.Object("stream_options");
  if (!options) return StreamUsage::kNone;
  const bool continuous = options->Bool("continuous_usage_stats").value_or(false);
  if (!options->Bool("include_usage").value_or(false)) return StreamUsage::kNone;
  return continuous ? StreamUsage::kContinuous : StreamUsage::kAtEnd;
}

class StreamedReply : public EventStream {
 public:
  StreamedReply(std::unique_ptr<Generation> generation, std::unique_ptr<ReplyFormat> format, Json envelope,
                StreamUsage usage)
      : generation_(std::move(generation)), format_(std::move(format)), envelope_(std::move(envelope)), usage_(usage) {}

  bool Poll(std::string& events) override {
    try {
      Usage sent = generation_->usage();
      for (const ChoiceEvent& event : generation_->Poll()) {
        sent.completion_tokens += std::ssize(event.tokens);
        AddChunks(event, sent, events);
      }
      if (!generation_->finished()) return true;
      if (usage_ != StreamUsage::kNone) {
        envelope_["usage"] = UsageJson(sent);
        AddEvent(DumpJson(envelope_), events);
      }
    } catch (const std::exception& error) {
      AddEvent(ErrorResponse(error).body, events);
    }
    AddEvent("[DONE]", events);
    return false;
  }

 private:
  static void AddEvent(std::string_view data, std::string& events) { events.append("data: ").append(data) += "\n\n"; }

  void AddChunks(const ChoiceEvent& event, const Usage& sent, std::string& events) {
    std::vector<Json> chunks;
    format_->AddChunks(event, [&]() -> Json& { return chunks.emplace_back(envelope_); });
    for (Json& chunk : chunks) {
      if (usage_ == StreamUsage::kContinuous) chunk["usage"] = UsageJson(sent);
      AddEvent(DumpJson(chunk), events);
    }
  }

  std::unique_ptr<Generation> generation_;
  std::unique_ptr<ReplyFormat> format_;
  Json envelope_;
  StreamUsage usage_;
};

}  // namespace

HttpResponse ErrorResponse(int status, const std::string& message, const std::optional<std::string>& field) {
  const Json error = {
      {"message", message}, {"type", ErrorType(status)}, {"param", field ? Json(*field) : Json()}, {"code", status}};
  return {.status = status, .body = DumpJson({{"error", error}})};
}

HttpResponse ErrorResponse(const std::exception& error) {
  if (const auto* bad = dynamic_cast<const FieldError*>(&error)) return ErrorResponse(400, bad->what(), bad->field());
  LogError("A request failed: {}", error.what());
  return ErrorResponse(500, error.what());
}

HttpReply StartReply(ServedModel& model, const Fields& fields, GenerationRequest request,
                     std::unique_ptr<ReplyFormat> format, const std::function<void()>& wake) {
  const bool stream = fields.Bool("stream").value_or(false);
  const StreamUsage usage = ReadStreamUsage(fields);
  const ReplyFormat::Names names = format->names();
  Json envelope = Envelope(model, names.id_prefix, stream ? names.chunk_object : names.object);
  auto generation = std::make_unique<Generation>(model, std::move(request), wake);
  if (!stream) return std::make_unique<WholeReply>(std::move(generation), std::move(format), std::move(envelope));
  return std::make_unique<StreamedReply>(std::move(generation), std::move(format), std::move(envelope), usage);
}

void AddFinish(const ChoiceEvent& event, Json& choice) {
  choice["finish_reason"] = event.finish ? Json(FinishReasonName(event.finish->reason)) : Json();
  Json& stop_reason = choice["stop_reason"];
  if (!event.finish) return;
  if (event.finish->stop_string) stop_reason = *event.finish->stop_string;
  if (event.finish->stop_token) stop_reason = *event.finish->stop_token;
}

double WireLogprob(float logprob) { return std::fmax(logprob, -9999.0F); }

}  // namespace winnow
