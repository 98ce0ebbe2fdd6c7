#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

namespace winnow {

struct LocateOptions {
  std::optional<std::string> revision;                // A branch, a tag or a commit. By default, main.
  std::optional<std::filesystem::path> download_dir;  // In place of the hub's standard cache.

  // The parts that are needed. The weights need the config.
  bool config = false;
  bool tokenizer = false;
  bool weights = false;
  std::string tensor_prefix;  // Of the weights, only the shards with a tensor whose name starts so are needed.

  // Gets the folder, with the other parts in it, before any weight is downloaded. It throws to refuse the model.
  std::function<void(const std::filesystem::path&)> check;
};

// The folder that `name` stands for: itself if it is one, or else that hub id's snapshot in the cache, into which the
// parts that it lacks are downloaded. Throws Error saying what to change.
std::filesystem::path Locate(const std::string& name, const LocateOptions& options);

}  // namespace winnow
