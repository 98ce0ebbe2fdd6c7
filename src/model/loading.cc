#include "model/loading.h"

#include <algorithm>
#include <deque>
#include <future>
#include <vector>

namespace winnow {
namespace {

constexpr size_t kWritersAhead = 12;
constexpr size_t kBytesWorthAThread = size_t{1} << 20;

struct Read {
  const WeightWriter* writer;
  std::span<const std::byte> codes;  // Of the whole matrix. A rank's slice of columns touches nearly all its pages.
};

// In the order of the files, which a disk reads fastest.
std::vector<Read> PlanReads(const Checkpoint& checkpoint, std::span<const WeightWriter> writers) {
  std::vector<Read> reads;
  for (const WeightWriter& writer : writers) {
    reads.push_back({&writer, writer.source ? checkpoint.Extents(*writer.source).front() : std::span<std::byte>()});
  }
  std::ranges::stable_sort(reads, std::less(), [](const Read& read) { return read.codes.data(); });
  return reads;
}

// Reads a byte of every page, so that the disk and the page faults hold up this thread and not the one that copies.
StoredMatrix Fetch(const Checkpoint& checkpoint, const WeightWriter& writer) {
  constexpr size_t kPageBytes = 4096;
  if (!writer.source) return {};
  std::ranges::for_each(checkpoint.Extents(*writer.source), ReadAhead);
  StoredMatrix matrix = checkpoint.ReadMatrix(*writer.source);
  const volatile std::byte* codes = matrix.view.codes;
  const size_t bytes = (matrix.view.rows - 1) * matrix.view.code_stride + matrix.view.RowBytes();
  for (size_t at = 0; at < bytes; at += kPageBytes) static_cast<void>(codes[at]);
  return matrix;
}

}  // namespace

void LoadWeights(const Checkpoint& checkpoint, std::span<const WeightWriter> writers, Device& device,
                 const LoadProgress& progress) {
  size_t total = 0;
  for (const WeightWriter& writer : writers) total += writer.bytes;

  const std::vector<Read> reads = PlanReads(checkpoint, writers);
  std::deque<std::future<StoredMatrix>> ahead;
  auto next = reads.begin();
  size_t done = 0;
  if (progress) progress(done, total);
  for (const Read& read : reads) {
    for (; next != reads.end() && ahead.size() < kWritersAhead; ++next) {
      const auto policy = next->codes.size() >= kBytesWorthAThread ? std::launch::async : std::launch::deferred;
      ahead.push_back(std::async(policy, Fetch, std::cref(checkpoint), std::cref(*next->writer)));
    }
    read.writer->write(device, ahead.front().get().view);
    ahead.pop_front();
    if (progress) progress(done += read.writer->bytes, total);
  }
  device.Synchronize();
}

}  // namespace winnow
