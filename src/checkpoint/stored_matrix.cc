#include "checkpoint/stored_matrix.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

#include "base/error.h"
#include "base/numeric.h"
#include "checkpoint/transpose.h"

namespace winnow {
namespace {

class MatrixReader {
 public:
  MatrixReader(const Module& module, const MatrixTensors& tensors)
      : tensors_(tensors),
        packing_(tensors.scheme.packing),
        encoding_(tensors.scheme.encoding),
        rows_(module.rows),
        cols_(module.cols),
        bits_(BitsPerWeight(encoding_.format)),
        groups_(CeilDiv(cols_, encoding_.group_cols)) {}

  StoredMatrix Read() && {
    HostMatrix view{.encoding = encoding_, .rows = rows_, .cols = cols_, .codes = Codes(), .code_stride = CodeStride()};
    if (encoding_.IsQuantized()) {
      view.scales = Scales();
      view.zero_points = ZeroPoints();
      view.group_of = GroupOf();
      view.group_stride = groups_;
      view.factor = Factor();
    }
    return {view, std::move(converted_)};
  }

 private:
  bool IsTransposed() const { return packing_ == Packing::kGptq || packing_ == Packing::kAwq; }
  int PerWord() const { return 32 / bits_; }
  uint32_t OneInEachCode() const { return bits_ == 4 ? 0x11111111 : 0x01010101; }

  template <typename T = std::byte>
  T* Allocate(size_t count) {
    return reinterpret_cast<T*>(
        converted_.emplace_back(std::make_unique_for_overwrite<std::byte[]>(count * sizeof(T))).get());
  }

  size_t CodeStride() const {
    const Tensor& codes = *tensors_[Role::kCodes];
    return codes.dtype == "I32" ? sizeof(uint32_t) * CeilDiv(cols_, PerWord()) : CeilDiv(cols_ * bits_, 8);
  }

  const std::byte* Codes() {
    const Tensor& codes = *tensors_[Role::kCodes];
    if (codes.dtype == "F32") return RoundedToBf16(codes);
    if (codes.dtype == "I8") return OffsetBinary(codes);
    if (!IsTransposed()) return codes.data;

    std::byte* const out = Allocate(codes.Bytes());
    if (packing_ == Packing::kGptq) {
      Transpose(codes.data, CeilDiv(cols_, PerWord()), rows_, sizeof(uint32_t), out);
    } else {
      if (rows_ % 8 != 0 || cols_ % 8 != 0) throw Error("tensor {}: AWQ needs sides that 8 divides", codes.name);
      TransposeAwq(codes.data, cols_, rows_, out);
    }
    return out;
  }

  const std::byte* RoundedToBf16(const Tensor& values) {
    const size_t count = values.Elements();
    auto* const out = Allocate<Bf16>(count);
    for (size_t i = 0; i < count; ++i) out[i] = ToBf16(values.At<float>(i));
    return reinterpret_cast<const std::byte*>(out);
  }

  // Flipping the top bit of a two's complement code adds the default zero point.
  const std::byte* OffsetBinary(const Tensor& codes) {
    const auto top_bits = static_cast<std::byte>(OneInEachCode() << (bits_ - 1));
    std::byte* const out = Allocate(codes.Bytes());
    std::transform(codes.data, codes.data + codes.Bytes(), out, [top_bits](std::byte code) { return code ^ top_bits; });
    return out;
  }

  const std::byte* Scales() {
    const Tensor& scales = *tensors_[Role::kScales];
    if (encoding_.scale_type == ScaleType::kFp8) {
      std::byte all{};
      for (size_t i = 0, count = scales.Bytes(); i < count; ++i) all |= scales.data[i];
      if (all >= std::byte{0x80}) throw Error("tensor {} has a negative scale, which NVFP4 forbids", scales.name);
    }
    if (!IsTransposed()) return scales.data;
    std::byte* const out = Allocate(scales.Bytes());
    Transpose(scales.data, groups_, rows_, ScaleBytes(encoding_.scale_type), out);
    return out;
  }

  // Every format packs them along the outputs.
  const uint8_t* ZeroPoints() {
    const Tensor* const packed = tensors_[Role::kZeroPoints];
    if (!encoding_.zero_points) {
      if (packed != nullptr) CheckSymmetric(*packed);
      return nullptr;
    }
    const int per_word = PerWord();
    const int words = CeilDiv(rows_, per_word);
    const int groups = groups_;
    // The one was taken from whole words, so a zero point of 0 has borrowed from its neighbour.
    const uint32_t ones = tensors_.scheme.zero_points_less_one ? OneInEachCode() : 0;
    const uint32_t mask = (1U << bits_) - 1;
    auto* const out = Allocate<uint8_t>(static_cast<size_t>(words) * per_word * groups);
    std::vector<uint32_t> line(groups);
    for (size_t word = 0; word < static_cast<size_t>(words); ++word) {
      for (size_t group = 0; group < line.size(); ++group) {
        line[group] = packed->At<uint32_t>(IsTransposed() ? group * words + word : word * groups + group) + ones;
      }
      for (int i = 0; i < per_word; ++i) {
        const int shift = bits_ * (packing_ == Packing::kAwq ? kAwqNibble[i] : i);
        std::ranges::transform(line, out + (word * per_word + i) * groups,
                               [=](uint32_t value) { return static_cast<uint8_t>(value >> shift & mask); });
      }
    }
    return out;
  }

  // Exports mislabel their convention, and here either one can only mean the default zero point.
  void CheckSymmetric(const Tensor& packed) const {
    const uint32_t usual = OneInEachCode() * encoding_.DefaultZeroPoint();
    const auto first = packed.At<uint32_t>(0);
    bool uniform = first == usual || (packing_ == Packing::kGptq && first == usual - OneInEachCode());
    for (size_t i = 0, count = packed.Elements(); i < count; ++i) uniform &= packed.At<uint32_t>(i) == first;
    if (!uniform) {
      throw Error(
          "tensor {} has zero points other than {}, but config.json does not say that the weights are asymmetric",
          packed.name, encoding_.DefaultZeroPoint());
    }
  }

  const int32_t* GroupOf() {
    const Tensor* const table = tensors_[Role::kGroupIndex];
    const bool scatters = table != nullptr && Scatters(*table, encoding_.group_cols);
    if (!encoding_.scattered) {
      if (scatters) throw Error("tensor {} reorders the groups, but config.json does not set desc_act", table->name);
      return nullptr;
    }
    auto* const out = Allocate<int32_t>(cols_);
    for (int col = 0; col < cols_; ++col) out[col] = scatters ? table->At<int32_t>(col) : col / encoding_.group_cols;
    return out;
  }

  float Factor() const {
    const Tensor* const global = tensors_[Role::kFactor];
    if (global == nullptr) return 1;
    const float stored = global->ToFloats()[0];
    const float factor = packing_ == Packing::kCompressedFp4 ? 1 / stored : stored;
    if (!std::isfinite(factor)) throw Error("tensor {} is {}, which gives no finite weight", global->name, stored);
    return factor;
  }

  const MatrixTensors& tensors_;
  const Packing packing_;
  const Encoding encoding_;
  const int rows_;
  const int cols_;
  const int bits_;
  const int groups_;  // In a row.
  std::vector<std::unique_ptr<std::byte[]>> converted_;
};

}  // namespace

StoredMatrix ReadStoredMatrix(const Module& module, const MatrixTensors& tensors) {
  return MatrixReader(module, tensors).Read();
}

}  // namespace winnow
