#include "server/reply.h"

#include <algorithm>
#include <iterator>
#include <random>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "engine/validation.h"

namespace winnow {
namespace {

class WholeReply : public DeferredResponse {
 public:
  WholeReply(std::unique_ptr<Generation> generation, std::unique_ptr<ReplyWriter> writer)
      : generation_(std::move(generation)), writer_(std::move(writer)), choices_(generation_->choice_count()) {}

  std::optional<HttpResponse> Poll() override {
    try {
      for (ChoiceEvent& event : generation_->Poll()) {
        ChoiceEvent& whole = choices_[event.index];
        whole.Append(std::move(event));
      }
      if (!generation_->finished()) return std::nullopt;
      return writer_->Whole(std::exchange(choices_, {}), generation_->usage());
    } catch (const std::exception& error) {
      return writer_->Fail(Failure::From(error));
    }
  }

 private:
  std::unique_ptr<Generation> generation_;
  std::unique_ptr<ReplyWriter> writer_;
  std::vector<ChoiceEvent> choices_;
};

class StreamedReply : public EventStream {
 public:
  StreamedReply(std::unique_ptr<Generation> generation, std::unique_ptr<ReplyWriter> writer)
      : generation_(std::move(generation)), writer_(std::move(writer)) {}

  void KeepAlive(std::string& events) override { writer_->KeepAlive(events); }

  bool Poll(std::string& events) override {
    try {
      if (!std::exchange(begun_, true)) writer_->BeginStream(generation_->usage(), events);
      for (const ChoiceEvent& event : generation_->Poll()) {
        Usage sent = generation_->usage();
        sent.completion_tokens = sent_tokens_ += std::ssize(event.tokens);
        writer_->Stream(event, sent, events);
      }
      if (!generation_->finished()) return true;
      writer_->EndStream(generation_->usage(), events);
    } catch (const std::exception& error) {
      writer_->FailStream(Failure::From(error), events);
    }
    return false;
  }

 private:
  std::unique_ptr<Generation> generation_;
  std::unique_ptr<ReplyWriter> writer_;
  int64_t sent_tokens_ = 0;
  bool begun_ = false;
};

}  // namespace

Failure Failure::From(const std::exception& error) {
  if (const auto* bad = dynamic_cast<const FieldError*>(&error)) return {400, bad->what(), bad->field()};
  if (dynamic_cast<const Overloaded*>(&error) != nullptr) return {503, error.what()};
  LogError("A request failed: {}", error.what());
  return {500, error.what()};
}

std::optional<Failure> FitToContext(const ServedModel& model, GenerationRequest& request) {
  const int context = model.info().max_model_len;
  const int64_t prompt = std::ssize(request.prompts.front());
  std::optional<int>& limit = request.settings.max_tokens;
  if (prompt < context) {
    if (limit) limit = std::min(*limit, context - static_cast<int>(prompt));
    return std::nullopt;
  }
  return Failure{.status = 400,
                 .message = fmt::format("prompt is too long: {} tokens > {} maximum. {}", prompt, context - 1,
                                        DescribeOverflow(context, limit.value_or(1), prompt)),
                 .field = "input",
                 .code = "context_length_exceeded"};
}

HttpReply StartReply(ServedModel& model, const Fields& fields, GenerationRequest request,
                     std::unique_ptr<ReplyWriter> writer, const std::function<void()>& wake) {
  const bool stream = fields.Bool("stream").value_or(false);
  auto generation = std::make_unique<Generation>(model, std::move(request), wake);
  if (stream) return std::make_unique<StreamedReply>(std::move(generation), std::move(writer));
  return std::make_unique<WholeReply>(std::move(generation), std::move(writer));
}

std::string NewId(std::string_view prefix) {
  thread_local std::mt19937_64 random = [] {
    std::random_device source;
    std::seed_seq seed{source(), source(), source(), source()};
    return std::mt19937_64(seed);
  }();
  return fmt::format("{}{:016x}{:016x}", prefix, random(), random());
}

void AddEvent(std::string_view name, std::string_view data, std::string& stream) {
  if (!name.empty()) stream.append("event: ").append(name) += '\n';
  stream.append("data: ").append(data) += "\n\n";
}

}  // namespace winnow
