#include "checkpoint/hub/blob.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/hub/names.h"
#include "checkpoint/hub/retry.h"

namespace winnow::hub {
namespace {

namespace fs = std::filesystem;

// Open for reading and writing, and made if it is not there.
class File {
 public:
  explicit File(fs::path path) : path_(std::move(path)) {
    create_directories(path_.parent_path());
    descriptor_ = Check(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666), "open");
  }
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { close(descriptor_); }

  size_t Size() const { return Status().st_size; }
  void Truncate(size_t size) const { Check(ftruncate(descriptor_, static_cast<off_t>(size)), "truncate"); }
  void Sync() const { Check(fsync(descriptor_), "write"); }

  size_t Read(size_t offset, std::vector<char>& buffer) const {
    return Check(pread(descriptor_, buffer.data(), buffer.size(), static_cast<off_t>(offset)), "read");
  }

  void Write(size_t offset, std::string_view bytes) const {
    for (size_t done = 0; done < bytes.size();) {
      done += Check(pwrite(descriptor_, &bytes[done], bytes.size() - done, static_cast<off_t>(offset + done)), "write");
    }
  }

  // Until it is closed. A lock on a file that its last holder has deleted would keep nobody out.
  bool TryLock() const {
    const int result = flock(descriptor_, LOCK_EX | LOCK_NB);
    if (result != 0 && errno == EWOULDBLOCK) return false;
    Check(result, "lock");
    if (Status().st_uid == geteuid())
      fchmod(descriptor_, 0664);  // Whatever the umask, for a cache that a group shares.
    return Status().st_nlink > 0;
  }

 private:
  template <typename Result>
  Result Check(Result result, const char* verb) const {
    if (result < 0) throw Error("cannot {} {}: {}", verb, path_.string(), std::generic_category().message(errno));
    return result;
  }

  struct stat Status() const {
    struct stat status = {};
    Check(fstat(descriptor_, &status), "examine");
    return status;
  }

  fs::path path_;
  int descriptor_ = -1;
};

fs::path PartialPath(const Cache& cache, const RemoteFile& file) { return cache.Blob(file) += ".incomplete"; }

// It reads the file back, so that what an earlier process wrote is checked too.
bool MatchesEtag(const File& contents, const RemoteFile& file) {
  const bool git = IsHex(file.etag, 40);
  if (!git && !IsHex(file.etag, 64)) return true;
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> hash(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  if (!hash || EVP_DigestInit(hash.get(), git ? EVP_sha1() : EVP_sha256()) != 1) throw Error("OpenSSL cannot hash it");
  if (git) {
    const std::string header = fmt::format("blob {}", file.size);
    EVP_DigestUpdate(hash.get(), header.c_str(), header.size() + 1);
  }
  std::vector<char> buffer(size_t{1} << 20);
  for (size_t offset = 0, count = 0; (count = contents.Read(offset, buffer)) > 0; offset += count) {
    EVP_DigestUpdate(hash.get(), buffer.data(), count);
  }
  std::vector<unsigned char> digest(file.etag.size() / 2);
  EVP_DigestFinal(hash.get(), digest.data(), nullptr);
  return fmt::format("{:02x}", fmt::join(digest, "")) == file.etag;
}

// Brings `partial` to the file's size. Only failures in a row count: an attempt that gets further starts the count
// anew.
void Fill(const File& partial, Remote& remote, const RemoteFile& file, const std::stop_token& stop,
          const std::function<void(size_t)>& report) {
  const auto write = [&](size_t offset, std::string_view bytes) {
    if (offset + bytes.size() > file.size) throw Error("it is longer than the {} bytes announced", file.size);
    partial.Write(offset, bytes);
    report(offset + bytes.size());
  };
  if (partial.Size() > file.size) partial.Truncate(0);
  for (size_t start = 0; (start = partial.Size()) < file.size;) {
    Retry(file.name, Persist, stop, [&] {
      try {
        remote.Read(file, start, write);
      } catch (const TransientError& error) {
        if (partial.Size() == start || stop.stop_requested()) throw;
        LogWarning("{}: {}. Resuming at byte {}", file.name, error.what(), partial.Size());
      }
      if (partial.Size() == start) throw TransientError("it ends after {} of {} bytes", start, file.size);
    });
  }
}

}  // namespace

bool HasBlob(const Cache& cache, const RemoteFile& file) {
  std::error_code absent;
  return file_size(cache.Blob(file), absent) == file.size && !absent;
}

size_t PartialBytes(const Cache& cache, const RemoteFile& file) {
  std::error_code absent;
  const size_t size = file_size(PartialPath(cache, file), absent);
  return absent || size > file.size ? 0 : size;
}

void FetchBlob(Remote& remote, const Cache& cache, const RemoteFile& file, const std::stop_token& stop,
               const std::function<void(size_t)>& report) {
  std::optional<File> lock;
  for (bool first = true; !lock.emplace(cache.Lock(file)).TryLock(); first = false) {
    if (first) LogInfo("Waiting for another process that is downloading {}", file.name);
    Pause(std::chrono::milliseconds(100), stop);
    report(PartialBytes(cache, file));
  }
  if (HasBlob(cache, file)) return;

  const File partial(PartialPath(cache, file));
  for (bool first = true;; first = false) {
    Fill(partial, remote, file, stop, report);
    if (MatchesEtag(partial, file)) break;
    partial.Truncate(0);
    if (!first) throw Error("its contents do not match the hub's hash, after two downloads");
    LogWarning("{} does not match the hub's hash. Downloading it again", file.name);
  }
  partial.Sync();
  rename(PartialPath(cache, file), cache.Blob(file));
}

}  // namespace winnow::hub
