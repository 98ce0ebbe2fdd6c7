#include "checkpoint/hub/cache.h"

#include <fstream>
#include <random>
#include <system_error>

#include "base/file.h"
#include "base/log.h"
#include "checkpoint/hub/names.h"

namespace winnow::hub {
namespace {

namespace fs = std::filesystem;

std::string FolderName(std::string id) {
  if (const size_t slash = id.find('/'); slash != std::string::npos) id.replace(slash, 1, "--");
  return "models--" + id;
}

// Makes `path` under another name first, so that a reader sees either all of the old one or all of the new.
template <typename Make>
void Replace(const fs::path& path, const Make& make) {
  create_directories(path.parent_path());
  const fs::path draft = fmt::format("{}.{:08x}.tmp", path.string(), std::random_device()());
  try {
    make(draft);
    rename(draft, path);
  } catch (...) {
    std::error_code ignored;
    remove(draft, ignored);
    throw;
  }
}

void WriteRecord(const fs::path& path, const std::string& text) {
  try {
    Replace(path, [&](const fs::path& draft) { WriteTextFile(draft, text); });
  } catch (const std::runtime_error& error) {
    LogWarning("Going on without {}: {}", path.string(), error.what());
  }
}

}  // namespace

Cache::Cache(const fs::path& root, const std::string& id)
    : folder_(root / FolderName(id)), locks_(root / ".locks" / FolderName(id)) {}

bool Cache::Has(const std::string& commit, const std::string& name) const {
  return is_regular_file(Snapshot(commit) / name);
}

void Cache::Link(const RemoteFile& file) const {
  const fs::path link = Snapshot(file.commit) / file.name;
  const fs::path blob = Blob(file).lexically_relative(link.parent_path());
  Replace(link, [&](const fs::path& draft) { create_symlink(blob, draft); });
}

bool Cache::IsAbsent(const std::string& commit, const std::string& name) const {
  return exists(folder_ / ".no_exist" / commit / name);
}

void Cache::MarkAbsent(const std::string& commit, const std::string& name) const {
  WriteRecord(folder_ / ".no_exist" / commit / name, "");
}

std::optional<std::string> Cache::Commit(const std::string& revision) const {
  if (IsCommit(revision)) return revision;
  std::string commit;
  std::ifstream(folder_ / "refs" / revision) >> commit;
  return IsCommit(commit) ? std::optional(commit) : std::nullopt;
}

void Cache::SetCommit(const std::string& revision, const std::string& commit) const {
  if (Commit(revision) != commit) WriteRecord(folder_ / "refs" / revision, commit);
}

}  // namespace winnow::hub
