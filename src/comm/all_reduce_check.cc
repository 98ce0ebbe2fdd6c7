#include <algorithm>
#include <future>
#include <vector>

#include "base/random.h"
#include "comm/groups.h"

namespace winnow {
namespace {

constexpr int kWidth = 2048;
constexpr int kRounds = 4;  // So that LL buffers are reused.

// Small whole numbers, whose sums are exact in any order.
float Term(int round, int rank, size_t i) { return static_cast<float>(RandomBits(DeriveKey(round, rank), i) % 7) - 3; }

class RankBuffers {
 public:
  RankBuffers(Device& device, int rank, int rows)
      : device_(device), rows_(rows), count_(static_cast<size_t>(rows) * kWidth) {
    for (int round = 0; round < kRounds; ++round) {
      std::vector<Bf16> terms(count_);
      for (size_t i = 0; i < count_; ++i) terms[i] = ToBf16(Term(round, rank, i));
      partials_.push_back(Place(terms));
    }
    out_ = {Place(std::vector<Bf16>(count_)),
            {Place(std::vector<Bf16>(count_)), Place(std::vector<float>(count_ / kNormTile)), kWidth}};
    norm_ = Place(std::vector<float>(kWidth, 1));
  }

  void Run(Communicator& communicator) {
    for (Bf16* partial : partials_) communicator.Run(AllReduceOp{rows_, partial, /*add=*/true, out_, norm_});
    device_.Synchronize();
  }

  bool Equals(const std::vector<float>& expected) {
    std::vector<Bf16> sums(count_);
    device_.Download(sums.data(), out_.residual, count_ * sizeof(Bf16));
    device_.Synchronize();
    return std::ranges::equal(sums, expected, {}, [](Bf16 sum) { return ToFloat(sum); });
  }

 private:
  template <typename T>
  T* Place(const std::vector<T>& values) {
    std::byte* const placed = buffers_.emplace_back(device_.Allocate(values.size() * sizeof(T))).get();
    device_.Upload(placed, values.data(), values.size() * sizeof(T));
    return reinterpret_cast<T*>(placed);
  }

  Device& device_;
  int rows_;
  size_t count_;
  std::vector<Buffer> buffers_;
  std::vector<Bf16*> partials_;
  Hidden out_;
  const float* norm_ = nullptr;
};

}  // namespace

bool AllReducesCorrectly(std::span<Device* const> devices, const Group& group, int rows) {
  // Allocating may wait for the whole GPU, so it is done before any rank waits for another.
  std::vector<RankBuffers> ranks;
  ranks.reserve(devices.size());
  std::vector<float> expected(static_cast<size_t>(rows) * kWidth);
  for (int rank = 0; Device * device : devices) {
    ranks.emplace_back(*device, rank, rows);
    for (int round = 0; round < kRounds; ++round) {
      for (size_t i = 0; i < expected.size(); ++i) expected[i] += Term(round, rank, i);
    }
    ++rank;
  }

  std::vector<std::future<void>> runs;
  runs.reserve(ranks.size());
  for (size_t i = 0; i < ranks.size(); ++i) {
    runs.push_back(std::async(std::launch::async, [&, i] { ranks[i].Run(*group[i]); }));
  }
  for (std::future<void>& run : runs) run.get();
  return std::ranges::all_of(ranks, [&](RankBuffers& rank) { return rank.Equals(expected); });
}

}  // namespace winnow
