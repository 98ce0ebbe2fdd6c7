#include "cli/model_source.h"

#include <functional>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/locate.h"
#include "model/stage.h"
#include "text/tokenizer.h"

namespace winnow {
namespace {

namespace fs = std::filesystem;

// `check_text` throws if the text's files, wherever they are, cannot be used.
fs::path LocateModel(const ModelSource& source, const EngineOptions& options, bool with_tokenizer,
                     const std::function<void(const fs::path&)>& check_text) {
  const auto check = [&](const fs::path& folder) {
    const Stage runnable(Checkpoint(folder, LoadFormat::kDummy, options.hf_overrides),
                         {.drafts = options.num_speculative_tokens > 0});
    if (check_text) check_text(folder);
  };
  fs::path folder = Locate(source.model, {.revision = source.revision,
                                          .download_dir = source.download_dir,
                                          .config = true,
                                          .tokenizer = with_tokenizer,
                                          .weights = !options.dummy_weights,
                                          .check = check});
  if (!exists(folder / "config.json"))
    throw Error("MODEL's folder must have a config.json, and '{}' has none", source.model);
  return folder;
}

void RequireModel(const ModelSource& source) {
  if (source.model.empty()) throw Error("MODEL is required: a hub id, or a folder such as models/tiny-glm-dsa");
}

}  // namespace

void ModelSource::Locate(EngineOptions& options) const {
  RequireModel(*this);
  options.model = LocateModel(*this, options, /*with_tokenizer=*/false, nullptr);
}

fs::path ModelSource::LocateConfig(const std::string& hf_overrides) const {
  EngineOptions options{.hf_overrides = hf_overrides, .dummy_weights = true};
  Locate(options);
  return options.model;
}

void ModelSource::Locate(ServingOptions& options) const {
  RequireModel(*this);
  options.root = model;
  const bool has_text = !options.skip_tokenizer_init;
  if (has_text && (tokenizer.value_or(model) != model || tokenizer_revision)) {
    options.tokenizer = winnow::Locate(
        tokenizer.value_or(model), {.revision = tokenizer_revision, .download_dir = download_dir, .tokenizer = true});
  }
  options.engine.model =
      LocateModel(*this, options.engine, has_text && !options.tokenizer, [&](const fs::path& folder) {
        if (has_text) const Tokenizer readable(options.tokenizer.value_or(folder));
      });
}

}  // namespace winnow
