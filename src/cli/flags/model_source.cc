#include "cli/flags/model_source.h"

#include <functional>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/locate.h"
#include "engine/executor/ranks.h"
#include "engine/plan/planner.h"
#include "model/stage.h"

namespace winnow {
namespace {

namespace fs = std::filesystem;

fs::path LocateFolder(const std::string& name, std::string_view role, const LocateOptions& options) {
  fs::path folder = Locate(name, options);
  if (!exists(folder / "config.json"))
    throw Error("{}'s folder must have a config.json, and '{}' has none", role, name);
  return folder;
}

struct Needs {
  bool weights = false;
  bool tokenizer = false;
  std::function<void()> check;  // Throws to refuse the model before its weights are downloaded.
};

// By config.json alone. What other hosts have is not known yet, so a cluster gets only a warning.
void RequireFit(const EngineOptions& options) {
  const Checkpoint checkpoint(options.model, LoadFormat::kDummy, options.hf_overrides, options.draft_model);
  const Ranks ranks = OpenRanks(options);
  const std::vector<RankDevice> own = SeatRanks(ranks.hardware);
  std::vector<RankDevice> seats;
  for (size_t rank = 0; std::cmp_less(rank, options.RankCount()); ++rank) {
    seats.emplace_back(own[rank % own.size()]).host = static_cast<int>(rank / own.size());
  }
  const MemoryPlan plan = PlanMemory(options, checkpoint, std::move(seats));
  if (plan.Fits()) return;
  if (std::cmp_equal(own.size(), options.RankCount()))
    throw Error("its weights were not downloaded. {}", plan.Verdict());
  LogWarning("Downloading a model that fits only if the other hosts have more memory. With hosts like this one: {}",
             plan.Verdict());
}

void LocateModels(const ModelSource& source, const Needs& needs, EngineOptions& options) {
  constexpr std::string_view kDraftRole = "The draft model";
  LocateOptions draft{.revision = source.draft_revision, .download_dir = source.download_dir, .config = true};
  if (source.draft_model) options.draft_model = LocateFolder(*source.draft_model, kDraftRole, draft);

  const auto check = [&](const fs::path& folder) {
    const Stage runnable(
        Checkpoint(folder, LoadFormat::kDummy, options.hf_overrides, options.draft_model),
        {.drafts = DraftNeeds::Of(options.speculation.method, options.num_speculative_tokens).mtp_layer});
    options.model = folder;
    if (needs.check) needs.check();
  };
  options.model = LocateFolder(source.model, "MODEL",
                               {.revision = source.revision,
                                .download_dir = source.download_dir,
                                .config = true,
                                .tokenizer = needs.tokenizer,
                                .weights = needs.weights,
                                .check = check});
  const ModelConfig config = ReadModelConfig(options.model, options.hf_overrides);  // Before other files are blamed.
  if (!source.draft_model || !needs.weights) return;
  draft.weights = true;
  draft.tensor_prefix = DraftPrefix(config);
  options.draft_model = LocateFolder(*source.draft_model, kDraftRole, draft);
}

void RequireModel(const ModelSource& source) {
  if (source.model.empty()) throw Error("MODEL is required: a hub id, or a folder such as models/tiny-glm-dsa");
}

}  // namespace

void ModelSource::Locate(EngineOptions& options) const {
  RequireModel(*this);
  LocateModels(*this, {.weights = !options.dummy_weights}, options);
}

void ModelSource::LocateStages(EngineOptions& options) const {
  RequireModel(*this);
  LocateModels(*this, {.weights = !options.dummy_weights, .check = [&] { RequireFit(options); }}, options);
}

void ModelSource::LocateConfigs(EngineOptions& options) const {
  RequireModel(*this);
  LocateModels(*this, {}, options);
}

void ModelSource::Locate(ServingOptions& options) const {
  RequireModel(*this);
  options.root = model;
  const bool has_text = !options.skip_tokenizer_init;
  if (has_text && (tokenizer.value_or(model) != model || tokenizer_revision)) {
    options.tokenizer = winnow::Locate(
        tokenizer.value_or(model), {.revision = tokenizer_revision, .download_dir = download_dir, .tokenizer = true});
  }
  const auto check = [&] {
    ServedModel::CheckText(options);
    RequireFit(options.engine);
  };
  LocateModels(*this, {!options.engine.dummy_weights, has_text && !options.tokenizer, check}, options.engine);
}

}  // namespace winnow
