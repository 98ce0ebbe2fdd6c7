#pragma once

#include <gmock/gmock.h>

#include <deque>
#include <future>
#include <numeric>

#include "base/channel.h"
#include "comm/communicator.h"
#include "device/harness.h"

// Ranks take GPUs of their own if there are enough, as on the emulator, and otherwise share one.
namespace winnow::test {

inline constexpr int kWidth = 320;  // A row does not fill its last warp.

template <typename T>
std::vector<uint16_t> Bits(const std::vector<T>& values) {
  std::vector<uint16_t> bits(values.size());
  for (size_t i = 0; i < values.size(); ++i) bits[i] = values[i].bits;
  return bits;
}

inline std::vector<Bf16> RandomValues(size_t count, uint64_t key) {
  std::vector<Bf16> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = ToBf16(RandomNormal(key, i));
  return values;
}

struct SumArrays {
  SumArrays(Device& device, int rows, int rank)
      : partial(device, RandomValues(size_t{kWidth} * rows, 1 + rank)),
        residual(device, RandomValues(size_t{kWidth} * rows, 0)),
        normed(device, size_t{kWidth} * rows),
        squares(device, size_t{kWidth} / kNormTile * rows),
        norm(device, Floats(kWidth, 2)),
        op{rows, partial.data(), true, {residual.data(), {normed.data(), squares.data(), kWidth}}, norm.data()} {}

  Array<Bf16> partial, residual, normed;
  Array<float> squares, norm;
  AllReduceOp op;
};

class GroupTest : public OnEachDevice {
 protected:
  GroupOptions Open(int ranks, GroupOptions options = {}) {
    group_.clear();
    devices_.clear();
    subgroup_ranks_ = options.subgroup_ranks > 1 ? options.subgroup_ranks : ranks;
    options.shared_gpus = FindCudaDriver().gpus < kMaxGroupRanks;
    for (int rank = 0; rank < ranks; ++rank) {
      DeviceOptions device = TestOptions(GetParam());
      device.threads = 1;
      device.gpu = options.shared_gpus ? 0 : rank;
      if (rank == std::ssize(owned_)) owned_.push_back(OpenDevice(device));
      devices_.push_back(owned_[rank].get());
    }
    return options;
  }

  void Connect(int ranks, const GroupOptions& options = {}) {
    const GroupOptions settled = Open(ranks, options);
    group_ = ConnectGroup(devices_, settled);
  }

  void OnEachRank(const std::function<void(int rank)>& work) {
    std::deque<std::future<void>> runs;
    for (int rank = 0; rank < std::ssize(devices_); ++rank) {
      runs.push_back(std::async(std::launch::async, [&, rank] {
        work(rank);
        devices_[rank]->Synchronize();
        group_[rank]->ThrowIfBroken();
      }));
    }
    for (std::future<void>& run : runs) run.get();
  }

  // Once directly, then twice from a graph. Only the custom kernels keep a sum in FP32.
  void ExpectExactSums(int rows, bool in_bf16 = false) {
    std::deque<SumArrays> arrays;
    std::vector<std::unique_ptr<Graph>> graphs;
    std::vector<std::vector<Bf16>> terms;
    Floats sums(size_t{kWidth} * rows);
    for (int rank = 0; Device * device : devices_) {
      const SumArrays& added = arrays.emplace_back(*device, rows, rank);
      for (size_t i = 0; const Bf16 term : added.partial.Read()) sums[i++] += ToFloat(term);
      graphs.push_back(device->Record([&] { group_[rank]->Run(added.op); }));
      terms.push_back(added.partial.Read());
      ++rank;
    }
    for (float& sum : sums) sum = in_bf16 ? ToFloat(ToBf16(sum)) : sum;
    std::vector<Bf16> residual = arrays[0].residual.Read();
    std::vector<Bf16> normed(residual.size());
    for (size_t i = 0; i < residual.size(); ++i) {
      for (int run = 0; run < 3; ++run) residual[i] = ToBf16(ToFloat(residual[i]) + sums[i]);
      normed[i] = ToBf16(2 * ToFloat(residual[i]));
    }

    OnEachRank([&](int rank) {
      group_[rank]->Run(arrays[rank].op);
      for (int run = 0; run < 2; ++run) {
        arrays[rank].partial.Write(terms[rank]);
        graphs[rank]->Launch();
      }
    });
    for (const SumArrays& rank : arrays) {
      EXPECT_TRUE(Bits(rank.residual.Read()) == Bits(residual)) << rows << " rows on " << arrays.size() << " ranks";
      EXPECT_TRUE(Bits(rank.normed.Read()) == Bits(normed));
      EXPECT_EQ(rank.squares.Read(), arrays[0].squares.Read());
    }
  }

  // The last rank's part is short. With no flags, all of four lines are wanted.
  void ExpectGathered(const Ints& wanted = {}) {
    constexpr int kPart = 1501;
    const int words = static_cast<int>(devices_.size() - 1) * kPart + 76;
    const auto lines_on = [&](int rank, bool gathered) {
      Ints all(size_t{4} * words, -1);
      for (int i = 0; i < std::ssize(all); ++i) {
        if (i % words / kPart == rank || (gathered && (wanted.empty() || wanted[i / words] != 0))) all[i] = i;
      }
      return all;
    };
    std::deque<Array<int32_t>> lines;
    std::deque<Array<int32_t>> flags;
    for (int rank = 0; Device * device : devices_) {
      lines.emplace_back(*device, lines_on(rank++, false));
      flags.emplace_back(*device, wanted);
    }
    RunFromGraphs([&](int rank) {
      group_[rank]->Run(
          AllGatherOp{4, lines[rank].data(), words, kPart, wanted.empty() ? nullptr : flags[rank].data()});
    });
    for (int rank = 0; const auto& held : lines) EXPECT_TRUE(held.Read() == lines_on(rank++, true));
  }

  // Among neighbours of `ranks`. Every part is whole, and comes from its place or from `own`.
  void ExpectWholePartsGathered(int lines, int part, bool in_place) {
    const int ranks = subgroup_ranks_;
    const auto word = [&](int rank, int line, int i) { return (rank * lines + line) * part + i; };
    const auto gathered = [&](int rank, int only) {
      Ints all(size_t{1} * lines * ranks * part, -1);
      for (int i = 0; i < std::ssize(all); ++i) {
        const int from = rank / ranks * ranks + i / part % ranks;
        if (only < 0 || from == only) all[i] = word(from, i / (ranks * part), i % part);
      }
      return all;
    };
    std::deque<Array<int32_t>> data;
    std::deque<Array<int32_t>> own;
    for (int rank = 0; Device * device : devices_) {
      Ints words(size_t{1} * lines * part);
      std::iota(words.begin(), words.end(), word(rank, 0, 0));
      own.emplace_back(*device, words);
      data.emplace_back(*device, gathered(rank, in_place ? rank : kMaxGroupRanks));
      ++rank;
    }
    RunFromGraphs([&](int rank) {
      group_[rank]->Subgroup().Run(
          AllGatherOp{lines, data[rank].data(), ranks * part, part, nullptr, in_place ? nullptr : own[rank].data()});
    });
    for (int rank = 0; const auto& held : data) EXPECT_TRUE(held.Read() == gathered(rank++, -1)) << lines << " lines";
  }

  void ExpectBroadcast(int words) {
    Ints expected(words);
    std::iota(expected.begin(), expected.end(), 1);
    std::deque<Array<int32_t>> arrays;
    for (Device* device : devices_) arrays.emplace_back(*device, arrays.empty() ? expected : Ints(words, -1));
    RunFromGraphs([&](int rank) { group_[rank]->Run(BroadcastOp{arrays[rank].data(), words}); });
    for (const auto& array : arrays) EXPECT_TRUE(array.Read() == expected) << words << " words";
  }

  void ExpectAllToAll(int part) {
    const size_t count = devices_.size() * part;
    std::deque<Array<Bf16>> from;
    std::deque<Array<Bf16>> to;
    for (Device* device : devices_) {
      from.emplace_back(*device, RandomValues(count, from.size()));
      to.emplace_back(*device, count);
    }
    // NCCL connects at the first one, which therefore waits for the other ranks even while it is recorded.
    OnEachRank([&](int rank) { group_[rank]->Run(AllToAllOp{from[rank].data(), to[rank].data(), 4}); });
    RunFromGraphs([&](int rank) { group_[rank]->Run(AllToAllOp{from[rank].data(), to[rank].data(), part}); });
    for (size_t rank = 0; rank < to.size(); ++rank) {
      std::vector<Bf16> expected;
      for (size_t peer = 0; peer < to.size(); ++peer) {
        std::copy_n(&RandomValues(count, peer)[rank * part], part, std::back_inserter(expected));
      }
      EXPECT_TRUE(Bits(to[rank].Read()) == Bits(expected)) << "rank " << rank << " of " << to.size();
    }
  }

  void RunFromGraphs(const std::function<void(int rank)>& operations) {
    std::vector<std::unique_ptr<Graph>> graphs;
    graphs.reserve(devices_.size());
    for (int rank = 0; rank < std::ssize(devices_); ++rank)
      graphs.push_back(devices_[rank]->Record([&] { operations(rank); }));
    OnEachRank([&](int rank) { graphs[rank]->Launch(); });
  }

  std::vector<std::unique_ptr<Device>> owned_;
  std::vector<Device*> devices_;
  Group group_;
  int subgroup_ranks_ = 0;
};

}  // namespace winnow::test
