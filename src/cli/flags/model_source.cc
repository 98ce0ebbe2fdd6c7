#include "cli/flags/model_source.h"

#include <functional>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/locate.h"
#include "model/stage.h"
#include "text/tokenizer.h"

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
  std::function<void(const fs::path&)> check_text;  // Throws if the text's files, wherever they are, cannot be used.
};

void LocateModels(const ModelSource& source, const Needs& needs, EngineOptions& options) {
  constexpr std::string_view kDraftRole = "The draft model";
  LocateOptions draft{.revision = source.draft_revision, .download_dir = source.download_dir, .config = true};
  if (source.draft_model) options.draft_model = LocateFolder(*source.draft_model, kDraftRole, draft);

  const auto check = [&](const fs::path& folder) {
    const Stage runnable(
        Checkpoint(folder, LoadFormat::kDummy, options.hf_overrides, options.draft_model),
        {.drafts = DraftNeeds::Of(options.speculation.method, options.num_speculative_tokens).mtp_layer});
    if (needs.check_text) needs.check_text(folder);
  };
  options.model = LocateFolder(source.model, "MODEL",
                               {.revision = source.revision,
                                .download_dir = source.download_dir,
                                .config = true,
                                .tokenizer = needs.tokenizer,
                                .weights = needs.weights,
                                .check = check});
  if (!source.draft_model || !needs.weights) return;
  draft.weights = true;
  draft.tensor_prefix = DraftPrefix(ReadModelConfig(options.model, options.hf_overrides));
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
  const auto check_text = [&](const fs::path& folder) {
    if (has_text) const Tokenizer readable(options.tokenizer.value_or(folder));
  };
  LocateModels(*this, {!options.engine.dummy_weights, has_text && !options.tokenizer, check_text}, options.engine);
}

}  // namespace winnow
