#pragma once

#include <type_traits>

#include "device/cuda/kernels/quant/convert.cuh"

// A dequantizer turns a lane's share of a unit into something that can multiply activations. No weight is rounded to
// BF16: codes go to the tensor cores as they are and scales are applied to sums, or else a weight is split into two
// terms.
namespace winnow::cuda {

// A lane's share of kMmaRows rows' activations for one unit, as LoadMatrices gives each 32 columns.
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

  __device__ uint4 Get(int octet) const {
    const uint4& first = steps[octet / 2 * 2];
    const uint4& second = steps[octet / 2 * 2 + 1];
    return octet % 2 == 0 ? uint4{first.x, first.z, second.x, second.z} : uint4{first.y, first.w, second.y, second.w};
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
  unsigned row = Lane() / 4;  // The upper of the lane's two.

  // `first` is the lane's share of the first of `pieces`.
  __device__ StagedUnit(const uint4* first, const std::byte* its_record, int its_tile, int its_unit,
                        int pieces = kPieces)
      : record(its_record), tile(its_tile), unit(its_unit) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const uint4 piece = first[(i < pieces ? i : 0) * kWarpSize];
      memcpy(&words[4 * i], &piece, sizeof piece);
    }
  }
};

// What the dequantizers share. A unit has at most kPieces pieces, and a record has kRecordBytes.
template <int kMostPieces, int kItsRecordBytes = 0>
struct DequantizerBase {
  static constexpr int kPieces = kMostPieces;
  static constexpr int kUnitBytes = kPieces * kWarpSize * sizeof(uint4);
  static constexpr int kRecordBytes = kItsRecordBytes;
  static constexpr int kUnitsTogether = kPieces == 1 ? 2 : 1;  // As UnitsTogether gives it.
  using Staged = StagedUnit<kPieces>;

  __device__ DequantizerBase(const PackedMatrix& /*weights*/, int /*matrix*/) {}
  __device__ int Pieces() const { return kPieces; }
  __device__ int RecordShift() const { return 0; }
  __device__ void Prefetch(int /*tile*/) const {}  // Whatever does not travel with the codes.
};

struct Bf16Dequantizer : DequantizerBase<4> {
  using DequantizerBase::DequantizerBase;

  __device__ Operands Decode(const Staged& in) const {
    Operands out;
#pragma unroll
    for (int i = 0; i < kLaneOctets; ++i)
      out.Set(i, {in.words[4 * i], in.words[4 * i + 1], in.words[4 * i + 2], in.words[4 * i + 3]});
    return out;
  }
};

struct F16Dequantizer : DequantizerBase<4> {
  using DequantizerBase::DequantizerBase;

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

struct Fp8Dequantizer : DequantizerBase<2, sizeof(Fp8Record)> {
  using DequantizerBase::DequantizerBase;

  __device__ ScaledOperands<1> Decode(const Staged& in) const {
    ScaledOperands<1> out;
    out.scales[0] = *reinterpret_cast<const float2*>(in.record);
#pragma unroll
    for (int i = 0; i < kLaneOctets; ++i) out.codes.Set(i, WidenFp8(in.words[2 * i], in.words[2 * i + 1]));
    return out;
  }
};

// A code times its FP8 scale has six bits, so BF16 holds it.
class Fp4Dequantizer : public DequantizerBase<1, sizeof(Fp4Record)> {
 public:
  __device__ Fp4Dequantizer(const PackedMatrix& weights, int matrix)
      : DequantizerBase(weights, matrix), factors_(*reinterpret_cast<const float2*>(weights.factors + matrix)) {}

  __device__ ScaledOperands<1> Decode(const Staged& in) const {
    // The scales make up as much of the codes' 2^126 as the largest can, and the factors the rest.
    constexpr int kRest = 7;
    const uint2 codes = reinterpret_cast<const uint2*>(in.record)[in.row];
    const uint4 widened = WidenFp8(codes.x, codes.y);
    const uint32_t scales[kLaneOctets] = {widened.x, widened.y, widened.z, widened.w};
    ScaledOperands<1> out;
    out.scales[0] = {factors_.x * (1 << kRest), factors_.y * (1 << kRest)};
#pragma unroll
    for (int i = 0; i < kLaneOctets; ++i) {
      out.codes.Set(i, WidenFp4(in.words[i], MultiplyBf16(scales[i], PowerOfTwo(126 - kRest))));
    }
    return out;
  }

 private:
  float2 factors_;
};

// Its scales span all of a float's range, which no BF16 factor could make up, so they are applied to the sums.
struct Mxfp4Dequantizer : DequantizerBase<1, sizeof(Mxfp4Record)> {
  using DequantizerBase::DequantizerBase;

  __device__ ScaledOperands<2> Decode(const Staged& in) const {
    const uint32_t exponents = reinterpret_cast<const uint32_t*>(in.record)[in.row];
    ScaledOperands<2> out;
    out.scales[0] = UnpackBf16(PermuteBytes(exponents, 0, 0x4140) << 7);
    out.scales[1] = UnpackBf16(PermuteBytes(exponents, 0, 0x4342) << 7);
#pragma unroll
    for (int i = 0; i < kLaneOctets; ++i) out.codes.Set(i, WidenFp4(in.words[i], PowerOfTwo(126)));
    return out;
  }
};

// A unit has kGroups groups, or lies within one. The weights come out times kIntegerStep: see MissingFactor.
template <int kBits, int kUnitGroups, bool kZeroPoints>
class IntegerDequantizer : public DequantizerBase<kBits / 4, kUnitGroups * IntegerRecordBytes(kZeroPoints)> {
 public:
  static constexpr int kGroups = kUnitGroups;

  __device__ IntegerDequantizer(const PackedMatrix& weights, int matrix)
      : IntegerDequantizer::DequantizerBase(weights, matrix),
        record_shift_(kGroups == 1 ? weights.record_shift : 0),
        f16_scales_(weights.scale_type == ScaleType::kF16) {}

  __device__ int RecordShift() const { return record_shift_; }

  __device__ ScaledOperands<kGroups> Decode(const StagedUnit<kBits / 4>& in) const {
    ScaledOperands<kGroups> out;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const auto& record = *reinterpret_cast<const IntegerRecord*>(in.record + group * IntegerRecordBytes(kZeroPoints));
      const uint32_t bits = *reinterpret_cast<const uint32_t*>(record.scales[in.row]);
      out.scales[group] = f16_scales_ ? UnpackF16(bits) : UnpackBf16(bits);
      uint32_t offsets = kDefaultOffsets<kBits>;
      if constexpr (kZeroPoints) {
        offsets =
            IntegerOffsets(PermuteBytes(*reinterpret_cast<const uint16_t*>(record.zero_points[in.row]), 0, 0x4140));
      }
#pragma unroll
      for (int i = 2 * group; i < 2 * group + kLaneOctets / kGroups; ++i) {
        const uint32_t offset = kZeroPoints ? RepeatHalf(offsets, i % 2) : offsets;
        if constexpr (kBits == 4) out.codes.Set(i, WidenInt4(in.words[i], offset));
        if constexpr (kBits == 8) out.codes.Set(i, WidenInt8(in.words[2 * i], in.words[2 * i + 1], offset));
      }
    }
    return out;
  }

 private:
  int record_shift_;
  bool f16_scales_;
};

// What all of a dequantizer's weights lack. It is a power of two, so it changes no bit of a sum to apply it at the end.
__device__ inline float MissingFactor(Dequantizer dequantizer) {
  return dequantizer == Dequantizer::kInt8 || dequantizer == Dequantizer::kInt4 || dequantizer == Dequantizer::kInt4By32
             ? 1 / kIntegerStep
             : 1;
}

// Looks each weight's scale and zero point up in a ScaleTable.
template <bool kTransposed>
class TabledDequantizer : public DequantizerBase<2> {
 public:
  __device__ TabledDequantizer(const PackedMatrix& weights, int matrix)
      : DequantizerBase(weights, matrix), weights_(weights), matrix_(matrix) {}

  __device__ int Pieces() const { return BitsPerWeight(weights_.format) / 4; }

  // A transposed tile is usually one group, and so needs just a few lines of the table.
  __device__ void Prefetch(int tile) const {
    const ScaleTable& table = weights_.table;
    const int line = Lane() * 128 / sizeof(float);
    if (!kTransposed || line >= table.lines) return;
    const int64_t entry = table.Entry(matrix_, table.GroupsOf(matrix_, false)[tile * kTileRows], line);
    PrefetchToL2(table.scales + entry);
    if (weights_.zero_points) PrefetchToL2(table.zero_points + entry);
  }

  __device__ SplitOperands Decode(const Staged& in) const {
    uint4 codes[kLaneOctets];
    if (kTransposed && weights_.table.whole_tiles && IsInteger() && weights_.scale_type == ScaleType::kBf16)
      return DecodeWholeTile(in);
    Widen(in, codes);
    SplitOperands out;
#pragma unroll
    for (int i = 0; i < kLaneOctets; ++i) {
      int entries[kOctet];
      float scales[kOctet];
      Locate(in, i, entries);
      Gather(weights_.table.scales, entries, scales);
      if (weights_.zero_points) codes[i] = SubtractBf16(codes[i], Offsets(entries));
      const auto pair = [&](uint32_t values, int j) {
        return float2{UnpackBf16(values).x * scales[j], UnpackBf16(values).y * scales[j + 1]};
      };
      out.Set(i, {pair(codes[i].x, 0), pair(codes[i].y, 2), pair(codes[i].z, 4), pair(codes[i].w, 6)});
    }
    return out;
  }

 private:
  __device__ bool IsInteger() const { return Encoding{weights_.format}.DefaultZeroPoint() != 0; }

  // The usual transposed matrix. A lane's two rows share their scales, and the rest of a product of two BF16
  // numbers is one FMA away.
  __device__ SplitOperands DecodeWholeTile(const Staged& in) const {
    int entries[kOctet];
    float scales[2][kOctet];
    Locate(in, 0, entries);
    Gather(weights_.table.scales, entries, scales[0]);
    Gather(weights_.table.scales + kUnitCols / 2, entries, scales[1]);
    uint4 codes[kLaneOctets];
    WidenIntegers(in, codes);
#pragma unroll
    for (int half = 0; half < 2 && weights_.zero_points; ++half, entries[0] += kUnitCols / 2) {
      const uint4 offsets = Offsets(entries);
      codes[2 * half] = SubtractBf16(codes[2 * half], offsets);
      codes[2 * half + 1] = SubtractBf16(codes[2 * half + 1], offsets);
    }
    SplitOperands out;
#pragma unroll
    for (int i = 0; i < kLaneOctets; ++i) {
      uint32_t high[4] = {codes[i].x, codes[i].y, codes[i].z, codes[i].w};
      uint32_t low[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint32_t code = high[j];
        const uint32_t scale = PackBf16(scales[i / 2][2 * j], scales[i / 2][2 * j + 1]);
        high[j] = MultiplyBf16(code, scale);
        low[j] = FmaBf16(code, scale, high[j] ^ Twice(0x8000));
      }
      out.high.Set(i, {high[0], high[1], high[2], high[3]});
      out.low.Set(i, {low[0], low[1], low[2], low[3]});
    }
    return out;
  }

  // Finds the entries of an octet's weights within the matrix's table. Transposed, they follow the first.
  __device__ void Locate(const Staged& in, int octet, int (&entries)[kOctet]) const {
    const ScaleTable& table = weights_.table;
    const int row = min(in.tile * kTileRows + octet % 2 * kOctet + Lane() / 4, weights_.rows - 1);
    const int col = in.unit * kUnitCols + octet / 2 * 32 + Lane() % 4 * kOctet;
    if constexpr (kTransposed) {
      entries[0] = table.GroupsOf(matrix_, false)[row] * table.lines + col;
    } else {
      uint16_t groups[kOctet];
      LoadOctet(table.GroupsOf(matrix_, weights_.gated && octet % 2 == 1) + col, groups);
#pragma unroll
      for (int j = 0; j < kOctet; ++j) entries[j] = groups[j] * table.lines + row;
    }
  }

  template <typename T>
  __device__ static void LoadOctet(const T* from, T (&to)[kOctet]) {
    struct alignas(std::min(sizeof to, sizeof(uint4))) Octet {
      T values[kOctet];
    };
    const Octet octet = *reinterpret_cast<const Octet*>(from);
#pragma unroll
    for (int j = 0; j < kOctet; ++j) to[j] = octet.values[j];
  }

  template <typename T>
  __device__ void Gather(const T* table, const int (&entries)[kOctet], T (&to)[kOctet]) const {
    table += weights_.table.Entry(matrix_, 0, 0);
    if constexpr (kTransposed) {
      LoadOctet(table + entries[0], to);
    } else {
#pragma unroll
      for (int j = 0; j < kOctet; ++j) to[j] = table[entries[j]];
    }
  }

  // Each zero point less the default. A difference of two bytes is exact in BF16.
  __device__ uint4 Offsets(const int (&entries)[kOctet]) const {
    uint8_t zero_points[kOctet];
    Gather(weights_.table.zero_points, entries, zero_points);
    const int usual = Encoding{weights_.format}.DefaultZeroPoint();
    const auto pair = [&](int j) {
      return PackBf16((zero_points[j] - usual) * kIntegerStep, (zero_points[j + 1] - usual) * kIntegerStep);
    };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  // These give each code less the default zero point. An integer's is in steps of kIntegerStep, as its offset is.
  __device__ void WidenIntegers(const Staged& in, uint4 (&codes)[kLaneOctets]) const {
    if (weights_.format == WeightFormat::kInt8) {
#pragma unroll
      for (int i = 0; i < kLaneOctets; ++i)
        codes[i] = WidenInt8(in.words[2 * i], in.words[2 * i + 1], kDefaultOffsets<8>);
    } else {
#pragma unroll
      for (int i = 0; i < kLaneOctets; ++i) codes[i] = WidenInt4(in.words[i], kDefaultOffsets<4>);
    }
  }

  __device__ void Widen(const Staged& in, uint4 (&codes)[kLaneOctets]) const {
    if (IsInteger()) return WidenIntegers(in, codes);
    const bool is_fp4 = weights_.format == WeightFormat::kFp4;
#pragma unroll
    for (int i = 0; i < kLaneOctets; ++i) {
      codes[i] = is_fp4 ? WidenFp4(in.words[i], PowerOfTwo(126)) : WidenFp8(in.words[2 * i], in.words[2 * i + 1]);
    }
  }

  const PackedMatrix& weights_;
  int matrix_;
};

template <typename Format>
using WeightsOf = decltype(std::declval<Format>().Decode(std::declval<typename Format::Staged>()));

// Which dequantizers a kernel is compiled with.
enum class Dequantizers : uint8_t {
  kLean,   // Those that do not split weights.
  kKeyUp,  // Those of transposed matrices.
  kAll,
};

constexpr bool Includes(Dequantizers set, Dequantizer dequantizer) {
  if (set != Dequantizers::kKeyUp) return set == Dequantizers::kAll || !SplitsWeights(dequantizer);
  return dequantizer == Dequantizer::kBf16 || dequantizer == Dequantizer::kF16 || dequantizer == Dequantizer::kFp8 ||
         dequantizer == Dequantizer::kTransposed;
}

// Calls body(std::type_identity<the dequantizer's class>).
template <Dequantizers kSet, typename Body>
__device__ __forceinline__ void WithDequantizer(const PackedMatrix& weights, Body body) {
#define WINNOW_DECODER(name, ...)                                                             \
  case Dequantizer::name:                                                                     \
    if constexpr (Includes(kSet, Dequantizer::name)) body(std::type_identity<__VA_ARGS__>{}); \
    return
#define WINNOW_INTEGERS(name, bits, groups)                                                               \
  case Dequantizer::name:                                                                                 \
    if constexpr (Includes(kSet, Dequantizer::name)) {                                                    \
      if (weights.zero_points) return body(std::type_identity<IntegerDequantizer<bits, groups, true>>{}); \
      body(std::type_identity<IntegerDequantizer<bits, groups, false>>{});                                \
    }                                                                                                     \
    return
  switch (weights.dequantizer) {
    WINNOW_DECODER(kBf16, Bf16Dequantizer);
    WINNOW_DECODER(kF16, F16Dequantizer);
    WINNOW_DECODER(kFp8, Fp8Dequantizer);
    WINNOW_DECODER(kFp4, Fp4Dequantizer);
    WINNOW_DECODER(kMxfp4, Mxfp4Dequantizer);
    WINNOW_INTEGERS(kInt8, 8, 1);
    WINNOW_INTEGERS(kInt4, 4, 1);
    WINNOW_INTEGERS(kInt4By32, 4, 2);
    WINNOW_DECODER(kTabled, TabledDequantizer<false>);
    WINNOW_DECODER(kTransposed, TabledDequantizer<true>);
  }
#undef WINNOW_DECODER
#undef WINNOW_INTEGERS
}

}  // namespace winnow::cuda
