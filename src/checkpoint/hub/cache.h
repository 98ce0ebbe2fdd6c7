#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "checkpoint/hub/remote.h"

namespace winnow::hub {

// One repository in huggingface_hub's cache. Other processes may use it at the same time.
//
//   models--OWNER--MODEL/blobs/ETAG              A file's contents
//                        snapshots/COMMIT/NAME   A relative link to a blob
//                        .no_exist/COMMIT/NAME   Empty: the commit has no such file
//                        refs/REVISION           A commit
//   .locks/models--OWNER--MODEL/ETAG.lock        Held by whoever writes that blob
class Cache {
 public:
  Cache(const std::filesystem::path& root, const std::string& id);

  std::filesystem::path root() const { return folder_.parent_path(); }
  std::filesystem::path Blobs() const { return folder_ / "blobs"; }
  std::filesystem::path Blob(const RemoteFile& file) const { return Blobs() / file.etag; }
  std::filesystem::path Lock(const RemoteFile& file) const { return locks_ / (file.etag + ".lock"); }
  std::filesystem::path Snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }

  bool Has(const std::string& commit, const std::string& name) const;
  // Puts a file whose blob is whole into its snapshot.
  void Link(const RemoteFile& file) const;

  // Failing to write these two records is only a warning, so that a read-only cache serves.
  bool IsAbsent(const std::string& commit, const std::string& name) const;
  void MarkAbsent(const std::string& commit, const std::string& name) const;
  std::optional<std::string> Commit(const std::string& revision) const;
  void SetCommit(const std::string& revision, const std::string& commit) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace winnow::hub
