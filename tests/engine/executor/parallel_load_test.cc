#include "engine/executor/parallel_load.h"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>

#include "engine/harness.h"
#include "model/model.h"

namespace winnow::test {
namespace {

LoadProgress Unshown(int /*rank*/) {
  return [](size_t, size_t) {};
}

TEST(ParallelLoad, OneRanksErrorStopsThoseOfEveryStage) {
  ParallelLoad loading({.pipeline_parallel_size = 2, .tensor_parallel_size = 2}, Unshown);
  const auto load_rank = [&](int rank) {
    if (rank == 3) throw Error("a bad tensor");
    for (const LoadProgress progress = loading.ProgressOf(rank);;) progress(0, 1);  // It would never end.
  };
  const auto load_stage = [&](int stage) { loading.Run(2, [&](int i) { load_rank(2 * stage + i); }); };
  EXPECT_THAT([&] { loading.Run(2, load_stage); }, testing::ThrowsMessage<Error>(testing::StrEq("a bad tensor")));
}

TEST(ParallelLoad, KeepsTheRanksOfAStageAbreast) {
  constexpr int kParts = 1024;
  ParallelLoad loading({.tensor_parallel_size = 3}, Unshown);
  std::atomic<int> done[3] = {};
  loading.Run(3, [&](int rank) {
    const LoadProgress progress = loading.ProgressOf(rank);
    while (done[rank] < kParts) {
      progress(++done[rank] * ParallelLoad::kMostLead, kParts * ParallelLoad::kMostLead);
      for (const std::atomic<int>& other : done) ASSERT_LE(done[rank] - other, 1);
    }
  });
}

// Only the pages of headers and vectors are left to faults.
TEST(ParallelLoad, AColdCheckpointIsReadAheadAndOnlyOnce) {
  const TempFolder folder;
  size_t bytes = 0;
  for (const auto& file : std::filesystem::directory_iterator(kTinyModel)) {
    const std::filesystem::path copy = folder.path() / file.path().filename();
    copy_file(file, copy);
    bytes += file.file_size();
  }
  const Checkpoint checkpoint(folder.path());
  const auto usage = [] {
    rusage used{};
    getrusage(RUSAGE_SELF, &used);
    return used;
  };
  // As on a disk with no read-ahead of its own.
  for (const Module& module : ListTargetModules(checkpoint.config())) {
    if (!module.IsMatrix()) continue;
    for (const std::span<const std::byte> extent : checkpoint.Extents(module)) {
      const size_t offset = reinterpret_cast<uintptr_t>(extent.data()) % getpagesize();
      madvise(const_cast<std::byte*>(extent.data() - offset), offset + extent.size(), MADV_RANDOM);
    }
  }
  for (const auto& file : std::filesystem::directory_iterator(folder.path())) {
    const int descriptor = open(file.path().c_str(), O_RDONLY);
    fsync(descriptor);
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
    close(descriptor);
  }

  const std::unique_ptr<Device> device = OpenDevice({.kind = DeviceKind::kCpu, .threads = 1});
  const std::unique_ptr<Communicator> peers = ConnectLoopback(*device, 4);
  const rusage before = usage();
  for (int rank = 0; rank < 4; ++rank) {
    const Model model(checkpoint, {.rows = 1, .logit_rows = 1, .context = 1, .shard = {.rank = rank, .ranks = 4}}, 1,
                      *device, peers.get());
  }
  const size_t read = (usage().ru_inblock - before.ru_inblock) * 512;
  if (read < bytes / 8) GTEST_SKIP() << "this file system has no disk, or keeps its pages";
  EXPECT_LE(read, bytes * 5 / 4);
  EXPECT_LT(usage().ru_majflt - before.ru_majflt, read / getpagesize() / 16);
}

}  // namespace
}  // namespace winnow::test
