#pragma once

#include <string>
#include <vector>

#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/remote.h"
#include "checkpoint/hub/settings.h"

namespace winnow::hub {

// Fills one snapshot of the cache, a few files at a time, and logs its progress. Throws Error.
class Download {
 public:
  Download(const Settings& settings, const Cache& cache, std::string id, std::string commit);

  // Makes sure of a file that the commit may lack.
  void IfPresent(const std::string& name);
  // Makes sure of files that the commit must have. It starts on none unless the disk has room for all.
  void All(const std::vector<std::string>& names) const;

 private:
  void Store(const std::vector<RemoteFile>& files) const;

  const Settings& settings_;
  const Cache& cache_;
  std::string id_;
  std::string commit_;
  Remote remote_;
};

}  // namespace winnow::hub
