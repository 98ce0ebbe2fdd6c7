#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <stop_token>

#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/remote.h"

// One file's way into the cache. It grows as ETAG.incomplete, under the blob's lock, and takes the blob's name once it
// is checked and on the disk. An ETag of 64 hex digits is the file's SHA-256, and one of 40 is its name in Git. With
// any other, which only a mirror gives, the size is all that can be checked.
namespace winnow::hub {

bool HasBlob(const Cache& cache, const RemoteFile& file);

// What an earlier download has left to go on from.
size_t PartialBytes(const Cache& cache, const RemoteFile& file);

// Resumes and retries as need be, and tells `report` how many of the file's bytes are there. Throws Error.
void FetchBlob(Remote& remote, const Cache& cache, const RemoteFile& file, const std::stop_token& stop,
               const std::function<void(size_t)>& report);

}  // namespace winnow::hub
