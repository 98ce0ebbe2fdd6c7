#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "engine/options.h"
#include "server/generation/served_model.h"

namespace winnow {

// Where the flags say that a model is. `model`, `draft_model` and `tokenizer` are each a folder or a hub id.
struct ModelSource {
  std::string model;
  std::optional<std::string> revision;
  std::optional<std::string> draft_model;
  std::optional<std::string> draft_revision;
  std::optional<std::string> tokenizer;
  std::optional<std::string> tokenizer_revision;
  std::optional<std::filesystem::path> download_dir;

  // These fill in the options' folders, and download what those options will read. They throw Error.
  void Locate(EngineOptions& options) const;
  // These two download no weight unless the model will fit this machine.
  void LocateStages(EngineOptions& options) const;
  void Locate(ServingOptions& options) const;
  void LocateConfigs(EngineOptions& options) const;  // Downloads no weight.
};

}  // namespace winnow
