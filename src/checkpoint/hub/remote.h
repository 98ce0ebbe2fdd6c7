#pragma once

#include <cstddef>
#include <optional>
#include <stop_token>
#include <string>

#include "checkpoint/hub/http.h"
#include "checkpoint/hub/settings.h"

namespace winnow::hub {

struct RemoteFile {
  std::string name;
  std::string commit;
  std::string etag;  // The name of its blob. On the hub itself, a hash: see blob.h.
  size_t size = 0;
};

struct Lookup {
  std::optional<RemoteFile> file;
  bool surely_absent = false;  // The hub said so. A mirror's bare 404 may mean only that it has no copy yet.
};

// A model's repository on the hub, for one thread. It uses only the "resolve" route, which every mirror has.
// Throws Error saying why the hub refuses, or TransientError.
class Remote {
 public:
  Remote(const Settings& settings, std::string id, std::stop_token stop = {});

  Lookup Find(const std::string& revision, const std::string& name);
  RemoteFile Require(const std::string& revision, const std::string& name);

  // Of a very large file, it reads only a part.
  void Read(const RemoteFile& file, size_t offset, const HttpClient::Sink& sink);

 private:
  std::string Path(const std::string& revision, const std::string& name) const;
  Error Refusal(const Reply& reply, const std::string& revision) const;

  HttpClient http_;
  std::string id_;
  bool has_token_;
};

}  // namespace winnow::hub
