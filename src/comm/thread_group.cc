// CPU ranks share an address space, so they only have to meet, and read one another's arrays.

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <condition_variable>
#include <limits>
#include <mutex>
#include <optional>
#include <thread>

#include "base/channel.h"
#include "base/stall_timer.h"
#include "comm/groups.h"
#include "device/cpu/cpu_device.h"
#include "device/cpu/ops.h"

namespace winnow {
namespace {

class Rendezvous {
 public:
  Rendezvous(int ranks, std::chrono::duration<double> timeout) : everyone_((1U << ranks) - 1), timeout_(timeout) {}

  // Calls use(arrays) while every rank lends its own, unless the meeting is broken.
  template <typename Use>
  void Lend(int rank, const void* array, const Use& use) {
    if (broken_) return;
    arrays_[rank] = array;
    if (!Meet(rank)) return;
    use(arrays_);
    Meet(rank);
  }

  void Break() {
    const std::scoped_lock lock(mutex_);
    broken_ = true;
    changed_.notify_all();
  }

  void ThrowIfBroken() {
    if (!broken_) return;
    const std::scoped_lock lock(mutex_);
    if (absent_) throw RankTimeout(*absent_, timeout_);
    throw Closed();
  }

 private:
  bool Meet(int rank) {
    constexpr int kYields = 200;  // The others are usually close behind, and a sleep costs more than a layer's sum.
    std::unique_lock lock(mutex_);
    const uint64_t round = round_;
    present_ |= 1U << rank;
    if (present_ == everyone_ && !broken_) {
      present_ = 0;
      ++round_;
      changed_.notify_all();
      return true;
    }
    // A rank that has come to read must be waited for even after a break, or it would read an array that is in use.
    const bool reading = round % 2 == 1;
    const auto over = [&] { return round_ != round || (broken_ && (!reading || present_ == everyone_)); };
    if (broken_) changed_.notify_all();
    lock.unlock();
    for (int i = 0; i < kYields && round_ == round; ++i) std::this_thread::yield();
    lock.lock();
    for (StallTimer timer; !changed_.wait_for(lock, StallTimer::kPollPeriod, over);) {
      if (timer.Elapsed() < timeout_) continue;
      absent_ = std::countr_one(present_);
      broken_ = true;
      changed_.notify_all();
      break;
    }
    return round_ != round;
  }

  const unsigned everyone_;
  const std::chrono::duration<double> timeout_;
  std::array<const void*, kMaxGroupRanks> arrays_{};

  std::mutex mutex_;
  std::condition_variable changed_;
  unsigned present_ = 0;  // A bit for each rank.
  std::atomic<uint64_t> round_ = 0;
  std::atomic<bool> broken_ = false;
  std::optional<int> absent_;
};

constexpr int64_t kWord = 4;

// One head's, over one rank's keys.
struct PartialAttention {
  const Bf16* sums = nullptr;
  float log_total = 0;
};

void Combine(std::span<const PartialAttention> parts, Bf16* out) {
  float peak = std::numeric_limits<float>::lowest();
  for (const PartialAttention& part : parts) peak = std::fmax(peak, part.log_total);
  std::array<float, kLatentDim> sums{};
  float total = 0;
  for (const PartialAttention& part : parts) {
    const float weight = std::exp2(part.log_total - peak);
    total += weight;
    for (int i = 0; i < kLatentDim; ++i) sums[i] += weight * ToFloat(part.sums[i]);
  }
  for (int i = 0; i < kLatentDim; ++i) out[i] = ToBf16(total == 0 ? 0 : sums[i] / total);
}

class ThreadCommunicator final : public Communicator {
 public:
  // A meeting of one rank stands for mirrors.
  ThreadCommunicator(Device& device, int rank, int ranks, std::shared_ptr<Rendezvous> rendezvous, bool mirrored)
      : device_(device), rank_(rank), ranks_(ranks), mirrored_(mirrored), rendezvous_(std::move(rendezvous)) {}

  void Run(const AllReduceOp& op) override {
    cpu::Enqueue(device_, [this, op](cpu::Context& context) {
      rendezvous_->Lend(Seat(rank_), op.partial, [&](const auto& arrays) {
        std::array<const Bf16*, kMaxGroupRanks> terms{};
        for (int r = 0; r < ranks_; ++r) terms[r] = static_cast<const Bf16*>(arrays[Seat(r)]);
        cpu::SumInto(context, op.rows, std::span(terms).first(ranks_), op.add, op.out, op.next_norm);
      });
    });
  }

  void Run(const AllGatherOp& op) override {
    cpu::Enqueue(device_, [this, op](cpu::Context& /*context*/) {
      const auto is_wanted = [&](int line) { return op.wanted == nullptr || op.wanted[line] != 0; };
      if (op.wanted != nullptr && std::all_of(op.wanted, op.wanted + op.lines, std::logical_not())) return;
      if (op.own != nullptr) PlaceOwnPart(op);
      rendezvous_->Lend(Seat(rank_), op.data, [&](const auto& arrays) {
        for (int line = 0; line < op.lines; ++line) {
          for (int r = 0; r < ranks_ && is_wanted(line); ++r) {
            if (r != rank_) CopyPart(op, line, r, arrays[Seat(r)]);
          }
        }
      });
    });
  }

  void Run(const BroadcastOp& op) override {
    Run(AllGatherOp{.lines = 1, .data = op.data, .words = op.words, .part = op.words});
  }

  void Run(const AllToAllOp& op) override {
    cpu::Enqueue(device_, [this, op](cpu::Context& /*context*/) {
      rendezvous_->Lend(Seat(rank_), op.from, [&](const auto& arrays) {
        for (int r = 0; r < ranks_; ++r) {
          const Bf16* from = static_cast<const Bf16*>(arrays[Seat(r)]) + (mirrored_ ? r : rank_) * op.part;
          std::copy_n(from, op.part, op.to + r * op.part);
        }
      });
    });
  }

  void Run(const CombineAttentionOp& op) override {
    cpu::Enqueue(device_, [this, op](cpu::Context& context) {
      rendezvous_->Lend(Seat(rank_), &op, [&](const auto& arrays) {
        context.pool.For(op.rows * op.heads, int64_t{kLatentDim} * ranks_, [&](int query, int /*thread*/) {
          std::array<PartialAttention, kMaxGroupRanks> parts;
          for (int r = 0; r < ranks_; ++r) {
            const auto& theirs = *static_cast<const CombineAttentionOp*>(arrays[Seat(r)]);
            const int at = (query / op.heads * ranks_ + (mirrored_ ? r : rank_)) * op.heads + query % op.heads;
            parts[r] = {cpu::Line(theirs.sums, at, kLatentDim), theirs.log_totals[at]};
          }
          Combine(std::span(parts).first(ranks_), cpu::Line(op.out, query, kLatentDim));
        });
      });
    });
  }

  void Abort() override { rendezvous_->Break(); }
  void ThrowIfBroken() const override { rendezvous_->ThrowIfBroken(); }

 private:
  int Seat(int rank) const { return mirrored_ ? 0 : rank; }
  int Source(int rank) const { return mirrored_ ? rank_ : rank; }

  void PlaceOwnPart(const AllGatherOp& op) const {
    for (int64_t line = 0; line < op.lines; ++line) {
      std::copy_n(static_cast<const std::byte*>(op.own) + kWord * line * op.part, kWord * op.part,
                  static_cast<std::byte*>(op.data) + kWord * (line * op.words + int64_t{rank_} * op.part));
    }
  }

  void CopyPart(const AllGatherOp& op, int64_t line, int64_t rank, const void* from) const {
    const int64_t words = std::clamp<int64_t>(op.words - rank * op.part, 0, op.part);
    std::copy_n(static_cast<const std::byte*>(from) +
                    kWord * (line * op.words + int64_t{Source(static_cast<int>(rank))} * op.part),
                kWord * words, static_cast<std::byte*>(op.data) + kWord * (line * op.words + rank * op.part));
  }

  Device& device_;
  int rank_;
  int ranks_;
  bool mirrored_;
  std::shared_ptr<Rendezvous> rendezvous_;
};

}  // namespace

Group ConnectThreads(std::span<Device* const> devices, const GroupOptions& options) {
  const auto ranks = static_cast<int>(devices.size());
  const auto rendezvous = std::make_shared<Rendezvous>(ranks, options.timeout);
  Group group;
  for (int rank = 0; rank < ranks; ++rank) {
    group.push_back(std::make_unique<ThreadCommunicator>(*devices[rank], rank, ranks, rendezvous, /*mirrored=*/false));
  }
  return group;
}

std::unique_ptr<Communicator> LoopBackThread(Device& device, int ranks, int rank) {
  return std::make_unique<ThreadCommunicator>(device, rank, ranks,
                                              std::make_shared<Rendezvous>(1, GroupOptions().timeout),
                                              /*mirrored=*/true);
}

}  // namespace winnow
