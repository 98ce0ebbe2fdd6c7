#include "model/loading.h"

#include <deque>
#include <future>

namespace winnow {
namespace {

constexpr size_t kWritersAhead = 12;
constexpr size_t kBytesWorthAThread = size_t{1} << 20;

// Reads a byte of every page, so that the disk and the page faults hold up this thread and not the one that copies.
StoredMatrix Fetch(const Checkpoint& checkpoint, const WeightWriter& writer) {
  constexpr size_t kPageBytes = 4096;
  if (!writer.source) return {};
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

  std::deque<std::future<StoredMatrix>> ahead;
  auto next = writers.begin();
  size_t done = 0;
  for (const WeightWriter& writer : writers) {
    for (; next != writers.end() && ahead.size() < kWritersAhead; ++next) {
      const auto policy =
          next->source && next->bytes >= kBytesWorthAThread ? std::launch::async : std::launch::deferred;
      ahead.push_back(std::async(policy, Fetch, std::cref(checkpoint), std::cref(*next)));
    }
    writer.write(device, ahead.front().get().view);
    ahead.pop_front();
    if (progress) progress(done += writer.bytes, total);
  }
  device.Synchronize();
}

}  // namespace winnow
