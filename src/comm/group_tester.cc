#include "comm/group_tester.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <future>
#include <numeric>

#include "base/affinity.h"
#include "base/error.h"
#include "base/random.h"
#include "base/stall_timer.h"

namespace winnow {

GroupTester::GroupTester(std::span<Device* const> devices, const GroupOptions& options, int rows) : options_(options) {
  const size_t count = static_cast<size_t>(rows) * width_;
  for (Device* device : devices) {
    Rank& rank = ranks_.emplace_back(Rank{device, std::vector<Bf16>(count + kRounds)});
    // Small whole numbers, whose sums are exact in any order.
    for (size_t i = 0; Bf16 & term : rank.terms)
      term = ToBf16(static_cast<float>(RandomBits(ranks_.size(), i++) % 7) - 3);
    for (int round = 0; round < kRounds; ++round) rank.data.push_back(device->Allocate(Bytes(rows)));
    for (int launch = 0; launch < kLaunches; ++launch) rank.ends.push_back(device->CreateEvent());
    const auto take = [&]<typename T>(T*& array, size_t size) {
      std::byte* const memory = rank.memory.emplace_back(device->Allocate(size * sizeof(T))).get();
      device->Fill(memory, 0, size * sizeof(T));
      array = reinterpret_cast<T*>(memory);
    };
    take(rank.out.residual, count);
    take(rank.out.normed.values, count);
    take(rank.out.normed.squares, count / kNormTile);
    take(rank.norm, width_);
    rank.out.normed.width = width_;
  }
}

std::span<const Bf16> GroupTester::Terms(int rank, int round, int rows) const {
  return std::span(ranks_[rank].terms).subspan(round, static_cast<size_t>(rows) * width_);
}

double GroupTester::Run(const Group& group, Collective collective, int rows) {
  for (int i = 0; i < std::ssize(ranks_); ++i) {
    const Rank& rank = ranks_[i];
    for (int round = 0; round < kRounds; ++round) {
      rank.device->Upload(rank.data[round].get(), Terms(i, round, rows).data(), Bytes(rows));
    }
    rank.device->Fill(rank.out.residual, 0, Bytes(rows));
    rank.device->Synchronize();
  }

  const auto patience = 2 * kLaunches * options_.check_timeout;
  std::vector<std::unique_ptr<Graph>> graphs(ranks_.size());
  const auto launch = [&](size_t i, int first, int end) {
    for (int n = first; n < end; ++n) {
      graphs[i]->Launch();
      ranks_[i].ends[n]->Record();
    }
    ranks_[i].ends[end - 1]->Wait();
  };
  OnEachRank(group, patience, [&](size_t i) {
    graphs[i] = ranks_[i].device->Record([&] { RunRounds(ranks_[i], *group[i], collective, rows); });
  });
  OnEachRank(group, options_.check_timeout, [&](size_t i) { launch(i, 0, 1); });
  if (!HasRightValues(collective, rows)) throw Error("a test gave wrong values");
  OnEachRank(group, patience, [&](size_t i) { launch(i, 1, kLaunches); });

  std::array<double, kLaunches - 2> milliseconds{};
  const auto& ends = ranks_.front().ends;
  for (int n = 2; n < kLaunches; ++n) milliseconds[n - 2] = ends[n]->MillisecondsSince(*ends[n - 1]);
  std::ranges::sort(milliseconds);
  return 1000 * milliseconds[milliseconds.size() / 2] / kRounds;
}

void GroupTester::RunRounds(const Rank& rank, Communicator& peers, Collective collective, int rows) const {
  for (const Buffer& buffer : rank.data) {
    auto* const data = reinterpret_cast<Bf16*>(buffer.get());
    if (collective == Collective::kAllReduce) peers.Run(AllReduceOp{rows, data, /*add=*/true, rank.out, rank.norm});
    if (collective == Collective::kAllGather) peers.Run(AllGatherOp{rows, data, width_ / 2, PartWords()});
    if (collective == Collective::kBroadcast) peers.Run(BroadcastOp{data, rows * width_ / 2});
    if (collective == Collective::kAllToAll) peers.Run(AllToAllOp{data, rank.out.residual, AllToAllPart(rows)});
  }
}

void GroupTester::OnEachRank(const Group& group, std::chrono::duration<double> timeout,
                             const std::function<void(size_t)>& work) {
  std::vector<std::future<void>> runs;
  runs.reserve(ranks_.size());
  for (size_t i = 0; i < ranks_.size(); ++i) {
    runs.push_back(std::async(std::launch::async, [&, i] {
      const ScopedAffinity affinity(ranks_[i].device->NearbyCores());
      try {
        work(i);
      } catch (...) {
        group[i]->Abort();
        throw;
      }
    }));
  }
  StallTimer timer;
  for (const std::future<void>& run : runs) {
    while (run.wait_for(StallTimer::kPollPeriod) == std::future_status::timeout) {
      if (timer.Elapsed() < timeout) continue;
      group.front()->Abort();
      throw Error("a test did not end within {} s", timeout.count());
    }
  }
  for (std::future<void>& run : runs) run.get();
  group.front()->ThrowIfBroken();
}

bool GroupTester::HasRightValues(Collective collective, int rows) const {
  const bool is_all_to_all = collective == Collective::kAllToAll;
  std::vector<Bf16> expected = is_all_to_all ? std::vector<Bf16>() : Expected(collective, rows);
  for (int i = 0; const Rank& rank : ranks_) {
    if (is_all_to_all) expected = ExpectedOfAllToAll(i++, rows);
    std::vector<Bf16> actual(expected.size());
    const size_t bytes = actual.size() * sizeof(Bf16);
    const void* out = rank.out.residual;
    rank.device->Download(actual.data(),
                          is_all_to_all || collective == Collective::kAllReduce ? out : rank.data.back().get(), bytes);
    rank.device->Synchronize();
    if (std::memcmp(actual.data(), expected.data(), bytes) != 0) return false;
  }
  return true;
}

std::vector<Bf16> GroupTester::ExpectedOfAllToAll(int rank, int rows) const {
  std::vector<Bf16> values;
  for (int peer = 0; peer < std::ssize(ranks_); ++peer) {
    const auto part = Terms(peer, kRounds - 1, rows).subspan(rank * AllToAllPart(rows), AllToAllPart(rows));
    values.insert(values.end(), part.begin(), part.end());
  }
  return values;
}

// The sum of all rounds, or what the last one leaves.
std::vector<Bf16> GroupTester::Expected(Collective collective, int rows) const {
  std::vector<Bf16> values(static_cast<size_t>(rows) * width_);
  if (collective != Collective::kAllReduce) {
    for (size_t i = 0; i < values.size(); ++i) {
      const size_t source = collective == Collective::kBroadcast ? 0 : i % width_ / 2 / PartWords();
      values[i] = ranks_[source].terms[i + kRounds - 1];
    }
    return values;
  }
  std::vector<float> totals(values.size() + kRounds);
  for (const Rank& rank : ranks_) {
    for (size_t i = 0; i < totals.size(); ++i) totals[i] += ToFloat(rank.terms[i]);
  }
  for (size_t i = 0; i < values.size(); ++i) values[i] = ToBf16(std::reduce(&totals[i], &totals[i + kRounds]));
  return values;
}

}  // namespace winnow
