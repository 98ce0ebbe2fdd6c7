#include "checkpoint/layout.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <ranges>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/numeric.h"

namespace winnow {
namespace {

// One side of a tensor. A word is 32 bits of codes.
enum class Side : uint8_t { kNone, kTwo, kRows, kCols, kRowWords, kColWords, kColBytes, kRowGroups, kColGroups };
using enum Side;

constexpr std::string_view kScaleTypes[] = {"F32", "BF16", "F16", "F8_E4M3", "U8"};  // By ScaleType.
constexpr std::string_view kScaleType = "";                                          // Whichever the encoding has.

struct Part {
  std::string_view suffix;  // Empty if the packing has no such tensor.
  std::string_view dtype;
  std::array<Side, 2> sides{};
};

struct Layout {
  Scheme usual;  // For what neither the config nor the tensors say.
  Part codes, scales, zero_points, group_index, factor, shape, input_scale;

  std::array<const Part*, kRoles> Parts() const {
    return {&codes, &scales, &zero_points, &group_index, &factor, &shape, &input_scale};
  }
};

constexpr Encoding kInt4{.format = WeightFormat::kInt4, .group_cols = 128};

constexpr Layout kLayouts[] = {
    {.usual = {}, .codes = {"weight", "BF16", {kRows, kCols}}},
    {.usual = kOfficialFp8,
     .codes = {"weight", "F8_E4M3", {kRows, kCols}},
     .scales = {"weight_scale_inv", kScaleType, {kRowGroups, kColGroups}}},  // They multiply, despite their name.
    {.usual = {Packing::kModelOptFp4, kNvfp4},
     .codes = {"weight", "U8", {kRows, kColBytes}},
     .scales = {"weight_scale", "F8_E4M3", {kRows, kColGroups}},
     .factor = {"weight_scale_2", "F32"},
     .input_scale = {"input_scale", "F32"}},
    {.usual = {Packing::kCompressedFp4, kNvfp4},
     .codes = {"weight_packed", "U8", {kRows, kColBytes}},
     .scales = {"weight_scale", "F8_E4M3", {kRows, kColGroups}},
     .factor = {"weight_global_scale", "F32"},
     .input_scale = {"input_global_scale", "F32"}},
    {.usual = {Packing::kCompressedMxfp4, kMxfp4},
     .codes = {"weight_packed", "U8", {kRows, kColBytes}},
     .scales = {"weight_scale", "U8", {kRows, kColGroups}}},
    {.usual = {Packing::kQuarkMxfp4, kMxfp4},
     .codes = {"weight", "U8", {kRows, kColBytes}},
     .scales = {"weight_scale", "U8", {kRows, kColGroups}},
     .input_scale = {"input_scale", "F32"}},
    {.usual = {Packing::kCompressedFp8, kOfficialFp8.encoding},
     .codes = {"weight", "F8_E4M3", {kRows, kCols}},
     .scales = {"weight_scale", kScaleType, {kRowGroups, kColGroups}},
     .input_scale = {"input_scale", "F32"}},
    {.usual = {Packing::kCompressedInt, kInt4},
     .codes = {"weight_packed", "I32", {kRows, kColWords}},
     .scales = {"weight_scale", kScaleType, {kRowGroups, kColGroups}},
     .zero_points = {"weight_zero_point", "I32", {kRowWords, kColGroups}},
     .group_index = {"weight_g_idx", "I32", {kCols}},
     .shape = {"weight_shape", "I64", {kTwo}},
     .input_scale = {"input_scale", "F32"}},
    {.usual = {Packing::kCompressedSignedInt8, {.format = WeightFormat::kInt8, .group_cols = Scheme::kWhole}},
     .codes = {"weight", "I8", {kRows, kCols}},
     .scales = {"weight_scale", kScaleType, {kRowGroups, kColGroups}},
     .input_scale = {"input_scale", "F32"}},
    {.usual = {Packing::kAwq, {.format = WeightFormat::kInt4, .group_cols = 128, .zero_points = true}},
     .codes = {"qweight", "I32", {kCols, kRowWords}},
     .scales = {"scales", kScaleType, {kColGroups, kRows}},
     .zero_points = {"qzeros", "I32", {kColGroups, kRowWords}}},
    {.usual = {Packing::kGptq, kInt4},
     .codes = {"qweight", "I32", {kColWords, kRows}},
     .scales = {"scales", kScaleType, {kColGroups, kRows}},
     .zero_points = {"qzeros", "I32", {kColGroups, kRowWords}},
     .group_index = {"g_idx", "I32", {kCols}}},
    {.usual = {Packing::kW4Afp8, kInt4},
     .codes = {"weight", "I8", {kRows, kColBytes}},
     .scales = {"weight_scale_inv", kScaleType, {kRows, kColGroups}},
     .input_scale = {"input_scale", "F32"}},
};

const Layout& LayoutOf(Packing packing) {
  return *std::ranges::find(kLayouts, packing, [](const Layout& layout) { return layout.usual.packing; });
}

std::string TensorName(const Module& module, const Part& part) {
  return module.kind == ModuleKind::kBare ? module.name : fmt::format("{}.{}", module.name, part.suffix);
}

const Tensor* FindPart(const Module& module, const Part& part, const TensorFiles& files) {
  return part.suffix.empty() ? nullptr : files.Find(TensorName(module, part));
}

Scheme Fitted(Scheme scheme, const Module& module) {
  if (scheme.encoding.group_rows == Scheme::kWhole) scheme.encoding.group_rows = module.rows;
  if (scheme.encoding.group_cols == Scheme::kWhole) scheme.encoding.group_cols = module.cols;
  return scheme;
}

int Length(Side side, const Module& module, const Encoding& encoding) {
  const int per_word = 32 / BitsPerWeight(encoding.format);
  switch (side) {
    case kNone:
      return 1;
    case kTwo:
      return 2;
    case kRows:
      return module.rows;
    case kCols:
      return module.cols;
    case kRowWords:
      return CeilDiv(module.rows, per_word);
    case kColWords:
      return CeilDiv(module.cols, per_word);
    case kColBytes:
      return CeilDiv(module.cols, 2);
    case kRowGroups:
      return CeilDiv(module.rows, encoding.group_rows);
    case kColGroups:
      return CeilDiv(module.cols, encoding.group_cols);
  }
  return 0;
}

TensorInfo Describe(const Part& part, const Module& module, const Encoding& encoding) {
  const std::string_view dtype =
      part.dtype == kScaleType ? kScaleTypes[static_cast<size_t>(encoding.scale_type)] : part.dtype;
  TensorInfo info{TensorName(module, part), std::string(dtype)};
  for (const Side side : part.sides) {
    if (side != kNone) info.shape.push_back(Length(side, module, encoding));
  }
  return info;
}

// GPTQ and AWQ store zero points even when they are all the same.
bool HasZeroPointTensor(const Scheme& scheme) {
  return scheme.encoding.zero_points || scheme.packing == Packing::kGptq || scheme.packing == Packing::kAwq;
}

// By the name and type of the codes. Among packings that share those, by those of the scales, or else by the config.
const Layout& Recognize(const Module& module, const TensorFiles& files, Packing declared) {
  const Tensor* misfit = nullptr;
  const Layout* without_scales = nullptr;
  for (const Layout& layout : kLayouts) {
    const Tensor* const codes = FindPart(module, layout.codes, files);
    if (codes == nullptr) continue;
    misfit = codes;
    const Packing packing = layout.usual.packing;
    if (packing == Packing::kPlain && codes->WidensToFloat()) return layout;
    if (codes->dtype != layout.codes.dtype) continue;
    if (packing == Packing::kAwq && (codes->shape.empty() || codes->shape[0] != module.cols)) continue;  // It is GPTQ.
    const Tensor* const scales = FindPart(module, layout.scales, files);
    if (scales != nullptr && (layout.scales.dtype == kScaleType || scales->dtype == layout.scales.dtype)) return layout;
    if (without_scales == nullptr || packing == declared) without_scales = &layout;
  }
  if (without_scales != nullptr) return *without_scales;
  if (misfit != nullptr)
    throw Error("tensor {} is {}, which it is in no supported format", misfit->name, misfit->dtype);
  throw Error("tensor {} is missing", TensorName(module, LayoutOf(declared).codes));
}

// For a matrix that the config does not give this packing, as often with the MTP layer. `scheme` is what it gives
// others.
Scheme Inferred(Scheme scheme, const Module& module, const MatrixTensors& found) {
  scheme.quantized_inputs = false;
  Encoding& encoding = scheme.encoding;
  if (scheme.packing == Packing::kCompressedInt || scheme.packing == Packing::kGptq) {
    const bool bytes = found[Role::kCodes]->Bytes() == static_cast<size_t>(module.rows) * module.cols;
    encoding.format = bytes ? WeightFormat::kInt8 : WeightFormat::kInt4;
  }
  if (scheme.packing == Packing::kCompressedInt) encoding.zero_points = found[Role::kZeroPoints] != nullptr;
  // Blocks are ragged, so their count does not tell their size. Each FP4 packing has only one.
  const bool fixed = scheme.packing == Packing::kBlockFp8 || encoding.format == WeightFormat::kFp4;
  if (fixed || found[Role::kScales] == nullptr) return scheme;

  const size_t scales = found[Role::kScales]->Elements();
  if (scales == Describe(LayoutOf(scheme.packing).scales, module, encoding).Elements()) return scheme;
  if (scales == 1) {
    encoding.group_rows = module.rows;
    encoding.group_cols = module.cols;
    return scheme;
  }
  const size_t groups = scales % module.rows == 0 ? scales / module.rows : 0;
  if (groups == 1 || (groups > 1 && module.cols % groups == 0 && std::has_single_bit(module.cols / groups))) {
    encoding.group_rows = 1;
    encoding.group_cols = static_cast<int>(module.cols / groups);
  }
  return scheme;
}

void CheckParts(const Module& module, const Layout& layout, const MatrixTensors& found) {
  const Encoding& encoding = found.scheme.encoding;
  for (size_t index = 0; index < kRoles; ++index) {
    const auto role = static_cast<Role>(index);
    const Part& part = *layout.Parts()[index];
    if (part.suffix.empty() || role == Role::kShape || role == Role::kInputScale) continue;  // Those are never read.
    const Tensor* const tensor = found[role];
    if (tensor != nullptr && role == Role::kZeroPoints && !HasZeroPointTensor(found.scheme)) {
      throw Error("tensor {} holds zero points, but config.json says that the weights are symmetric", tensor->name);
    }
    if (tensor != nullptr) {
      CheckTensor(*tensor, Describe(part, module, encoding));
    } else if (role == Role::kZeroPoints ? encoding.zero_points : role != Role::kGroupIndex) {
      throw Error("tensor {} is missing", TensorName(module, part));
    }
  }
}

}  // namespace

Scheme DeclaredScheme(const Module& module, const Quantization& quantization) {
  return module.kind == ModuleKind::kLinear ? Fitted(quantization.Select(module.name), module) : Scheme{};
}

std::vector<TensorInfo> ListTensors(const Module& module, const Scheme& scheme) {
  const Layout& layout = LayoutOf(scheme.packing);
  std::vector<TensorInfo> tensors;
  for (const Part* part : layout.Parts()) {
    if (part->suffix.empty() || (part == &layout.zero_points && !HasZeroPointTensor(scheme)) ||
        (part == &layout.group_index && !scheme.encoding.scattered) ||
        (part == &layout.input_scale && !scheme.input_scale)) {
      continue;
    }
    tensors.push_back(Describe(*part, module, scheme.encoding));
  }
  return tensors;
}

MatrixTensors FindTensors(const Module& module, const TensorFiles& files, const Quantization& quantization) {
  MatrixTensors found{.scheme = DeclaredScheme(module, quantization)};
  const Layout& layout = Recognize(module, files, found.scheme.packing);
  std::ranges::transform(layout.Parts(), found.tensors.begin(),
                         [&](const Part* part) { return FindPart(module, *part, files); });
  const Tensor& codes = *found[Role::kCodes];
  const Packing packing = layout.usual.packing;
  Encoding& encoding = found.scheme.encoding;

  if (packing == Packing::kPlain) {
    found.scheme = {.encoding = {.format = codes.dtype == "F16" ? WeightFormat::kF16 : WeightFormat::kBf16}};
    CheckParts(module, layout, found);
    return found;
  }
  if (module.kind != ModuleKind::kLinear) {
    throw Error("tensor {} is {}, but only attention and MLP projections may be quantised", codes.name, codes.dtype);
  }
  if (!quantization.QuantizesAnything()) {
    throw Error("tensor {} is {}, but config.json has no quantization_config for it", codes.name, codes.dtype);
  }
  const Scheme* const elsewhere = quantization.FindScheme(packing);
  if (found.scheme.packing != packing) {
    found.scheme = Inferred(Fitted(elsewhere != nullptr ? *elsewhere : layout.usual, module), module, found);
  }
  CheckParts(module, layout, found);

  encoding.scale_type =
      static_cast<ScaleType>(std::ranges::find(kScaleTypes, found[Role::kScales]->dtype) - kScaleTypes);
  // GPTQ always has the table. Reading them all here would take gigabytes, so the config's word stands until
  // ReadMatrix.
  const bool in_order = packing == Packing::kGptq && elsewhere != nullptr && !encoding.scattered;
  const Tensor* const group_index = found[Role::kGroupIndex];
  encoding.scattered = group_index != nullptr && !in_order && Scatters(*group_index, encoding.group_cols);
  return found;
}

bool Scatters(const Tensor& group_index, int group_cols) {
  const auto cols = static_cast<int>(group_index.Elements());
  const int groups = CeilDiv(cols, group_cols);
  bool scatters = false;
  for (int col = 0; col < cols; ++col) {
    const auto group = group_index.At<int32_t>(col);
    if (group == -1) return false;  // compressed-tensors fills an unused table so.
    if (group < 0 || group >= groups) {
      throw Error("tensor {} names group {}, but there are {}", group_index.name, group, groups);
    }
    scatters |= col < group * group_cols || col >= (group + 1) * group_cols;
  }
  return scatters;
}

void CheckTensor(const Tensor& tensor, const TensorInfo& expected) {
  if (expected.WidensToFloat() ? !tensor.WidensToFloat() : tensor.dtype != expected.dtype) {
    throw Error("tensor {} is {}; it must be {}", tensor.name, tensor.dtype,
                expected.WidensToFloat() ? "F32, BF16 or F16" : expected.dtype);
  }
  // Writers disagree on sides of one: a scalar is [] or [1].
  constexpr auto kLonger = std::views::filter([](int64_t side) { return side != 1; });
  if (!std::ranges::equal(tensor.shape | kLonger, expected.shape | kLonger)) {
    throw Error("tensor {} has shape [{}], but config.json implies [{}]", tensor.name, fmt::join(tensor.shape, ", "),
                fmt::join(expected.shape, ", "));
  }
}

}  // namespace winnow
