#pragma once

#include <type_traits>

#include "device/cuda/kernels/octets.cuh"

// A decoder turns a lane's share of a unit into something that can multiply activations. No weight is rounded to BF16:
// codes go to the tensor cores as they are and scales are applied to sums, or else a weight is split into two terms.
namespace winnow::cuda {

// A lane's share of a row's activations for one unit.
struct UnitInput {
  uint4 halves[2];
};

// A unit as the tensor cores take it.
struct Operands {
  uint4 steps[kUnitCols / 16];

  __device__ void Set(int octet, const uint4& pairs) {
    uint4& first = steps[octet / 2 * 2];
    uint4& second = steps[octet / 2 * 2 + 1];
    (octet % 2 == 0 ? first.x : first.y) = pairs.x;
    (octet % 2 == 0 ? first.z : first.w) = pairs.y;
    (octet % 2 == 0 ? second.x : second.y) = pairs.z;
    (octet % 2 == 0 ? second.z : second.w) = pairs.w;
  }

  __device__ void MultiplyAdd(const UnitInput& x, float (&sums)[4], int first_half = 0, int halves = 2) const {
#pragma unroll
    for (int half = first_half; half < first_half + halves; ++half) {
      Mma(sums, steps[2 * half], x.halves[half].x, x.halves[half].y);
      Mma(sums, steps[2 * half + 1], x.halves[half].z, x.halves[half].w);
    }
  }
};

// Each of its kGroups runs of inputs has a scale for the lane's upper row and one for its lower.
template <int kGroups>
struct ScaledOperands {
  Operands codes;
  float2 scales[kGroups];

  __device__ void MultiplyAdd(const UnitInput& x, float (&sums)[4]) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      float unscaled[4] = {};
      codes.MultiplyAdd(x, unscaled, group, 2 / kGroups);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = fmaf(unscaled[i], i < 2 ? scales[group].x : scales[group].y, sums[i]);
    }
  }
};

// Each weight as the sum of two BF16 numbers, which holds 17 bits of it.
struct SplitOperands {
  Operands high;
  Operands low;

  __device__ void Set(int octet, const float2 (&pairs)[4]) {
    uint32_t first[4];
    uint32_t second[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      first[i] = PackBf16(pairs[i].x, pairs[i].y);
      const float2 rounded = UnpackBf16(first[i]);
      second[i] = PackBf16(pairs[i].x - rounded.x, pairs[i].y - rounded.y);
    }
    high.Set(octet, {first[0], first[1], first[2], first[3]});
    low.Set(octet, {second[0], second[1], second[2], second[3]});
  }

  __device__ void MultiplyAdd(const UnitInput& x, float (&sums)[4]) const {
    low.MultiplyAdd(x, sums);
    high.MultiplyAdd(x, sums);
  }
};

// A unit that has arrived in shared memory.
template <int kPieces>
struct StagedUnit {
  uint32_t words[4 * kPieces];  // The lane's, octet by octet.
  const std::byte* record;
  int tile;
  int unit;
};

// What the decoders share. A unit has at most kPieces pieces, and a record at most kRecordBytes.
template <int kMostPieces, int kMostRecordBytes = 0>
struct DecoderBase {
  static constexpr int kPieces = kMostPieces;
  static constexpr int kRecordBytes = kMostRecordBytes;
  static constexpr bool kSharesRecords = false;  // Between units.
  static constexpr bool kLong = false;           // Its code is not worth unrolling.
  using Staged = StagedUnit<kPieces>;

  __device__ DecoderBase(const PackedMatrix& /*weights*/, int /*matrix*/) {}
  __device__ int Pieces() const { return kPieces; }
  __device__ int RecordBytes() const { return kRecordBytes; }
};

struct Bf16Decoder : DecoderBase<4> {
  using DecoderBase::DecoderBase;

  __device__ Operands Decode(const Staged& in) const {
    Operands out;
#pragma unroll
    for (int i = 0; i < kLaneOctets; ++i)
      out.Set(i, {in.words[4 * i], in.words[4 * i + 1], in.words[4 * i + 2], in.words[4 * i + 3]});
    return out;
  }
};

struct F16Decoder : DecoderBase<4> {
  static constexpr bool kLong = true;
  using DecoderBase::DecoderBase;

  __device__ SplitOperands Decode(const Staged& in) const {
    SplitOperands out;
#pragma unroll
    for (int i = 0; i < kLaneOctets; ++i) {
      const uint32_t* words = in.words + 4 * i;
      out.Set(i, {UnpackF16(words[0]), UnpackF16(words[1]), UnpackF16(words[2]), UnpackF16(words[3])});
    }
    return out;
  }
};

struct Fp8Decoder : DecoderBase<2, sizeof(Fp8Record)> {
  using DecoderBase::DecoderBase;

  __device__ ScaledOperands<1> Decode(const Staged& in) const {
    ScaledOperands<1> out;
    out.scales[0] = *reinterpret_cast<const float2*>(in.record);
#pragma unroll
    for (int i = 0; i < kLaneOctets; ++i) out.codes.Set(i, WidenFp8(in.words[2 * i], in.words[2 * i + 1]));
    return out;
  }
};

// A code times its FP8 scale has six bits, so BF16 holds it.
class Fp4Decoder : public DecoderBase<1, sizeof(Fp4Record)> {
 public:
  __device__ Fp4Decoder(const PackedMatrix& weights, int matrix)
      : DecoderBase(weights, matrix), factors_(*reinterpret_cast<const float2*>(weights.factors + matrix)) {}

  __device__ ScaledOperands<1> Decode(const Staged& in) const {
    // The scales make up as much of the codes' 2^126 as the largest can, and the factors the rest.
    constexpr int kRest = 7;
    const uint32_t codes = reinterpret_cast<const uint32_t*>(in.record)[Lane() / 2];
    const uint32_t scales[2] = {MultiplyBf16(WidenFp8<0>(codes), PowerOfTwo(126 - kRest)),
                                MultiplyBf16(WidenFp8<1>(codes), PowerOfTwo(126 - kRest))};
    ScaledOperands<1> out;
    out.scales[0] = {factors_.x * (1 << kRest), factors_.y * (1 << kRest)};
#pragma unroll
    for (int i = 0; i < kLaneOctets; ++i) {
      out.codes.Set(i, WidenFp4(in.words[i], PermuteBytes(scales[i / 2], 0, i % 2 == 0 ? 0x1010 : 0x3232)));
    }
    return out;
  }

 private:
  float2 factors_;
};

// A unit has kGroups groups, or lies within one.
template <int kBits, int kGroups>
class IntegerDecoder : public DecoderBase<kBits / 4, kGroups * sizeof(IntegerRecord)> {
 public:
  static constexpr bool kSharesRecords = kGroups == 1;

  __device__ IntegerDecoder(const PackedMatrix& weights, int matrix)
      : IntegerDecoder::DecoderBase(weights, matrix),
        record_bytes_(weights.record_bytes),
        f16_scales_(weights.scale_type == ScaleType::kF16) {}

  __device__ int RecordBytes() const { return record_bytes_; }

  __device__ ScaledOperands<kGroups> Decode(const StagedUnit<kBits / 4>& in) const {
    const bool has_zero_points = record_bytes_ == IntegerDecoder::kRecordBytes;
    ScaledOperands<kGroups> out;
    uint32_t zero_points[kGroups];  // The upper row's in the first byte, and the lower's in the second.
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const auto& record = *reinterpret_cast<const IntegerRecord*>(in.record + group * (record_bytes_ >> 1));
      const uint32_t scales = *reinterpret_cast<const uint32_t*>(record.scales[Lane() / 4]);
      out.scales[group] = f16_scales_ ? UnpackF16(scales) : UnpackBf16(scales);
      zero_points[group] =
          has_zero_points ? *reinterpret_cast<const uint16_t*>(record.zero_points[Lane() / 4]) : 0x101U << (kBits - 1);
    }
    uint4 octets[kLaneOctets];
    const auto zero_point = [&](int i) {
      return PermuteBytes(zero_points[i / 2 % kGroups], kIntegerBase, i % 2 == 0 ? 0x5050 : 0x5151);
    };
#pragma unroll
    for (int i = 0; i < kLaneOctets; ++i) {
      if constexpr (kBits == 4) octets[i] = WidenInt4(in.words[i], zero_point(i));
      if constexpr (kBits == 8) octets[i] = WidenInt8(in.words[2 * i], in.words[2 * i + 1]);
    }
    if (kBits == 8 && has_zero_points) {  // A difference of two bytes is still exact.
#pragma unroll
      for (int i = 0; i < kLaneOctets; ++i) {
        const uint32_t offset = WidenInt8(zero_point(i) ^ Twice(0x80));
        octets[i] = {SubtractBf16(octets[i].x, offset), SubtractBf16(octets[i].y, offset),
                     SubtractBf16(octets[i].z, offset), SubtractBf16(octets[i].w, offset)};
      }
    }
#pragma unroll
    for (int i = 0; i < kLaneOctets; ++i) out.codes.Set(i, octets[i]);
    return out;
  }

 private:
  int record_bytes_;
  bool f16_scales_;
};

class TabledDecoder : public DecoderBase<2> {
 public:
  static constexpr bool kLong = true;

  __device__ TabledDecoder(const PackedMatrix& weights, int matrix)
      : DecoderBase(weights, matrix), weights_(weights), matrix_(matrix) {}

  __device__ int Pieces() const { return BitsPerWeight(weights_.format) / 4; }

  __device__ SplitOperands Decode(const Staged& in) const {
    SplitOperands out;
#pragma unroll
    for (int i = 0; i < kLaneOctets; ++i) {
      const int row = min(in.tile * kTileRows + i % 2 * kOctet + Lane() / 4, weights_.rows - 1);
      const int col = in.unit * kUnitCols + i / 2 * 32 + Lane() % 4 * kOctet;
      const Entries entries =
          weights_.transposed ? Neighbouring(row, col) : Scattered(row, col, weights_.gated && i % 2 == 1);
      const uint4 codes = Widen(in, i);
      const auto pair = [&](uint32_t values, int j) {
        const float2 code = UnpackBf16(values);
        return float2{(code.x - entries.offsets[j]) * entries.scales[j],
                      (code.y - entries.offsets[j + 1]) * entries.scales[j + 1]};
      };
      out.Set(i, {pair(codes.x, 0), pair(codes.y, 2), pair(codes.z, 4), pair(codes.w, 6)});
    }
    return out;
  }

 private:
  struct Entries {
    float scales[kOctet];
    float offsets[kOctet] = {};  // From the default zero point.
  };

  __device__ uint4 Widen(const Staged& in, int i) const {
    if (weights_.format == WeightFormat::kInt8) return WidenInt8(in.words[2 * i], in.words[2 * i + 1]);
    if (weights_.format == WeightFormat::kInt4) return WidenInt4(in.words[i], kIntegerBase | Twice(8));
    if (weights_.format == WeightFormat::kFp4) return WidenFp4(in.words[i], PowerOfTwo(126));
    return WidenFp8(in.words[2 * i], in.words[2 * i + 1]);
  }

  __device__ float Offset(int zero_point) const {
    return static_cast<float>(zero_point - Encoding{weights_.format}.DefaultZeroPoint());
  }

  // Transposed, an octet's weights are in one group of eight consecutive lines.
  __device__ Entries Neighbouring(int row, int col) const {
    const ScaleTable& table = weights_.table;
    const int64_t first = table.Entry(matrix_, table.GroupsOf(matrix_, false)[row], col);
    const float4 low = Load4(table.scales + first);
    const float4 high = Load4(table.scales + first + 4);
    Entries entries = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    if (!weights_.zero_points) return entries;
    const uint64_t zero_points = *reinterpret_cast<const uint64_t*>(table.zero_points + first);
#pragma unroll
    for (int j = 0; j < kOctet; ++j) entries.offsets[j] = Offset(zero_points >> 8 * j & 0xFF);
    return entries;
  }

  __device__ Entries Scattered(int row, int col, bool up) const {
    const ScaleTable& table = weights_.table;
    const uint4 pairs = *reinterpret_cast<const uint4*>(table.GroupsOf(matrix_, up) + col);
    const uint32_t groups[4] = {pairs.x, pairs.y, pairs.z, pairs.w};
    Entries entries;
#pragma unroll
    for (int j = 0; j < kOctet; ++j) {
      const int64_t entry = table.Entry(matrix_, groups[j / 2] >> 16 * (j % 2) & 0xFFFF, row);
      entries.scales[j] = table.scales[entry];
      if (weights_.zero_points) entries.offsets[j] = Offset(table.zero_points[entry]);
    }
    return entries;
  }

  const PackedMatrix& weights_;
  int matrix_;
};

// Calls body(std::type_identity<the decoder's class>).
template <typename Body>
__device__ inline void WithDecoder(Decoder decoder, Body body) {
  switch (decoder) {
    case Decoder::kBf16:
      return body(std::type_identity<Bf16Decoder>{});
    case Decoder::kF16:
      return body(std::type_identity<F16Decoder>{});
    case Decoder::kFp8:
      return body(std::type_identity<Fp8Decoder>{});
    case Decoder::kFp4:
      return body(std::type_identity<Fp4Decoder>{});
    case Decoder::kInt8:
      return body(std::type_identity<IntegerDecoder<8, 1>>{});
    case Decoder::kInt4:
      return body(std::type_identity<IntegerDecoder<4, 1>>{});
    case Decoder::kInt4By32:
      return body(std::type_identity<IntegerDecoder<4, 2>>{});
    case Decoder::kTabled:
      return body(std::type_identity<TabledDecoder>{});
  }
}

}  // namespace winnow::cuda
