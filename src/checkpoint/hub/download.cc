#include "checkpoint/hub/download.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <filesystem>
#include <functional>
#include <stop_token>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/units.h"
#include "checkpoint/hub/blob.h"
#include "checkpoint/hub/retry.h"

namespace winnow::hub {
namespace {

constexpr size_t kConnections = 8;
constexpr size_t kBytesWorthALine = size_t{1} << 20;

using Job = std::function<void(size_t index, Remote& remote, const std::stop_token& stop)>;

// Runs `job` for each index below `count`. The first failure stops the others, and is thrown.
void InParallel(const Settings& settings, const std::string& id, size_t count, const Job& job) {
  std::stop_source stop;
  std::exception_ptr failure;
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    try {
      Remote remote(settings, id, stop.get_token());
      for (size_t index = 0; !stop.stop_requested() && (index = next++) < count;) job(index, remote, stop.get_token());
    } catch (...) {
      if (stop.request_stop()) failure = std::current_exception();
    }
  };
  std::vector<std::jthread> workers(std::min(count, kConnections));
  for (std::jthread& worker : workers) worker = std::jthread(work);
  workers.clear();
  if (failure) std::rethrow_exception(failure);
}

void RequireSpace(const std::filesystem::path& folder, size_t bytes) {
  create_directories(folder);
  const std::filesystem::space_info disk = space(folder);
  if (disk.capacity > 0 && bytes > disk.available) {  // Some network file systems report no size at all.
    throw Error("it needs {} more, and {} has {} free. Make room, or choose another --download-dir", Bytes(bytes),
                folder.string(), Bytes(disk.available));
  }
}

}  // namespace

Download::Download(const Settings& settings, const Cache& cache, std::string id, std::string commit)
    : settings_(settings), cache_(cache), id_(std::move(id)), commit_(std::move(commit)), remote_(settings, id_) {}

void Download::IfPresent(const std::string& name) {
  if (cache_.Has(commit_, name) || cache_.IsAbsent(commit_, name)) return;
  const Lookup found = Retry(name, Persist, {}, [&] { return remote_.Find(commit_, name); });
  if (found.file) Store({*found.file});
  if (found.surely_absent) cache_.MarkAbsent(commit_, name);
}

void Download::All(const std::vector<std::string>& names) const {
  std::vector<RemoteFile> files;
  for (const std::string& name : names) {
    if (!cache_.Has(commit_, name)) files.push_back({.name = name});
  }
  InParallel(settings_, id_, files.size(), [&](size_t index, Remote& remote, const std::stop_token& stop) {
    RemoteFile& file = files[index];
    file = Retry(file.name, Persist, stop, [&] { return remote.Require(commit_, file.name); });
  });
  Store(files);
}

void Download::Store(const std::vector<RemoteFile>& files) const {
  std::vector<RemoteFile> wanted;
  std::vector<Progress::Part> parts;
  for (const RemoteFile& file : files) {
    if (HasBlob(cache_, file)) {  // Another commit has the same file.
      cache_.Link(file);
    } else {
      wanted.push_back(file);
      parts.push_back({.done = PartialBytes(cache_, file), .size = file.size});
    }
  }
  if (wanted.empty()) return;

  Progress progress("Downloaded", std::move(parts));
  RequireSpace(cache_.Blobs(), progress.Left());
  if (progress.Left() >= kBytesWorthALine) {
    const std::string what = wanted.size() == 1 ? wanted[0].name : fmt::format("{} files", wanted.size());
    LogInfo("Downloading {} of {} ({})", what, id_, Bytes(progress.Left()));
  }
  InParallel(settings_, id_, wanted.size(), [&](size_t index, Remote& remote, const std::stop_token& stop) {
    const RemoteFile& file = wanted[index];
    try {
      FetchBlob(remote, cache_, file, stop, [&](size_t done) { progress.Set(index, done); });
    } catch (const Error& error) {
      throw Error("{}: {}", file.name, error.what());
    }
    progress.Set(index, file.size);
    cache_.Link(file);
  });
}

}  // namespace winnow::hub
