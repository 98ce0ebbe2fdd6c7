#include "checkpoint/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <mutex>
#include <string>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace winnow {
namespace {

// The signal handler can take no lock, so these form a list that only grows.
struct Region {
  uintptr_t start;
  std::atomic<size_t> size;  // 0 once it is unmapped.
  std::string message;
  Region* next = nullptr;
};

std::atomic<Region*> regions = nullptr;
struct sigaction earlier_action;

void OnBusError(int number, siginfo_t* info, void* /*context*/) {
  static std::atomic_flag reported;
  for (const Region* region = regions; region != nullptr; region = region->next) {
    if (reinterpret_cast<uintptr_t>(info->si_addr) - region->start >= region->size) continue;
    while (reported.test_and_set()) pause();  // Several threads load.
    [[maybe_unused]] const auto written = write(STDERR_FILENO, region->message.data(), region->message.size());
    _exit(1);
  }
  sigaction(number, &earlier_action, nullptr);
  raise(number);
}

Region* Register(const void* start, size_t size, const std::filesystem::path& path) {
  static std::once_flag handled;
  std::call_once(handled, [] {
    struct sigaction action = {};
    action.sa_sigaction = OnBusError;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &earlier_action);
  });
  auto* region = new Region{
      reinterpret_cast<uintptr_t>(start), size,
      fmt::format("error: {} was cut short while it was being read, or its disk has failed\n", path.string())};
  while (!regions.compare_exchange_weak(region->next, region)) {
  }
  return region;
}

}  // namespace

MappedFile::MappedFile(std::filesystem::path path) : path_(std::move(path)) {
  std::error_code error;
  written_ = last_write_time(path_, error);
  size_ = file_size(path_, error);
  if (error) throw Error("cannot read {}: {}", path_.string(), error.message());
  if (size_ == 0) return;

  const int file = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  void* const data = file < 0 ? MAP_FAILED : mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file, 0);
  const int cause = errno;
  if (file >= 0) close(file);
  if (data == MAP_FAILED) throw Error("cannot read {}: {}", path_.string(), std::generic_category().message(cause));
  mapping_.reset(data,
                 [region = Register(data, size_, path_)](void* start) { munmap(start, region->size.exchange(0)); });
}

void ReadAhead(std::span<const std::byte> bytes) {
  constexpr size_t kPieceBytes = size_t{128} << 10;  // A call may read no more than the disk's own read-ahead.
  static const auto kPageBytes = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const std::byte* const end = bytes.data() + bytes.size();
  for (const std::byte* at = bytes.data() - reinterpret_cast<uintptr_t>(bytes.data()) % kPageBytes; at < end;) {
    const size_t piece = std::min<size_t>(kPieceBytes, end - at);
    madvise(const_cast<std::byte*>(at), piece, MADV_WILLNEED);
    at += piece;
  }
}

// A file that has been deleted still has its pages.
void MappedFile::RequireUnchanged() const {
  std::error_code gone;
  if ((last_write_time(path_, gone) != written_ || file_size(path_, gone) != size_) && !gone) {
    throw Error("{} has changed while it was being read. Start again once it is whole", path_.string());
  }
}

}  // namespace winnow
