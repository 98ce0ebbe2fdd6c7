#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <span>
#include <vector>

#include "comm/communicator.h"

namespace winnow {

enum class Collective : uint8_t { kAllReduce, kAllGather, kBroadcast, kAllToAll };

// Runs collectives on a group, checks them against the host's results, and times them. All its memory is allocated
// beforehand, since allocating may wait for a rank that is waiting for another.
class GroupTester {
 public:
  static constexpr int kRounds = 4;  // Collectives in a graph, so that the host's launches do not blur their time.
  static constexpr int kLaunches =
      5;  // Of that graph. One is checked, one lets the ranks meet, and the rest are timed.

  // For up to `rows` rows of options.width BF16 values.
  GroupTester(std::span<Device* const> devices, const GroupOptions& options, int rows);

  // Returns the microseconds that one takes. Throws Error if a result is wrong or does not come in time. No kernel is
  // then left waiting, but the group may have been aborted.
  double Run(const Group& group, Collective collective, int rows);

  size_t Bytes(int rows) const { return static_cast<size_t>(rows) * width_ * sizeof(Bf16); }

 private:
  struct Rank {
    Device* device;
    std::vector<Bf16> terms;                   // Each round takes another stretch.
    std::vector<Buffer> data;                  // [kRounds]
    std::vector<std::unique_ptr<Event>> ends;  // [kLaunches]
    std::vector<Buffer> memory;
    Hidden out;
    const float* norm = nullptr;
  };

  std::span<const Bf16> Terms(int rank, int round, int rows) const;
  int PartWords() const { return CeilDiv<int>(width_ / 2, std::ssize(ranks_)); }
  int64_t AllToAllPart(int rows) const { return rows * (width_ / 4 / std::ssize(ranks_) * 4); }
  void RunRounds(const Rank& rank, Communicator& peers, Collective collective, int rows) const;
  void OnEachRank(const Group& group, std::chrono::duration<double> timeout, const std::function<void(size_t)>& work);
  bool HasRightValues(Collective collective, int rows) const;
  std::vector<Bf16> Expected(Collective collective, int rows) const;
  std::vector<Bf16> ExpectedOfAllToAll(int rank, int rows) const;

  GroupOptions options_;
  int width_ = options_.width;
  std::deque<Rank> ranks_;
};

}  // namespace winnow
