#pragma once

#include "device/cuda/kernels/common/ptx_sm90.cuh"
#include "device/cuda/kernels/quant/convert.cuh"

// Gathers keys from a latent cache of either format into operands of wgmma.
namespace winnow::cuda {

#if WINNOW_HOPPER

inline constexpr int kPanelLines = 64;
static_assert(kPrefillTileKeys == kPanelLines && kRopeDim == 64);

// 64 dimensions of 64 keys or queries. See SharedOperand.
struct Panel {
  uint4 lines[kPanelLines][8];

  __device__ uint4& operator()(int line, int octet) { return lines[line][octet ^ line & 7]; }
};

struct PrefillKeyTile {
  Panel latent[2][4];
  Panel rope;  // No value comes from it, so the probabilities then take its place.
};

// One warpgroup's half of a tile's latents, and for the second the rotated keys too. Eight threads copy each key, and a
// thread copies from four. FP8 codes land where the first half of their values will be, and that thread widens them.
template <CacheFormat kFormat>
class HalfTile {
 public:
  static constexpr int kOctets = kLatentDim / 2 / 8;

  __device__ HalfTile(PrefillKeyTile& tile, int half) : latent_(tile.latent[half]), rope_(tile.rope), half_(half) {}

  __device__ static int Line(int i) { return threadIdx.x % kWarpgroupThreads / 8 + 16 * i; }
  __device__ static int Piece() { return Lane() % 8; }

  // The two octets of 16 codes go to different panels, against bank conflicts. Queries and sums follow that order.
  // This is the octet at a place in a panel's line, and the next function is its inverse.
  __device__ static int OctetAt(int panel, int place) {
    return kFormat == CacheFormat::kBf16 ? 8 * panel + place : panel / 2 * 16 + 2 * place + panel % 2;
  }

  __device__ uint4& Octet(int line, int octet) const {
    if (kFormat == CacheFormat::kBf16) return latent_[octet / 8](line, octet % 8);
    return latent_[octet / 16 * 2 + octet % 2](line, octet % 16 / 2);
  }

  __device__ void FetchLatents(const LatentCache& cache, int4 tokens) const {
    constexpr int kCopies = kFormat == CacheFormat::kBf16 ? 4 : 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const std::byte* from = Key(cache, tokens, i) + half_ * kCopies * 128 + Piece() * 16;
#pragma unroll
      for (int copy = 0; copy < kCopies; ++copy) CopyAsync(&Own(latent_[copy * 4 / kCopies], i), from + copy * 128);
    }
    if (kFormat == CacheFormat::kFp8) {
      CopyAsync(&Own(latent_[1], 0), Key(cache, tokens, Piece() / 2) + offsetof(Fp8Key, scales));
    }
  }

  __device__ void FetchRope(const LatentCache& cache, int4 tokens) const {
    constexpr int kStart = kKeyBytes - kRopeDim * sizeof(Bf16);
#pragma unroll
    for (int i = 0; i < 4; ++i) CopyAsync(&Own(rope_, i), Key(cache, tokens, i) + kStart + Piece() * 16);
  }

  // A whole warp calls it, once its copies of FP8 keys have arrived. A thread has 16 codes from each of eight parts:
  // two in each of its keys. With so few registers to spare, the compiler would not load ahead unless it were made to.
  __device__ void Widen() const {
    const float2 own = reinterpret_cast<const float2*>(&Own(latent_[1], 0))[half_];  // Of key Piece() / 2.
    const auto place = [&](int part, int second) -> uint4& { return Own(latent_[part % 2 * 2 + second], part / 2); };
    WithFp8Widener(fmaxf(own.x, own.y), [&](auto widen) {
      const uint32_t own_factors = widen.Factors(PackBf16(own.x, own.y));
      uint4 next = LoadInOrder(place(0, 0));
      uint32_t of_key = 0;
#pragma unroll
      for (int part = 0; part < 8; ++part) {
        const uint4 codes = next;
        if (part < 7) next = LoadInOrder(place(part + 1, 0));
        if (part % 2 == 0) of_key = __shfl_sync(kAllLanes, own_factors, part, 8);
        const uint32_t factors = RepeatHalf(of_key, part % 2);
        StoreInOrder(place(part, 0), widen(codes.x, codes.y, factors));
        StoreInOrder(place(part, 1), widen(codes.z, codes.w, factors));
      }
    });
  }

 private:
  static constexpr int kKeyBytes = LatentKeyBytes(kFormat);
  static constexpr int kLineStep = 16 * 8;  // From one of a thread's lines to the next, in octets.

  __device__ static const std::byte* Key(const LatentCache& cache, int4 tokens, int i) {
    const int low = i % 2 == 0 ? tokens.x : tokens.y;
    const int high = i % 2 == 0 ? tokens.z : tokens.w;
    return cache.keys + int64_t{i < 2 ? low : high} * kKeyBytes;
  }

  __device__ static uint4& Own(Panel& panel, int i) { return (&panel(Line(0), Piece()))[i * kLineStep]; }

  Panel* latent_;
  Panel& rope_;
  int half_;
};

#endif

}  // namespace winnow::cuda
