#include "engine/spec/prompt_lookup.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <random>

#include "engine/harness.h"
#include "support/devices.h"

namespace winnow::test {
namespace {

using testing::ElementsAre;

Tokens LookUp(const NgramRange& range, const Tokens& text, int count, Tokens drafts = {}) {
  PromptLookup(range, text).Extend(drafts, count);
  return drafts;
}

// The longest n-gram first, and its latest occurrence.
Tokens LookUpBySearch(const NgramRange& range, Tokens text, int count) {
  const auto size = static_cast<int>(text.size());
  for (int n = std::min(range.max, size - 1); n >= range.min; --n) {
    const auto found = std::find_end(text.begin(), text.end() - 1, text.end() - n, text.end());
    if (found == text.end() - 1) continue;
    for (auto source = found - text.begin() + n; std::ssize(text) < size + count; ++source) {
      text.push_back(int32_t{text[source]});
    }
    break;
  }
  return {text.begin() + size, text.end()};
}

TEST(PromptLookup, FindsWhatASearchOfTheWholeTextFinds) {
  std::mt19937 random(1);
  int matches = 0;
  constexpr int kTrials = 2000;
  for (int trial = 0; trial < kTrials; ++trial) {
    NgramRange range{.min = 1 + static_cast<int>(random() % 12)};
    range.max = range.min + static_cast<int>(random() % 5);
    Tokens text(1 + random() % 600);
    for (int32_t& token : text) token = static_cast<int32_t>(random() % (2 + trial % 3)) * 50000;
    const Tokens expected = LookUpBySearch(range, text, 6);
    matches += expected.empty() ? 0 : 1;

    const size_t prompt = random() % text.size();
    PromptLookup lookup(range, std::span(text).first(prompt));
    lookup.Append(std::span(text).subspan(prompt));
    Tokens drafts;
    lookup.Extend(drafts, 6);
    ASSERT_EQ(drafts, expected) << trial;
  }
  EXPECT_NEAR(matches, kTrials / 2.0, kTrials / 4.0);
}

TEST(PromptLookup, GoesOnFromTheDraftsThatStand) {
  EXPECT_THAT(LookUp({2, 2}, {1, 2, 3, 4, 5, 1}, 3, {2}), ElementsAre(2, 3, 4));
  EXPECT_THAT(LookUp({2, 2}, {1, 2, 3, 4, 5, 1, 2}, 3, {9}), ElementsAre(9));
}

TEST(PromptLookup, StaysWithThePassageThatItIsCopying) {
  PromptLookup lookup({2, 2}, Tokens{1, 2, 8, 8, 3, 0, 8, 8, 4, 1, 2});
  Tokens drafts;
  lookup.Extend(drafts, 1);
  ASSERT_THAT(drafts, ElementsAre(8));
  lookup.Append(Tokens{8, 8});
  drafts.clear();
  lookup.Extend(drafts, 1);
  EXPECT_THAT(drafts, ElementsAre(3));
}

class LookupDrafts : public OnEachDevice {};
WINNOW_TEST_ON_EACH_DEVICE(LookupDrafts);

// With one token allowed, every draft after the first few is right. The model has no MTP layer.
TEST_P(LookupDrafts, CopyWithoutADraftLayer) {
  constexpr int kDrafts = 4;
  for (const int stages : {1, 2}) {
    EngineOptions options = TinyOptions(GetParam(), kDrafts);
    options.hf_overrides = R"({"num_nextn_predict_layers": 0})";
    options.pipeline_parallel_size = stages;
    options.device_ids.assign(stages, 0);
    options.speculation = {.method = DraftMethod::kNgram, .lookup = {2, 3}, .adaptive = false, .waves = false};
    Engine engine(options);
    Request request{.prompt = {10, 11, 12}, .max_tokens = 3 + 5 * (1 + kDrafts)};
    request.logit_bias = Shared(std::map<int32_t, float>{{20, 100}});
    EXPECT_THAT(GenerateOne(engine, request).tokens, testing::Each(20));
    EXPECT_EQ(engine.Stats().drafts, 5);
    EXPECT_EQ(engine.Stats().accepted_tokens, 5 * kDrafts);
  }
}

}  // namespace
}  // namespace winnow::test
