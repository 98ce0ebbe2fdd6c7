// Start-up, refusal, cancellation, failure and shutdown, and what the engine asks of its device.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <future>
#include <limits>
#include <memory>
#include <thread>

#include "base/error.h"
#include "engine/harness.h"
#include "engine/watched_device.h"
#include "support/devices.h"

namespace winnow::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class Lifecycle : public OnEachDevice {};
WINNOW_TEST_ON_EACH_DEVICE(Lifecycle);

TEST_P(Lifecycle, CancellationReturnsEveryPageAndDisturbsNoOne) {
  EngineOptions options = TinyOptions(GetParam(), 3);
  options.max_num_seqs = 3;
  options.max_num_batched_tokens = 32;
  Engine engine(options);
  const Chat chat = ExpectedChats()[0];
  // When they are cancelled, the second is decoding, the third is in its prefill, and the fourth is waiting.
  const std::vector<Request> requests{{.prompt = chat.prompt}, Endless(), {.prompt = NoisyPrompt(0, 600)}, Endless()};
  const std::vector<Completion> results = Generate(engine, requests, [&](size_t i, const Completion& so_far, auto ids) {
    if (i != 0 || so_far.updates.size() != 3) return;
    const EngineStats stats = engine.Stats();
    EXPECT_EQ(stats.running, 3);
    EXPECT_EQ(stats.waiting, 1);
    EXPECT_EQ(std::lround(stats.cache_usage * engine.info().cache_pages), 1 + 1 + 10);
    for (const RequestId id : {ids[1], ids[2], ids[3], ids[1], RequestId{999}}) engine.Cancel(id);
  });

  EXPECT_EQ(results[0].tokens, chat.output);
  for (int i = 1; i < 4; ++i) {
    EXPECT_EQ(results[i].finish_reason, FinishReason::kCancelled);
    EXPECT_EQ(results[i].tokens.empty(), i > 1);
    EXPECT_EQ(results[i].updates.back().first_scheduled.has_value(), i < 3);
  }
  Generate(engine, {});  // By its end, the step that was in flight has been finished.
  const EngineStats stats = engine.Stats();
  EXPECT_EQ(stats.cache_usage, 0);
  EXPECT_EQ(stats.running + stats.waiting, 0);
}

TEST_P(Lifecycle, ServesCallersOnManyThreads) {
  Engine engine(TinyOptions(GetParam(), 1));
  const std::vector<Chat> chats = ExpectedChats();
  constexpr int kCallers = 6;
  std::vector<std::jthread> callers;
  callers.reserve(kCallers);
  for (int i = 0; i < kCallers; ++i) {
    callers.emplace_back([&, i] {
      engine.Cancel(engine.Submit(Endless(), [](const Update&) {}));
      EXPECT_EQ(GenerateOne(engine, {.prompt = chats[i].prompt}).tokens, chats[i].output);
    });
  }
}

TEST_P(Lifecycle, ShutdownCancelsOpenRequests) {
  std::vector<Completion> results(3);
  {
    EngineOptions options = TinyOptions(GetParam(), 1);
    options.max_model_len = std::nullopt;
    options.max_num_seqs = 1;
    std::promise<void> started;
    Engine engine(options);
    for (Completion& result : results) {
      engine.Submit(Endless(), [&](Update update) {
        result.Add(std::move(update));
        if (&result == results.data() && result.updates.size() == 1) started.set_value();
      });
    }
    started.get_future().wait();
  }
  for (const Completion& result : results) EXPECT_EQ(result.finish_reason, FinishReason::kCancelled);
}

TEST_P(Lifecycle, ADeviceFailureEndsEveryRequestAndTheEngine) {
  auto owned = std::make_unique<WatchedDevice>(GetParam());
  WatchedDevice& device = *owned;
  EngineOptions options = TinyOptions(GetParam(), 1);
  options.max_num_seqs = 2;
  Engine engine(options, std::move(owned));
  EXPECT_EQ(engine.Failure(), std::nullopt);

  const auto fail = [&](auto&&...) { device.failing = true; };
  for (const Completion& result : Generate(engine, {Endless(), Endless(), Endless()}, fail)) {
    EXPECT_EQ(result.finish_reason, FinishReason::kError);
    EXPECT_EQ(result.error, "the device fell off the bus");
  }
  EXPECT_EQ(engine.Failure(), "the device fell off the bus");
  EXPECT_THAT([&] { engine.Submit(Endless(), {}); }, ThrowsMessage<Error>(HasSubstr("fell off the bus")));
}

TEST_P(Lifecycle, ADecodeStepIsOneUploadOneGraphAndOneDownload) {
  auto owned = std::make_unique<WatchedDevice>(GetParam());
  WatchedDevice& device = *owned;
  Engine engine(TinyOptions(GetParam(), 3), std::move(owned));
  const size_t allocated = device.allocated;
  const int pinned_buffers = device.pinned_buffers;

  const Request request{.prompt = StoryPrompt(0),
                        .sampling = {.temperature = 1, .top_p = 0.9, .presence_penalty = 0.1},
                        .seed = 1,
                        .max_tokens = 40,
                        .logprobs = 2,
                        .prompt_logprobs = 2};
  std::vector<std::array<int, 3>> counts;
  Generate(engine, {request, request}, [&](size_t i, auto&&...) {
    if (i == 0) counts.push_back({device.uploads, device.downloads, device.operations});
  });
  ASSERT_GT(counts.size(), 6);
  EXPECT_THAT(counts[6], testing::ElementsAre(counts[1][0] + 5, counts[1][1] + 5, counts[1][2]));
  EXPECT_EQ(device.allocated, allocated);
  EXPECT_EQ(device.pinned_buffers, pinned_buffers);
}

TEST(Validation, NamesTheField) {
  EngineOptions options = TinyOptions(DeviceKind::kCpu);
  options.max_model_len = 100;
  Engine engine(options);
  const auto refused = [&](Request request) -> std::string {
    if (request.prompt.empty()) request.prompt = {1, 2};
    try {
      engine.Validate(request);
    } catch (const FieldError& error) {
      return error.field();
    }
    return "";
  };
  const float nan = std::numeric_limits<float>::quiet_NaN();
  const float infinity = std::numeric_limits<float>::infinity();

  EXPECT_EQ(refused({.sampling = {.top_k = -1, .min_p = 1}, .max_tokens = 98, .logprobs = 20}), "");
  EXPECT_EQ(refused({.prompt = Tokens(100), .max_tokens = 0}), "");
  EXPECT_EQ(refused({.prompt = Tokens(100)}), "prompt");
  EXPECT_EQ(refused({.prompt = {1024}}), "prompt");
  EXPECT_EQ(refused({.prompt = {-1}}), "prompt");
  for (const int count : {-1, 99, std::numeric_limits<int>::max()})
    EXPECT_EQ(refused({.max_tokens = count}), "max_tokens");
  for (const float x : {-0.1F, nan, infinity}) {
    EXPECT_EQ(refused({.sampling = {.temperature = x}}), "temperature");
    EXPECT_EQ(refused({.sampling = {.top_p = x}}), "top_p");
    EXPECT_EQ(refused({.sampling = {.min_p = x}}), "min_p");
    EXPECT_EQ(refused({.sampling = {.repetition_penalty = x}}), "repetition_penalty");
    EXPECT_EQ(refused({.sampling = {.presence_penalty = x - 2}}), "presence_penalty");
    EXPECT_EQ(refused({.sampling = {.frequency_penalty = x - 2}}), "frequency_penalty");
  }
  EXPECT_EQ(refused({.sampling = {.top_p = 0}}), "top_p");
  EXPECT_EQ(refused({.sampling = {.top_k = -2}}), "top_k");
  EXPECT_EQ(refused({.stop_token_ids = Shared(std::vector{1024})}), "stop_token_ids");
  EXPECT_EQ(refused({.logprobs = 21}), "logprobs");
  EXPECT_EQ(refused({.prompt_logprobs = -1}), "prompt_logprobs");
  EXPECT_THROW(engine.Submit({}, {}), FieldError);
  EXPECT_THAT(
      [&] { engine.Submit({.prompt = {1, 2, 3}, .max_tokens = 98}, {}); },
      ThrowsMessage<FieldError>(AllOf(HasSubstr("maximum context length is 100 tokens"),
                                      HasSubstr("requested 98 output tokens"), HasSubstr("at least 3 input tokens"))));
}

}  // namespace
}  // namespace winnow::test
