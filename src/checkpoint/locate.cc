#include "checkpoint/locate.h"

#include <algorithm>
#include <string_view>
#include <system_error>
#include <vector>

#include "base/ascii.h"
#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/download.h"
#include "checkpoint/hub/names.h"
#include "checkpoint/hub/remote.h"
#include "checkpoint/hub/retry.h"
#include "checkpoint/hub/settings.h"
#include "checkpoint/safetensors.h"

namespace winnow {
namespace {

namespace fs = std::filesystem;

// Small files that are read together. The required one is fetched last, so that it vouches for the others.
struct Part {
  std::vector<std::string> optional;
  std::string required;
};

std::vector<Part> SmallParts(const LocateOptions& options) {
  std::vector<Part> parts;
  if (options.config) parts.push_back({{"generation_config.json", "hf_quant_config.json"}, "config.json"});
  if (options.tokenizer) parts.push_back({{"tokenizer_config.json", "chat_template.jinja"}, "tokenizer.json"});
  return parts;
}

// A snapshot that was copied or mounted without the cache's blobs. An optional file would pass for absent.
void RefuseBrokenLinks(const fs::path& folder, const LocateOptions& options) {
  std::vector<std::string> names;
  for (const Part& part : SmallParts(options)) {
    names.push_back(part.required);
    names.insert(names.end(), part.optional.begin(), part.optional.end());
  }
  if (options.weights) names.emplace_back(fs::is_symlink(folder / kWeightIndex) ? kWeightIndex : kSingleWeightFile);
  for (const std::string& name : names) {
    const fs::path path = folder / name;
    if (!is_symlink(path) || exists(path)) continue;
    throw Error("{} is a link to {}, which is not there; a hub snapshot needs the blobs folder two levels above it",
                path.string(), read_symlink(path).string());
  }
}

Error GgufRefusal(const std::string& name) {
  return Error(
      "'{}' is in llama.cpp's GGUF format, which is not read. Give a folder or a hub id with config.json and "
      "safetensors, in BF16, FP8, NVFP4, MXFP4, or 4 or 8 bits from GPTQ, AWQ or compressed-tensors",
      name);
}

bool HoldsOnlyGguf(const fs::path& folder) {
  if (exists(folder / kWeightIndex) || exists(folder / kSingleWeightFile)) return false;
  std::error_code unlisted;
  const auto is_gguf = [](const fs::directory_entry& entry) { return entry.path().extension() == ".gguf"; };
  return std::ranges::any_of(fs::directory_iterator(folder, unlisted), is_gguf);
}

// A file, or a repository as such are named, with or without llama.cpp's :Q4_K_M.
bool NamesGguf(const std::string& name) {
  const std::string lower = AsciiLower(name);
  return lower.ends_with(".gguf") || lower.ends_with("-gguf") || lower.find("-gguf:") != std::string::npos;
}

// Few if nothing answers, since the name may be a mistyped folder on a machine without a network.
int RetriesWithoutCopy(const hub::TransientError& error) { return error.retry_after ? hub::Persist(error) : 2; }

// The cached copy will do, so only a busy moment is waited out.
int RetriesWithCopy(const hub::TransientError& error) {
  return error.retry_after && *error.retry_after <= std::chrono::seconds(2) ? 3 : 0;
}

// Finds or makes the snapshot of one hub id.
class Locator {
 public:
  Locator(const std::string& id, const LocateOptions& options)
      : id_(id), options_(options), cache_(options.download_dir.value_or(settings_.cache), id) {
    WINNOW_CHECK(!parts_.empty());
    if (!StaysInFolder(revision_)) throw Error("the revision '{}' is not a branch, a tag or a commit", revision_);
  }

  fs::path Run() const {
    const std::optional<std::string> cached = cache_.Commit(revision_);
    const std::optional<std::string> missing = cached ? FirstMissing(*cached) : "revision " + revision_;
    if (settings_.offline) {
      if (missing) {
        throw NotFound(
            fmt::format("HF_HUB_OFFLINE is set, and the cache {} lacks its {}", cache_.root().string(), *missing));
      }
      return cache_.Snapshot(*cached);
    }
    std::string commit;
    try {
      commit = AskForCommit(missing ? RetriesWithoutCopy : RetriesWithCopy);
    } catch (const Error& error) {
      if (missing) throw NotFound(error.what());
      LogWarning("Using the cached {}, which could not be checked for updates: {}", id_, error.what());
      return cache_.Snapshot(*cached);
    }
    try {
      Fetch(commit);
    } catch (const std::runtime_error& error) {
      throw Error("cannot fetch {}: {}", id_, error.what());
    }
    cache_.SetCommit(revision_, commit);  // Last, so that an update that fails leaves the old snapshot in use.
    return cache_.Snapshot(commit);
  }

 private:
  Error NotFound(std::string_view why) const {
    return Error("'{}' is not a local folder, and cannot be had from the hub: {}", id_, why);
  }

  std::string AskForCommit(hub::RetryPolicy retries) const {
    hub::Remote remote(settings_, id_);
    return hub::Retry(id_, retries, {}, [&] { return remote.Require(revision_, parts_.front().required).commit; });
  }

  std::vector<std::string> WeightFiles(const std::string& commit) const {
    if (!cache_.Has(commit, kWeightIndex)) return {kSingleWeightFile};
    return ListShards(cache_.Snapshot(commit) / kWeightIndex, options_.tensor_prefix);
  }

  std::optional<std::string> FirstMissing(const std::string& commit) const {
    for (const Part& part : parts_) {
      if (!cache_.Has(commit, part.required)) return part.required;
    }
    if (!options_.weights) return std::nullopt;
    for (const std::string& name : WeightFiles(commit)) {
      if (!cache_.Has(commit, name)) return name == kSingleWeightFile ? "weights" : name;
    }
    return std::nullopt;
  }

  void Fetch(const std::string& commit) const {
    hub::Download download(settings_, cache_, id_, commit);
    for (const Part& part : parts_) {
      for (const std::string& name : part.optional) download.IfPresent(name);
      download.All({part.required});
    }
    if (!options_.weights || !FirstMissing(commit)) return;
    if (options_.check) options_.check(cache_.Snapshot(commit));
    download.IfPresent(kWeightIndex);
    download.All(WeightFiles(commit));
  }

  const std::string& id_;
  const LocateOptions& options_;
  const std::string revision_ = options_.revision.value_or("main");
  const std::vector<Part> parts_ = SmallParts(options_);
  const hub::Settings settings_ = hub::ReadSettings();
  const hub::Cache cache_;
};

}  // namespace

fs::path Locate(const std::string& name, const LocateOptions& options) {
  std::error_code error;
  const fs::file_status status = fs::status(name, error);
  if (options.config && (is_directory(status) ? HoldsOnlyGguf(name) : NamesGguf(name))) throw GgufRefusal(name);
  if (is_directory(status)) {
    if (options.revision) LogInfo("The revision has no effect, since {} is a local folder", name);
    RefuseBrokenLinks(name, options);
    return name;
  }
  if (exists(status)) throw Error("'{}' is a file; give the folder that holds the model", name);
  if (!hub::IsRepositoryId(name)) {
    throw Error("'{}' is neither a folder ({}) nor a hub id such as zai-org/GLM-5.2", name, error.message());
  }
  fs::path snapshot = Locator(name, options).Run();
  LogInfo("{} is in {}", name, snapshot.string());
  return snapshot;
}

}  // namespace winnow
