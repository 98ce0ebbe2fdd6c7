#include "model/model.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "checkpoint/edited_checkpoint.h"
#include "model/runner.h"
#include "support/devices.h"

namespace winnow::test {
namespace {

// Twice index_topk long, so half of its rows select.
const ScoredCase& ShortSparseCase() { return ScoredCases()[1]; }

class ModelTest : public OnEachDevice {
 protected:
  void SetUp() override {
    OnEachDevice::SetUp();
    if (!IsSkipped() && !HasFatalFailure()) device_ = OpenTestDevice(GetParam());
  }

  Scores ScoreShort(const std::filesystem::path& folder, const RunOptions& options = {}) {
    return Score(*device_, folder, ShortSparseCase().ids, options);
  }

  void ExpectReferenceValues(const std::filesystem::path& folder, const ScoredCase& scored) {
    ExpectWithinLimits(Score(*device_, folder, scored.ids), scored.expected);
  }

  struct Drafting {
    int cached = 0;                // Rows of the target.
    uint64_t stale_key = 0;        // Of the data that the pages start with.
    bool hide_second_row = false;  // Step 2 gets another page in place of the one that step 1 would write.
  };

  // The logits of each step, drafted from the last of a number of rows that fills its pages.
  std::vector<std::vector<float>> DraftFromTip(const std::filesystem::path& folder, const Drafting& drafting) {
    const Checkpoint checkpoint(folder);
    const std::span ids(ShortSparseCase().ids);
    const int cached = drafting.cached;
    const int pages = cached / kPageTokens + 1;
    Model model(checkpoint, {.drafts = true, .rows = cached, .logit_rows = 1, .context = pages * kPageTokens},
                pages + 1, *device_);
    model.RandomizeCaches(drafting.stale_key);

    Uploader upload(*device_);
    std::vector<int32_t> page_ids(pages);
    std::iota(page_ids.begin(), page_ids.end(), 0);
    PageTable table{upload(page_ids), pages};
    model.Forward({upload.Run(0, ids.first(cached)), table, cached});
    model.CacheDraftRows({upload.Run(0, ids.subspan(1, cached)), table, cached});

    std::vector<std::vector<float>> logits;
    for (int step = 0; step < kDraftSteps; ++step) {
      if (step == 2 && drafting.hide_second_row) {
        page_ids.back() = pages;
        table.pages = upload(page_ids);
      }
      const Pass draft_rows{upload.Run(cached - 1 + step, ids.subspan(cached + step, 1)), table, cached + step};
      logits.push_back(
          Download(*device_, model.Draft(step, draft_rows, upload({cached - 1})), checkpoint.config().vocabulary));
    }
    return logits;
  }

  std::unique_ptr<Device> device_;
};

WINNOW_TEST_ON_EACH_DEVICE(ModelTest);

TEST_P(ModelTest, MatchesTransformers) {
  ASSERT_EQ(ScoredCases().size(), 4);
  for (const ScoredCase& scored : ScoredCases()) ExpectReferenceValues(kTinyModel, scored);
}

TEST(LogprobLimits, CatchAMistakeInFewTokens) {
  const std::vector<float> expected(200);
  std::vector<float> actual(200, 0.02F);
  EXPECT_TRUE(CompareLogprobs(actual, expected).IsWithin(kTargetLimit));
  std::fill_n(actual.begin(), 12, -1.0F);
  EXPECT_LT(CompareLogprobs(actual, expected).mean, kTargetLimit.mean);
  EXPECT_FALSE(CompareLogprobs(actual, expected).IsWithin(kTargetLimit));
}

TEST_P(ModelTest, MatchesTransformersWithAnFp8Cache) {
  constexpr CacheFormat kFp8 = CacheFormat::kFp8;
  for (const ScoredCase& scored : ScoredCases()) {
    ExpectWithinLimits(Score(*device_, kTinyModel, scored.ids, {.cache_format = kFp8}), scored.expected, kFp8);
  }
  const Scores whole = ScoreShort(kTinyModel, {.chunk = kMaxExactRows, .cache_format = kFp8});
  EXPECT_FALSE(whole == ScoreShort(kTinyModel, {.chunk = kMaxExactRows}));
  EXPECT_TRUE(ScoreShort(kTinyModel, {.chunk = 6, .cache_format = kFp8}) == whole);
}

// The largest latent of some of GLM-5.2's layers is 0.02, where E4M3 without a scale has few numbers left.
TEST_P(ModelTest, AnFp8CacheIsAsExactAtAnyScaleOfTheLatents) {
  for (const int chunk : {6, 100, 2048}) {
    const RunOptions options{.chunk = chunk, .cache_format = CacheFormat::kFp8};
    const Scores plain = ScoreShort(kTinyModel, options);
    for (const float factor : {0x1p-8F, 0x1p-40F, 0x1p20F}) {
      EditedCheckpoint edited;
      for (auto& [name, tensor] : edited.tensors()) {
        if (name.ends_with("kv_a_layernorm.weight")) tensor.Scale(factor);
        if (name.ends_with("kv_b_proj.weight_scale_inv")) tensor.Scale(1 / factor);
      }
      edited.WriteTensors();
      EXPECT_TRUE(ScoreShort(edited.path(), options) == plain) << factor << ", chunks of " << chunk;
    }
  }
}

// Nothing else is NaN here, so only the latent's scale can carry it.
TEST_P(ModelTest, AnFp8CacheKeepsALatentThatIsNotFinite) {
  for (const float value : {NAN, INFINITY}) {
    EditedCheckpoint edited;
    OwnedTensor& norm = edited.tensors().at("model.layers.3.self_attn.kv_a_layernorm.weight");
    std::vector<float> weights = norm.Floats();
    weights[300] = value;
    norm.Assign(weights, "BF16");
    edited.WriteTensors();
    for (const int chunk : {6, 2048}) {
      const RunOptions options{.chunk = chunk, .draft_steps = 0, .cache_format = CacheFormat::kFp8};
      const auto is_nan = [](float logprob) { return std::isnan(logprob); };
      EXPECT_TRUE(std::ranges::all_of(ScoreShort(edited.path(), options).target, is_nan)) << value << ", " << chunk;
    }
  }
}

TEST_P(ModelTest, MatchesTransformersFromBf16) {
  EditedCheckpoint edited(R"({"quantization_config": null})");
  const Checkpoint original(kTinyModel);
  for (const auto& modules : {ListTargetModules(original.config()), ListDraftModules(original.config())}) {
    for (const Module& module : modules) {
      if (original.Format(module).IsQuantized()) edited.Dequantize(module.name);
    }
  }
  edited.WriteTensors();
  for (const ScoredCase& scored : ScoredCases()) ExpectReferenceValues(edited.path(), scored);
}

TEST_P(ModelTest, MatchesTransformersFromMixedFormats) {
  EditedCheckpoint edited;
  for (const char* module : {"0.self_attn.q_a_proj", "0.mlp.down_proj", "1.self_attn.kv_b_proj",
                             "1.self_attn.indexer.wq_b", "2.self_attn.indexer.wk", "2.mlp.shared_experts.gate_proj",
                             "2.mlp.shared_experts.up_proj", "3.mlp.shared_experts.down_proj", "4.self_attn.o_proj"}) {
    edited.Dequantize(std::string("model.layers.") + module);
  }
  edited.WriteTensors(3);
  ExpectReferenceValues(edited.path(), ShortSparseCase());
}

// Shows that the limits would catch these mistakes in the code too.
TEST_P(ModelTest, EachMistakeInTheConfigBreaksTheLimit) {
  const ScoredCase& scored = ScoredCases()[2];
  for (const char* mistake : {
           R"({"index_topk": 1024})",
           R"({"indexer_types": ["full", "full", "shared", "shared"]})",
           R"({"rope_parameters": {"rope_theta": 1000000}})",
           R"({"indexer_rope_interleave": false})",
           R"({"rope_interleave": false})",
           R"({"norm_topk_prob": false})",
       }) {
    const Scores scores = Score(*device_, EditedCheckpoint(mistake).path(), scored.ids, {.draft_steps = 0});
    const double difference = CompareLogprobs(scores.target, scored.expected.target).mean;
    fmt::print("{:.3f} with {}\n", difference, mistake);
    EXPECT_GT(difference, kTargetLimit.mean) << mistake;
  }
}

TEST_P(ModelTest, ChunksChangeNoBit) {
  const int largest = device_->IsGpu() ? kMaxExactRows : RunOptions().chunk;
  const Scores whole = ScoreShort(kTinyModel, {.chunk = largest});
  for (const int chunk : {1, 6, 64, 100}) EXPECT_TRUE(ScoreShort(kTinyModel, {.chunk = chunk}) == whole) << chunk;
  EXPECT_TRUE(ScoreShort(kTinyModel, {.chunk = largest, .score_bytes = 0}) == whole);
  EXPECT_TRUE(ScoreShort(kTinyModel, {.chunk = 150, .score_bytes = 50'000}) == whole);
}

TEST_P(ModelTest, StagesChangeNoBit) {
  const Scores whole = ScoreShort(kTinyModel);
  EXPECT_TRUE(ScoreShort(kTinyModel, {.cuts = {2}}) == whole);
  EXPECT_TRUE(ScoreShort(kTinyModel, {.cuts = {1, 3}}) == whole);  // Layer 3 needs layer 2's selection.

  // The middle stage has no indexer, and passes on what it was given.
  const EditedCheckpoint edited(R"({"indexer_types": ["full", "full", "shared", "shared"]})");
  EXPECT_TRUE(ScoreShort(edited.path(), {.cuts = {2, 3}}) == ScoreShort(edited.path()));
}

TEST_P(ModelTest, GraphsChangeNoBit) {
  EXPECT_TRUE(ScoreShort(kTinyModel, {.chunk = 32, .graph = true}) == ScoreShort(kTinyModel, {.chunk = 32}));
}

// An offset that lost its high bits would land on the first half of the sequence.
TEST_P(ModelTest, PagesBeyond4GiBChangeNoBit) {
  if (!device_->IsGpu() || device_->Memory().free < size_t{30} << 30) GTEST_SKIP() << "It needs a large GPU.";
  EditedCheckpoint one_layer(R"({"num_hidden_layers": 1, "indexer_types": ["full"], "mlp_layer_types": ["dense"]})");
  std::erase_if(one_layer.tensors(), [](const auto& entry) {
    return entry.first.starts_with("model.layers.") && !entry.first.starts_with("model.layers.0.");
  });
  one_layer.WriteTensors();
  const auto& ids = ScoredCases()[2].ids;
  // 2^32 values of the latent cache, and 2^32 bytes of the indexer's.
  for (const auto& [cache, page_size] : {std::pair<CacheFormat, size_t>{CacheFormat::kBf16, kPageTokens * kKeyDim},
                                         {CacheFormat::kFp8, sizeof(IndexPage)}}) {
    for (const int chunk : {4, 100, 2048}) {
      RunOptions options{.chunk = chunk, .draft_steps = 0, .cache_format = cache};
      const Scores near = Score(*device_, one_layer.path(), ids, options);
      options.far_page = static_cast<int>((size_t{1} << 32) / page_size);
      EXPECT_TRUE(Score(*device_, one_layer.path(), ids, options) == near) << page_size << ", chunks of " << chunk;
    }
  }
}

TEST_P(ModelTest, RunsWithoutMtpTensors) {
  EditedCheckpoint edited;
  std::erase_if(edited.tensors(), [](const auto& entry) { return entry.first.starts_with("model.layers.4."); });
  edited.WriteTensors();
  EXPECT_TRUE(ScoreShort(edited.path(), {.draft_steps = 0}).target == ScoreShort(kTinyModel).target);
  EXPECT_NE(ErrorOf([&] { ScoreShort(edited.path()); }).find("cannot draft with MTP"), std::string::npos);
}

TEST_P(ModelTest, DraftsThatShareTheirSelectionSeeNoLaterRow) {
  for (const int cached : {64, 192}) {
    EXPECT_TRUE(DraftFromTip(kTinyModel, {.cached = cached}) ==
                DraftFromTip(kTinyModel, {.cached = cached, .stale_key = 1, .hide_second_row = true}));
  }
}

TEST_P(ModelTest, DraftsThatSelectAnewAttendToTheirOwnRows) {
  const EditedCheckpoint edited(R"({"index_share_for_mtp_iteration": false})");
  for (const int cached : {64, 192}) {
    SCOPED_TRACE(cached);
    const auto shared = DraftFromTip(kTinyModel, {.cached = cached});
    const auto own = DraftFromTip(edited.path(), {.cached = cached});
    EXPECT_TRUE(own[0] == shared[0]);
    EXPECT_GT(CompareLogprobs(own[1], shared[1]).mean,
              0);  // Below index_topk, only the row's own key can explain this.
    EXPECT_TRUE(DraftFromTip(edited.path(), {.cached = cached, .stale_key = 1}) == own);
    EXPECT_GT(CompareLogprobs(DraftFromTip(edited.path(), {.cached = cached, .hide_second_row = true})[2], own[2]).mean,
              0);
  }
}

// Scores lie between 0 and 1, so these biases always choose the same two experts, in the same order. On the offset,
// rounding them to BF16 or F16 would leave the choice to the scores.
TEST_P(ModelTest, RouterBiasKeepsItsPrecision) {
  const auto score_with_offset = [&](float offset) {
    EditedCheckpoint edited;
    std::vector<float> bias(8, offset);
    bias[6] += 2;
    bias[7] += 4;
    for (auto& [name, tensor] : edited.tensors()) {
      if (name.ends_with("e_score_correction_bias")) tensor.Assign(bias, "F32");
    }
    edited.WriteTensors();
    return Score(*device_, edited.path(), ScoredCases()[0].ids);
  };
  const Scores plain = score_with_offset(0);
  EXPECT_TRUE(score_with_offset(16384) == plain);
  EXPECT_GT(CompareLogprobs(plain.target, ScoredCases()[0].expected.target).mean, kTargetLimit.mean);
}

// Shrinking the input of every RMS norm, and epsilon by the square, changes nothing, unless some norm has an epsilon of
// its own. In transformers the latent norms do.
TEST_P(ModelTest, LatentNormsUseTheConfiguredEpsilon) {
  constexpr float kShrink = 0x1p-12F;
  EditedCheckpoint edited(fmt::format(R"({{"rms_norm_eps": {}}})", 1e-5 * kShrink * kShrink));
  for (auto& [name, tensor] : edited.tensors()) {
    const bool is_kv = name.ends_with("kv_a_proj_with_mqa.weight_scale_inv");
    if (!is_kv && !name.ends_with("q_a_proj.weight_scale_inv") && !name.ends_with("o_proj.weight_scale_inv") &&
        !name.ends_with("down_proj.weight_scale_inv") && name != "model.embed_tokens.weight") {
      continue;
    }
    std::vector<float> values = tensor.Floats();
    // kv_a's last row of blocks makes the rotated key, which is not normed.
    for (size_t i = 0; i < values.size() - (is_kv ? tensor.shape[1] : 0); ++i) values[i] *= kShrink;
    tensor.Assign(values, std::string(tensor.dtype));
  }
  edited.WriteTensors();
  const Scores scores = ScoreShort(edited.path(), {.draft_steps = 0});
  EXPECT_TRUE(CompareLogprobs(scores.target, ShortSparseCase().expected.target).IsWithin(kTargetLimit));
}

TEST_P(ModelTest, DummyWeightsRouteRowsIndependently) {
  constexpr int kRows = 64;
  constexpr int kPages = 4;
  const EditedCheckpoint edited(R"({"num_hidden_layers": 12, "indexer_types": null, "mlp_layer_types": null,
      "n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 64})");
  const Checkpoint checkpoint(edited.path(), LoadFormat::kDummy);
  Model model(checkpoint, {.rows = kRows, .logit_rows = kRows, .context = kPages * kPageTokens}, kPages, *device_);
  model.RandomizeCaches(1);
  Uploader upload(*device_);
  const PageTable table{upload({0, 1, 2, 3}), kPages};
  std::vector<int32_t> tokens(kRows);
  std::iota(tokens.begin(), tokens.end(), 0);

  // At position 0 the rows attend only to one another, which draws them together most.
  for (const int position : {0, 3 * kPageTokens}) {
    for (const int rows : {1, 4, 6, kRows}) {
      const int draws = kRows / rows;  // One draw of a few rows is too noisy.
      double distinct = 0;
      for (int draw = 0; draw < draws; ++draw) {
        model.Forward({upload.Run(position, std::span(tokens).subspan(draw * rows, rows)), table, position + rows});
        distinct += model.DistinctExperts(rows) / draws;
      }
      const double independent = 256 * (1 - std::pow(1 - 8.0 / 256, rows));
      EXPECT_NEAR(distinct, independent, 0.05 * independent) << rows << " rows at " << position;
    }
    const std::vector<float> logits = Download(*device_, model.Logits(kRows, nullptr), size_t{kRows} * 1024);
    // The mean magnitude of a standard normal variable.
    EXPECT_NEAR(CompareLogprobs(logits, std::vector<float>(logits.size())).mean, 0.8, 0.1);
  }
}

}  // namespace
}  // namespace winnow::test
