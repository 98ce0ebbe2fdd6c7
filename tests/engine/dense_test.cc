// A dense decoder through the engine, with dummy weights.
#include <gtest/gtest.h>

#include "engine/harness.h"
#include "support/devices.h"

namespace winnow::test {
namespace {

class DenseEngine : public OnEachDevice {
 protected:
  DenseEngine() {
    folder_.Write("config.json", R"({"model_type": "mimo", "vocab_size": 1024, "hidden_size": 128,
        "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2,
        "head_dim": 64, "max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "num_nextn_predict_layers": 1})");
  }

  EngineOptions Options(int drafts) const {
    EngineOptions options = TinyOptions(GetParam(), drafts);
    options.model = folder_.path();
    options.dummy_weights = true;
    return options;
  }

 private:
  TempFolder folder_;
};
WINNOW_TEST_ON_EACH_DEVICE(DenseEngine);

// Random drafts stand only through the noise that they share with the samples, so most requests are hot.
TEST_P(DenseEngine, DraftsGraphsAndNeighboursChangeNoBit) {
  std::vector<Request> requests;
  for (const float temperature : {0.0F, 1.5F, 3.0F}) {
    const int number = static_cast<int>(requests.size());
    requests.push_back({.prompt = NoisyPrompt(number, 20 + 35 * number),
                        .sampling = {.temperature = temperature},
                        .seed = number,
                        .max_tokens = 24,
                        .logprobs = 2});
  }
  EngineOptions plainest = Options(0);
  plainest.enforce_eager = true;
  std::vector<Completion> expected;
  expected.reserve(requests.size());
  for (Engine plain(plainest); const Request& request : requests) expected.push_back(GenerateOne(plain, request));

  EngineOptions options = Options(3);
  options.max_num_batched_tokens = 50;
  Engine engine(options);
  ExpectSameResults(Generate(engine, requests), expected);
  const EngineStats stats = engine.Stats();
  EXPECT_GT(stats.accepted_per_position.back(), 0);
  EXPECT_GT(stats.drafts, stats.accepted_per_position.front());
}

}  // namespace
}  // namespace winnow::test
