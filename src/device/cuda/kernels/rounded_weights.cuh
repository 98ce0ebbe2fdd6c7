#pragma once

#include <type_traits>

#include "device/cuda/kernels/decoders.cuh"

// A unit's weights as a warpgroup product takes them: each times its scale and rounded to BF16, and in the hardware's
// order of columns, since there the activations cannot be reordered instead.
//
// That order is the packed one transposed within each four lanes: lane t needs the t-th pair of each of their octets.
// It reads those pairs straight from shared memory, and so makes up octets that the usual decoder then widens.
namespace winnow::cuda {

// Where a unit's i-th 16 bytes lie in shared memory, so that every fourth has banks of its own.
__device__ inline int UnitPlace(int i) { return i ^ (i / 8 % 4); }

template <typename Format>
inline constexpr bool kDecodesFirst =
    std::is_same_v<Format, Fp4Decoder> || std::is_same_v<Format, TabledDecoder<false>> ||
    std::is_same_v<Format, TabledDecoder<true>>;

// Where in a unit a lane starts to read.
template <typename Format>
__device__ inline int FirstRead() {
  constexpr int kChunk = sizeof(uint4);
  if (kDecodesFirst<Format>) return UnitPlace(Lane()) * kChunk;
  if (Format::kPieces == 4) return UnitPlace(Lane() % 8 * 4 + Lane() / 8) * kChunk;
  return UnitPlace(Lane() / 4 * 4) * kChunk + (Format::kPieces == 2 ? Lane() / 2 % 2 * 4 : 0);
}

// One lane's view of a unit that starts at a multiple of 512 bytes.
class SharedUnit {
 public:
  // `first` is the unit's start within `memory`, plus FirstRead.
  __device__ SharedUnit(const std::byte* memory, int first, unsigned lane)
      : memory_(memory), first_(first), lane_(lane) {}

  // The 16 bytes of a piece that were packed for the t-th of this lane's four, or what it needs of them.
  template <typename Word>
  __device__ const Word* Share(int piece, int t = 0) const {
    return reinterpret_cast<const Word*>(memory_ + (first_ ^ t * 16) + piece * kWarpSize * sizeof(uint4));
  }

  // For 8-bit codes: the word that holds this lane's pair of an octet of the t-th lane.
  __device__ uint32_t PairWord(int octet, int t) const { return Share<uint32_t>(octet / 2, t)[octet % 2 * 2]; }
  __device__ bool HasFirstPair() const { return lane_ % 2 == 0; }

  __device__ void ReadTransposed(uint32_t (&words)[16]) const {
#pragma unroll
    for (int octet = 0; octet < kLaneOctets; ++octet) {
      const uint4 pairs = LoadMatrices(Share<Bf16>(octet));
      memcpy(&words[4 * octet], &pairs, sizeof pairs);
    }
  }

  __device__ void ReadTransposed(uint32_t (&words)[8]) const {
    const uint32_t bytes = HasFirstPair() ? 0x5410 : 0x7632;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      words[i] = PermuteBytes(PairWord(i / 2, i % 2 * 2), PairWord(i / 2, i % 2 * 2 + 1), bytes);
  }

  // For int4, whose t-th pair is the t-th nibble of each half of a word.
  __device__ void ReadTransposed(uint32_t (&words)[4]) const {
    uint32_t shares[4][kLaneOctets];
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const uint4 share = *Share<uint4>(0, t);
      memcpy(shares[t], &share, sizeof share);
    }
    const uint32_t bytes = lane_ / 2 % 2 == 0 ? 0x6240 : 0x7351;
    const int shift = lane_ % 2 * 4;
#pragma unroll
    for (int i = 0; i < kLaneOctets; ++i) {
      const uint32_t even = PermuteBytes(shares[0][i], shares[2][i], bytes) >> shift;
      const uint32_t odd = PermuteBytes(shares[1][i], shares[3][i], bytes) << (4 - shift);
      words[i] = (even & 0x0F0F0F0FU) | (odd & 0xF0F0F0F0U);
    }
  }

  template <int kWords>
  __device__ void ReadAsPacked(uint32_t (&words)[kWords]) const {
#pragma unroll
    for (int piece = 0; piece < kWords / 4; ++piece) {
      const uint4 share = *Share<uint4>(piece);
      memcpy(&words[4 * piece], &share, sizeof share);
    }
  }

 private:
  const std::byte* memory_;
  int first_;
  unsigned lane_;
};

// The same transposition for decoders whose scales vary within 32 columns, and which must therefore go first.
__device__ inline Operands Transposed(Operands weights) {
  const auto trade = [](int mask, uint32_t& first, uint32_t& second) {
    const bool keeps_first = (Lane() & mask) == 0;
    const uint32_t received = ShuffleXor(keeps_first ? second : first, mask);
    first = keeps_first ? first : received;
    second = keeps_first ? received : second;
  };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint4& a = weights.steps[2 * half];
    uint4& b = weights.steps[2 * half + 1];
    trade(1, a.x, a.z), trade(1, b.x, b.z), trade(2, a.x, b.x), trade(2, a.z, b.z);
    trade(1, a.y, a.w), trade(1, b.y, b.w), trade(2, a.y, b.y), trade(2, a.w, b.w);
  }
  return weights;
}

__device__ inline Operands Rounded(const Operands& weights, bool /*bf16_scales*/) { return weights; }
__device__ inline Operands Rounded(const SplitOperands& weights, bool /*bf16_scales*/) { return weights.high; }

template <int kGroups>
__device__ inline Operands Rounded(const ScaledOperands<kGroups>& weights, bool bf16_scales) {
  const auto each = [&](auto times) {
    Operands out;
#pragma unroll
    for (int i = 0; i < kUnitCols / 16; ++i) {
      const uint4& codes = weights.codes.steps[i];
      const float2 scales = weights.scales[i / 2 % kGroups];
      out.steps[i] = {times(codes.x, scales.x), times(codes.y, scales.y), times(codes.z, scales.x),
                      times(codes.w, scales.y)};
    }
    return out;
  };
  if (bf16_scales) {
    return each([](uint32_t codes, float scale) { return MultiplyBf16(codes, PackBf16(scale, scale)); });
  }
  return each([](uint32_t codes, float scale) { return Bf16Factor(scale).Times(codes); });
}

// `staged` lacks only its words.
template <typename Format>
__device__ inline Operands RoundedWeights(const Format& decoder, bool bf16_scales, const SharedUnit& unit,
                                          typename Format::Staged staged) {
  if constexpr (kDecodesFirst<Format>) {
    unit.ReadAsPacked(staged.words);
    return Transposed(Rounded(decoder.Decode(staged), /*bf16_scales=*/false));
  } else {
    unit.ReadTransposed(staged.words);
    auto weights = decoder.Decode(staged);
    if constexpr (requires { weights.scales; }) {  // Integers. See MissingFactor.
#pragma unroll
      for (float2& scales : weights.scales) scales = {scales.x / kIntegerStep, scales.y / kIntegerStep};
    }
    return Rounded(weights, bf16_scales);
  }
}

// FP8 takes the most instructions, so it saves a third: it picks its pairs as it widens them, and its scales make up
// the 2^120 that WidenFp8 would, unless they are too large for that.
__device__ inline Operands RoundedWeights(const Fp8Decoder& /*decoder*/, bool /*bf16_scales*/, const SharedUnit& unit,
                                          const Fp8Decoder::Staged& staged) {
  const float2 scales = *reinterpret_cast<const float2*>(staged.record);
  const uint32_t bytes = unit.HasFirstPair() ? 0x9180 : 0xB3A2;
  ScaledOperands<1> weights = {.scales = {{scales.x * 0x1p120F, scales.y * 0x1p120F}}};
#pragma unroll
  for (int octet = 0; octet < kLaneOctets; ++octet) {
    const auto pair = [&](int t) { return PermuteBytes(unit.PairWord(octet, t), 0, bytes) << 4 & Twice(0x87F0); };
    weights.codes.Set(octet, {pair(0), pair(1), pair(2), pair(3)});
  }
  if (__builtin_expect(!__all_sync(kAllLanes, fmaxf(fabsf(scales.x), fabsf(scales.y)) <= 128), false)) {
    constexpr float2 kRest = {0x1p120F, 0x1p120F};
    weights = {Rounded(ScaledOperands<1>{weights.codes, {kRest}}, /*bf16_scales=*/true), {scales}};
  }
  return Rounded(weights, /*bf16_scales=*/false);
}

}  // namespace winnow::cuda
