#include "checkpoint/stored_matrix.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/numeric.h"
#include "checkpoint/transpose.h"

namespace winnow {
namespace {

class MatrixReader {
 public:
  MatrixReader(const Module& module, const MatrixTensors& tensors)
      : module_(module),
        tensors_(tensors),
        packing_(tensors.scheme.packing),
        encoding_(tensors.scheme.encoding),
        rows_(module.rows),
        cols_(module.cols),
        bits_(BitsPerWeight(encoding_.format)),
        groups_(CeilDiv(cols_, encoding_.group_cols)) {}

  StoredMatrix Read() && {
    HostMatrix view{.encoding = encoding_, .rows = rows_, .cols = cols_};
    if (encoding_.IsQuantized()) {
      view.scales = Scales();
      view.zero_points = ZeroPoints();
      view.group_of = GroupOf();
      view.group_stride = groups_;
      view.factor = Factor();
    }
    view = view.SliceRows(module_.HeldRows().first, module_.HeldRows().count);
    if (module_.col_slice) SliceColumns(view);
    if (encoding_.scale_type == ScaleType::kFp8) CheckSigns(view);
    if (encoding_.scale_type == ScaleType::kE8m0) CheckExponents(view);
    ReadCodes(view);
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

  void ReadCodes(HostMatrix& view) {
    const Tensor& codes = *tensors_[Role::kCodes];
    const Range rows = module_.HeldRows();
    const Range cols = module_.HeldCols();
    const std::byte* const start = codes.data + rows.first * CodeStride() + cols.first * bits_ / 8;
    if (codes.dtype != "F32" && codes.dtype != "I8" && !IsTransposed()) {
      view.codes = start;
      view.code_stride = CodeStride();
      return;
    }

    const size_t stride = RoundUp(CeilDiv(cols.count * bits_, 8), 4);
    std::byte* const out = Allocate(rows.count * stride);
    view.codes = out;
    view.code_stride = stride;
    if (IsTransposed()) return Untranspose(codes, rows, cols, out);
    for (size_t row = 0; row < static_cast<size_t>(rows.count); ++row) {
      if (codes.dtype == "I8") {
        OffsetBinary(start + row * CodeStride(), CeilDiv(cols.count * bits_, 8), out + row * stride);
      } else {
        RoundToBf16(codes, (rows.first + row) * cols_ + cols.first, cols.count, out + row * stride);
      }
    }
  }

  void Untranspose(const Tensor& codes, Range rows, Range cols, std::byte* out) const {
    if (packing_ == Packing::kGptq) {
      const size_t first = static_cast<size_t>(cols.first / PerWord()) * rows_ + rows.first;
      return Transpose({codes.data + first * sizeof(uint32_t), CeilDiv(cols.count, PerWord()), rows.count, rows_},
                       sizeof(uint32_t), out);
    }
    if (rows_ % 8 != 0 || cols_ % 8 != 0) throw Error("tensor {}: AWQ needs sides that 8 divides", codes.name);
    const size_t first = static_cast<size_t>(cols.first) * rows_ + rows.first;
    TransposeAwq({codes.data + first / 2, cols.count, rows.count, rows_}, out);
  }

  static void RoundToBf16(const Tensor& values, size_t first, size_t count, std::byte* out) {
    for (size_t i = 0; i < count; ++i) reinterpret_cast<Bf16*>(out)[i] = ToBf16(values.At<float>(first + i));
  }

  // Flipping the top bit of a two's complement code adds the default zero point.
  void OffsetBinary(const std::byte* codes, size_t bytes, std::byte* out) const {
    const auto top_bits = static_cast<std::byte>(OneInEachCode() << (bits_ - 1));
    std::transform(codes, codes + bytes, out, [top_bits](std::byte code) { return code ^ top_bits; });
  }

  // Gives the view tables of its own, with an entry for each group of HeldEncoding.
  void SliceColumns(HostMatrix& view) {
    const HostMatrix whole = view;
    const Range cols = module_.HeldCols();
    view.cols = cols.count;
    view.encoding = HeldEncoding(module_, encoding_);
    if (!encoding_.IsQuantized()) return;

    std::vector<int> sources(CeilDiv(cols.count, view.encoding.group_cols));  // The whole matrix's group for each.
    if (encoding_.scattered) {
      view.group_of = Renumber(whole.group_of + cols.first, cols.count, sources);
    } else {
      for (int i = 0; int& source : sources) source = whole.Group(cols.first + i++ * view.encoding.group_cols);
    }
    view.group_stride = static_cast<int>(sources.size());
    const int lines = CeilDiv(view.first_row + view.rows, encoding_.group_rows);
    view.scales = PickColumns(whole.scales, lines, ScaleBytes(encoding_.scale_type), sources);
    if (encoding_.zero_points) view.zero_points = PickColumns(whole.zero_points, lines, 1, sources);
  }

  // Numbers the groups that occur from 0 up, and notes each one's old number in `sources`.
  const int32_t* Renumber(const int32_t* group_of, int count, std::vector<int>& sources) {
    auto* const out = Allocate<int32_t>(count);
    std::vector<int> numbers(groups_, -1);
    for (int col = 0, next = 0; col < count; ++col) {
      int& number = numbers[group_of[col]];
      if (number < 0) sources[number = next++] = group_of[col];
      out[col] = number;
    }
    return out;
  }

  template <typename Byte>
  const Byte* PickColumns(const Byte* table, size_t lines, size_t entry_bytes, const std::vector<int>& columns) {
    auto* const picked = Allocate<Byte>(lines * columns.size() * entry_bytes);
    Byte* out = picked;
    for (size_t line = 0; line < lines; ++line) {
      for (const int column : columns)
        out = std::copy_n(table + (line * groups_ + column) * entry_bytes, entry_bytes, out);
    }
    return picked;
  }

  void CheckSigns(const HostMatrix& view) const {
    std::byte all{};
    for (size_t i = 0, count = view.Entry(view.rows - 1, view.group_stride); i < count; ++i) all |= view.scales[i];
    if (all < std::byte{0x80}) return;
    throw Error("tensor {} has a negative scale, which NVFP4 forbids", tensors_[Role::kScales]->name);
  }

  void CheckExponents(const HostMatrix& view) const {
    if (std::memchr(view.scales, 0xFF, view.Entry(view.rows - 1, view.group_stride)) == nullptr) return;
    throw Error("tensor {} has a scale that is NaN", tensors_[Role::kScales]->name);
  }

  const std::byte* Scales() {
    const Tensor& scales = *tensors_[Role::kScales];
    if (!IsTransposed()) return scales.data;
    std::byte* const out = Allocate(scales.Bytes());
    Transpose({scales.data, groups_, rows_, rows_}, ScaleBytes(encoding_.scale_type), out);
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

  const Module& module_;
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

Encoding HeldEncoding(const Module& module, Encoding whole) {
  if (!module.col_slice || !whole.IsQuantized()) return whole;
  const Range cols = *module.col_slice;
  const int groups = CeilDiv(module.cols, whole.group_cols);
  // Any of the scattered groups may occur in the slice, so its table must have room for as many.
  whole.group_cols =
      whole.scattered || groups == 1 ? std::max(cols.count / groups, 1) : std::gcd(whole.group_cols, cols.first);
  return whole;
}

StoredMatrix ReadStoredMatrix(const Module& module, const MatrixTensors& tensors) {
  return MatrixReader(module, tensors).Read();
}

}  // namespace winnow
