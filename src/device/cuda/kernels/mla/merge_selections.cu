// Merges the selections of neighbouring rows, so that attention fetches each of their keys once for all of them.
//
// The rows mark their positions in a bitmap, a window of positions at a time. A position's place in the merged list is
// then the number of marks before it. So the list ascends, whatever the order in which threads run.

#include "device/cuda/kernels/common/vector.cuh"
#include "device/cuda/kernels/mla/mla.h"

namespace winnow::cuda {
namespace {

constexpr int kRun = 20;  // The entries of a selection that one thread holds.
constexpr int kRowThreads = kMaxPrefillTopK / kRun;

// Threads write to the list about a run apart, so it is padded against bank conflicts.
WINNOW_PORTABLE constexpr int Padded(int place) { return place + place / kWarpSize; }

// The arrays in shared memory, in order.
struct Sizes {
  int window_words;
  int row_words;  // Of one row's masks.
  int mask_words;
  int positions;

  WINNOW_PORTABLE Sizes(int rows, int top_k)
      : window_words(4 * rows * kRowThreads),
        row_words(rows * RoundUp(top_k, int{kPrefillTileKeys}) / 32),
        mask_words(rows * row_words),
        positions(Padded(32 * row_words)) {}

  size_t Bytes() const { return sizeof(uint32_t) * (2 * window_words + mask_words + positions); }
};

class Merger {
 public:
  __device__ Merger(int rows, int top_k)
      : sizes_(rows, top_k),
        marks_(reinterpret_cast<uint32_t*>(DynamicShared())),
        earlier_(marks_ + sizes_.window_words),
        masks_(earlier_ + sizes_.window_words),
        positions_(reinterpret_cast<int32_t*>(masks_ + sizes_.mask_words)) {}

  // Each thread brings a run of its row's selection. Returns the length of the list.
  __device__ int Merge(const int (&run)[kRun]) {
    for (int i = threadIdx.x; i < sizes_.mask_words; i += blockDim.x) masks_[i] = 0;
    int last = -1;
#pragma unroll
    for (const int position : run) last = max(last, position);

    int count = 0;
    const int width = 32 * sizes_.window_words;
    for (int first = 0; __syncthreads_or(last >= first); first += width) {
      const auto in_window = [&](auto visit) {
#pragma unroll
        for (const int position : run) {
          const auto offset = static_cast<unsigned>(position - first);
          if (offset < width) visit(position, offset / 32, 1U << offset % 32);
        }
      };
      uint4& own = reinterpret_cast<uint4*>(marks_)[threadIdx.x];
      own = {};
      __syncthreads();
      in_window([&](int, int word, uint32_t mark) { atomicOr(marks_ + word, mark); });
      __syncthreads();

      const uint4 marks = own;
      const PrefixSum sums = BlockPrefixSum(__popc(marks.x) + __popc(marks.y) + __popc(marks.z) + __popc(marks.w));
      const uint32_t before = count + sums.before;
      const uint32_t middle = before + __popc(marks.x) + __popc(marks.y);
      reinterpret_cast<uint4*>(earlier_)[threadIdx.x] = {before, before + __popc(marks.x), middle,
                                                         middle + __popc(marks.z)};
      count += sums.total;
      __syncthreads();

      in_window([&](int position, int word, uint32_t mark) {
        const unsigned place = earlier_[word] + __popc(marks_[word] & (mark - 1));
        positions_[Padded(place)] = position;
        atomicOr(masks_ + threadIdx.x / kRowThreads * sizes_.row_words + place / 32, 1U << place % 32);
      });
    }
    return count;
  }

  __device__ int Position(int place) const { return positions_[Padded(place)]; }
  __device__ uint64_t Mask(int row, int tile) const {
    return reinterpret_cast<const uint64_t*>(masks_ + row * sizes_.row_words)[tile];
  }

 private:
  Sizes sizes_;
  uint32_t* marks_;
  uint32_t* earlier_;  // For each word of marks, the number in all before it.
  uint32_t* masks_;
  int32_t* positions_;
};

// A block has kRowThreads for each of `query_tile_rows` rows, and makes a query tile of each sequence among them. The
// last rows of a prefill have the most keys, so they are listed first.
__global__ __launch_bounds__(kMaxQueryTileRows* kRowThreads) void MergeSelectionsKernel(
    const __grid_constant__ MlaPrefillParams params) {
  AwaitPredecessor();
  const MlaOp& op = params.op;
  const int first_row = (gridDim.x - 1 - blockIdx.x) * params.query_tile_rows;
  const int own_row = threadIdx.x / kRowThreads;
  const bool has_row = Lane() < params.query_tile_rows && first_row + Lane() < op.rows.count;
  const int lane_slot = has_row ? op.rows.slot[first_row + Lane()] : -1;
  const int row_tiles = CeilDiv(op.top_k, int{kPrefillTileKeys});

  Merger merger(params.query_tile_rows, op.top_k);
  int first_tile = first_row * row_tiles;
  for (uint32_t left = __ballot_sync(kAllLanes, lane_slot >= 0); left != 0;) {
    const int slot = __shfl_sync(kAllLanes, lane_slot, __ffs(left) - 1);
    const uint32_t members = __ballot_sync(kAllLanes, lane_slot == slot);
    int run[kRun];
#pragma unroll
    for (int i = 0; i < kRun; i += 4) {
      const int entry = threadIdx.x % kRowThreads * kRun + i;
      const auto* from = reinterpret_cast<const int4*>(op.selection + int64_t{first_row + own_row} * op.top_k + entry);
      const int4 four = (members >> own_row & 1) != 0 && entry < op.top_k ? *from : int4{-1, -1, -1, -1};
      memcpy(run + i, &four, sizeof four);
    }
    const int index = threadIdx.x == 0 ? atomicAdd(&params.counters->query_tiles, 1) : 0;
    const int count = merger.Merge(run);
    const int tiles = CeilDiv(count, int{kPrefillTileKeys});
    if (threadIdx.x == 0) params.query_tiles[index] = {first_row, members, first_tile, tiles};

    // The last tile is filled with a key that is known to be finite, and that no mask has.
    ListedTile* list = params.lists + first_tile;
    const int32_t* pages = op.page_table.pages + int64_t{slot} * op.page_table.stride;
#pragma unroll 4
    for (unsigned place = threadIdx.x; place < tiles * kPrefillTileKeys; place += blockDim.x) {
      const unsigned position = merger.Position(min(place, count - 1U));
      list[place / kPrefillTileKeys].tokens[place % kPrefillTileKeys] =
          __ldg(pages + position / kPageTokens) * kPageTokens + position % kPageTokens;
    }
    for (int tile = threadIdx.x % kRowThreads; tile < tiles; tile += kRowThreads) {
      list[tile].masks[own_row] = merger.Mask(own_row, tile);
    }
    __syncthreads();
    first_tile += __popc(members) * row_tiles;
    left &= ~members;
  }
}

}  // namespace

void LaunchMergeSelections(Stream& stream, const MlaPrefillParams& params) {
  const int rows = params.query_tile_rows;
  stream.Launch(MergeSelectionsKernel,
                {dim3(CeilDiv(params.op.rows.count, rows)), rows * kRowThreads, Sizes(rows, params.op.top_k).Bytes()},
                params);
}

}  // namespace winnow::cuda
