#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "device/device.h"

// What the ranks of one tensor-parallel group do together.
namespace winnow {

inline constexpr int kMaxGroupRanks = 8;

// out = or += the sum of all ranks' `partial`. Every rank gets the same bits. Up to kMaxExactRows rows, the sum is
// in FP32 and in order of rank, so a row does not depend on the others.
struct AllReduceOp {
  int rows = 0;
  Bf16* partial = nullptr;  // [rows, out.normed.width] It may be overwritten.
  bool add = true;
  Hidden out;
  const float* next_norm = nullptr;
  bool follows_partial = false;  // The operation before it writes only `partial`, so the two may overlap.
};

// Rank r has words r * part up to (r + 1) * part of each line, or as many of them as there are. It gets the others'.
struct AllGatherOp {
  int lines = 0;
  void* data = nullptr;  // [lines, words] of 4 bytes.
  int words = 0;
  int part = 0;
  const int32_t* wanted = nullptr;  // [lines] The same on every rank. Lines with a 0 are left out, unless it is null.
  const void* own =
      nullptr;  // [lines, part] This rank's words, if they are not in `data` yet. Parts are then whole and even.
};

// Every rank gets the first one's data.
struct BroadcastOp {
  void* data = nullptr;  // [words] of 4 bytes.
  int words = 0;
};

// Rank r's part s becomes rank s's part r.
struct AllToAllOp {
  const Bf16* from = nullptr;  // [ranks, part]
  Bf16* to = nullptr;          // [ranks, part] It must not overlap `from`.
  int64_t part = 0;            // A multiple of 4.
};

// Every rank has attended to its own keys with the heads of all. Each gets its own heads' attention over all the keys,
// as the ranks' sums weighted by their softmax denominators, in FP32 and in order of rank.
struct CombineAttentionOp {
  int rows = 0;
  int heads = 0;                      // Of one rank.
  const Bf16* sums = nullptr;         // [rows, ranks, heads, kLatentDim]
  const float* log_totals = nullptr;  // [rows, ranks, heads] See MlaOp.
  Bf16* out = nullptr;                // [rows, heads, kLatentDim]
};

// One rank's end. All ranks must run the same operations in the same order. Each takes its place in the device's
// stream, and a graph can record it.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual void Run(const AllReduceOp& op) = 0;
  virtual void Run(const AllGatherOp& op) = 0;
  virtual void Run(const BroadcastOp& op) = 0;
  virtual void Run(const AllToAllOp& op) = 0;
  virtual void Run(const CombineAttentionOp& op) = 0;

  // This rank's end among its GroupOptions::subgroup_ranks. Aborting or checking the group covers its subgroups.
  virtual Communicator& Subgroup() { return *this; }

  virtual bool UsesNccl() const { return false; }  // For large all-reduces.
  // Whether an all-to-all costs less than the work that it lets the ranks divide. All of them agree.
  virtual bool HasFastLinks() const { return true; }

  // From then on no rank of the group waits for another, and results mean nothing. Any thread may call it.
  virtual void Abort() = 0;
  // Throws Error if a rank has been waited for in vain, and Closed after Abort. Call it before trusting a result.
  virtual void ThrowIfBroken() const = 0;
};

using Group = std::vector<std::unique_ptr<Communicator>>;

struct GroupOptions {
  std::chrono::duration<double> timeout = std::chrono::seconds(20);  // For one rank's wait for another.
  int subgroup_ranks = 1;         // If more, each so many neighbours are a group of their own too.
  bool shared_gpus = false;       // Some ranks, of this group or another, are on the same GPU.
  bool peer_access = true;        // GPUs may write to one another's memory.
  bool custom_all_reduce = true;  // Otherwise NCCL makes even small all-reduces, in BF16, wherever it works.
  // The bytes a second that each GPU must send in an all-to-all for HasFastLinks. That is more than PCIe 5 gives.
  double fast_link_rate = 55e9;

  // GPUs are tested and timed with up to so many rows of so many values. Each test must end in time.
  int rows = 8;
  int width = 256;
  std::chrono::duration<double> check_timeout = std::chrono::seconds(3);
};

// For 2 to kMaxGroupRanks devices of one kind, which must be idle and outlive the group. GPUs take the fastest ways
// that pass their tests, during which no thread may allocate memory for any GPU. Throws Error if there is no way.
Group ConnectGroup(std::span<Device* const> devices, const GroupOptions& options);

// For benchmarks: one rank of a group whose other ranks send back its own data at once.
std::unique_ptr<Communicator> ConnectLoopback(Device& device, int ranks, int rank = 0, int subgroup_ranks = 1);

// What a rank takes of its device's memory. NCCL's part is an estimate.
size_t CommunicatorBytes(const DeviceSpec& device, int ranks, int subgroup_ranks, bool shared_gpus);

}  // namespace winnow
