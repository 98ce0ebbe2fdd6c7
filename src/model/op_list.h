#pragma once

#include <vector>

#include "comm/communicator.h"
#include "device/device.h"

namespace winnow {

// Collects operations, so that the device sees as many together as it can: a whole layer's, or under tensor parallelism
// those between two all-reduces.
class OpList {
 public:
  // Under tensor parallelism there are `peers`, and this rank leaves its part of each sum in `partial`.
  OpList(Device& device, Communicator* peers, Bf16* partial) : device_(device), peers_(peers), partial_(partial) {}

  void Add(const Op& op) { ops_.push_back(op); }

  // For an operation whose `out` is a sum over the ranks, each of which runs it on its slice of the inputs.
  template <typename Operation>
  void AddRowParallel(Operation op) {
    if (peers_ == nullptr) return Add(op);
    const AllReduceOp all_reduce{CountOf(op.rows), partial_, op.add, op.out, op.next_norm, /*follows_partial=*/true};
    op.add = false;
    op.out = Hidden::Partial(partial_, op.out.normed.width);
    Add(op);
    Exchange(all_reduce);
  }

  void Exchange(const auto& collective) {
    Submit();
    peers_->Run(collective);
  }

  // Among the ranks that divide a cache.
  void ExchangeInSubgroup(const auto& collective) {
    Submit();
    peers_->Subgroup().Run(collective);
  }

  bool HasFastLinks() const { return peers_ != nullptr && peers_->HasFastLinks(); }

  // Hands the operations so far to the device.
  void Submit() {
    if (!ops_.empty()) device_.Run(ops_);
    ops_.clear();
  }

 private:
  static int CountOf(int rows) { return rows; }
  static int CountOf(const Rows& rows) { return rows.count; }

  Device& device_;
  Communicator* peers_;
  Bf16* partial_;
  std::vector<Op> ops_;
};

}  // namespace winnow
