#include "server/reply/reply.h"

#include <algorithm>
#include <iterator>
#include <random>
#include <utility>
#include <vector>

#include "base/cancellation.h"
#include "base/error.h"
#include "base/log.h"
#include "engine/validation.h"

namespace winnow {
namespace {

constexpr size_t kWriteBytes = size_t{64} << 10;

// A generation and the writer of its reply.
struct Reply {
  std::unique_ptr<Generation> generation;
  std::unique_ptr<ReplyWriter> writer;
};

class WholeReply : public DeferredResponse {
 public:
  explicit WholeReply(Reply reply) : reply_(std::move(reply)), choices_(reply_.generation->choice_count()) {}

  std::optional<HttpReply> Poll() override try {
    auto& [generation, writer] = reply_;
    while (std::optional<ChoiceEvent> event = generation->Next()) {
      ChoiceEvent& whole = choices_[event->index];
      whole.Append(std::move(*event));
    }
    if (!generation->finished()) return std::nullopt;

    constexpr size_t kLongestAtOnce = size_t{256} << 10;
    writer->Whole(choices_, generation->usage());
    HttpResponse response;
    writer->outbox().Take(kLongestAtOnce, response.body);
    if (writer->outbox().empty()) return response;
    response.more = [finished = std::make_shared<WholeReply>(std::move(*this))](std::string& bytes) {
      finished->reply_.writer->outbox().Take(kWriteBytes, bytes);
    };
    return response;
  } catch (const std::exception& error) {
    return reply_.writer->Fail(Failure::From(error));
  }

  HttpResponse Interrupt() override { return reply_.writer->Fail(Failure::ShuttingDown()); }

 private:
  Reply reply_;
  std::vector<ChoiceEvent> choices_;
};

class StreamedReply : public EventStream {
 public:
  explicit StreamedReply(Reply reply) : reply_(std::move(reply)) {
    reply_.writer->BeginStream(reply_.generation->usage());
  }

  void KeepAlive() override { reply_.writer->KeepAlive(); }

  void Interrupt() override {
    if (!std::exchange(ended_, true)) reply_.writer->FailStream(Failure::ShuttingDown());
  }

  bool Poll(std::string& events) override {
    Outbox& outbox = reply_.writer->outbox();
    while (events.size() < kWriteBytes && (!outbox.empty() || (!ended_ && WriteNext())))
      outbox.Take(kWriteBytes, events);
    return !ended_ || !outbox.empty();
  }

 private:
  // Returns false if there is nothing yet.
  bool WriteNext() {
    auto& [generation, writer] = reply_;
    try {
      event_ = generation->Next();
      if (!event_) return false;
      writer->Stream(*event_, generation->usage());
      ended_ = generation->finished();
      if (ended_) writer->EndStream(generation->usage());
    } catch (const std::exception& error) {
      writer->FailStream(Failure::From(error));
      ended_ = true;
    }
    return true;
  }

  Reply reply_;
  std::optional<ChoiceEvent> event_;  // The one in the outbox.
  bool ended_ = false;
};

// Until its grammar is compiled, a request holds no thread, and may yet get an error status.
class UnstartedReply : public DeferredResponse {
 public:
  UnstartedReply(Reply reply, bool stream) : reply_(std::move(reply)), stream_(stream) {}

  std::optional<HttpReply> Poll() override {
    try {
      if (!reply_.generation->Start()) return std::nullopt;
    } catch (const std::exception& error) {
      return reply_.writer->Fail(Failure::From(error));
    }
    if (stream_) return std::make_unique<StreamedReply>(std::move(reply_));
    return std::make_unique<WholeReply>(std::move(reply_));
  }

  HttpResponse Interrupt() override { return reply_.writer->Fail(Failure::ShuttingDown()); }

 private:
  Reply reply_;
  bool stream_;
};

}  // namespace

Failure Failure::From(const std::exception& error) {
  if (const auto* bad = dynamic_cast<const FieldError*>(&error)) return {400, bad->what(), bad->field()};
  if (dynamic_cast<const Overloaded*>(&error) != nullptr) return {503, error.what()};
  if (dynamic_cast<const Cancelled*>(&error) != nullptr) return {499, error.what()};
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

HttpReply StartReply(ServedModel& model, const JsonObject& fields, GenerationRequest request,
                     std::unique_ptr<ReplyWriter> writer, const Caller& caller) {
  request.record = caller.record;
  const bool stream = request.stream = fields.Find<bool>("stream").value_or(false);
  auto unstarted = std::make_unique<UnstartedReply>(
      Reply{std::make_unique<Generation>(model, std::move(request), caller.wake), std::move(writer)}, stream);
  std::optional<HttpReply> started = unstarted->Poll();
  return started ? std::move(*started) : std::move(unstarted);
}

std::string NewId(std::string_view prefix) {
  thread_local std::mt19937_64 random = [] {
    std::random_device source;
    std::seed_seq seed{source(), source(), source(), source()};
    return std::mt19937_64(seed);
  }();
  return fmt::format("{}{:016x}{:016x}", prefix, random(), random());
}

}  // namespace winnow
