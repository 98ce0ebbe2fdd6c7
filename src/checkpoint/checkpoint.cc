#include "checkpoint/checkpoint.h"

#include <fmt/format.h>

#include <algorithm>
#include <string_view>
#include <unordered_set>

#include "base/error.h"
#include "base/numeric.h"

namespace winnow {
namespace {

constexpr const char* kFp8Type = "F8_E4M3";

// A matrix stays in its stored type. Vectors and scales are widened to FP32.
void CheckTensor(const Tensor& tensor, const TensorInfo& expected, bool widened) {
  if (widened && !tensor.WidensToFloat()) {
    throw Error("tensor {} is {}; it must be F32, BF16 or F16", tensor.name, tensor.dtype);
  }
  if (!widened && tensor.dtype != expected.dtype) {
    throw Error("tensor {} is {}; only BF16 is supported, or block FP8 in attention and MLP projections", tensor.name,
                tensor.dtype);
  }
  if (tensor.shape != expected.shape) {
    throw Error("tensor {} has shape [{}], but config.json implies [{}]", tensor.name, fmt::join(tensor.shape, ", "),
                fmt::join(expected.shape, ", "));
  }
}

}  // namespace

Checkpoint::Checkpoint(const std::filesystem::path& folder, LoadFormat format)
    : folder_(folder), config_(ReadModelConfig(folder)) {
  if (format == LoadFormat::kDummy) return;
  files_.emplace(folder);
  try {
    CheckTensors(ListTargetModules(config_), /*draft_layer=*/false);
  } catch (const Error& error) {
    throw Error("{}: {}", folder.string(), error.what());
  }
}

void Checkpoint::RequireDraftLayer() const {
  try {
    if (!config_.declares_draft_layer) throw Error("num_nextn_predict_layers in its config.json is 0 or absent");
    if (!files_) return;
    const std::string prefix = DraftPrefix(config_);
    if (std::ranges::none_of(files_->tensors(), [&](const auto& entry) { return entry.first.starts_with(prefix); })) {
      throw Error("it has no {}* tensors, which exports made through transformers drop", prefix);
    }
    CheckTensors(ListDraftModules(config_), /*draft_layer=*/true);
  } catch (const Error& error) {
    throw Error("{} cannot draft with MTP: {}. It can be served without speculative decoding", folder_.string(),
                error.what());
  }
}

Encoding Checkpoint::Format(const Module& module) const {
  if (module.kind != ModuleKind::kLinear) return {};
  const auto& blocks = config_.quantization;
  const Tensor* weight = files_ ? files_->Find(module.name + ".weight") : nullptr;
  const bool is_fp8 = files_ ? weight != nullptr && weight->dtype == kFp8Type : blocks && !blocks->Skips(module.name);
  if (!is_fp8) return {};
  if (!blocks) throw Error("tensor {} is FP8, but config.json has no quantization_config", weight->name);
  return {.format = WeightFormat::kFp8, .group_rows = blocks->block_rows, .group_cols = blocks->block_cols};
}

std::vector<TensorInfo> Checkpoint::Tensors(const Module& module) const {
  std::vector<TensorInfo> tensors = ExpectedTensors(module);
  if (files_) {
    for (TensorInfo& tensor : tensors) tensor.dtype = files_->tensors().at(tensor.name).dtype;
  }
  return tensors;
}

size_t Checkpoint::StoredBytes(const Module& module) const {
  size_t bytes = 0;
  for (const TensorInfo& tensor : Tensors(module)) bytes += tensor.Bytes();
  return bytes;
}

StoredMatrix Checkpoint::ReadMatrix(const Module& module) const {
  WINNOW_CHECK(module.IsMatrix());
  const std::vector<TensorInfo> tensors = ExpectedTensors(module);
  const auto& stored = files_.value().tensors();
  StoredMatrix matrix{.view = {.encoding = Format(module),
                               .rows = module.rows,
                               .cols = module.cols,
                               .codes = stored.at(tensors[0].name).data}};
  matrix.view.code_stride = matrix.view.RowBytes();
  if (matrix.view.encoding.IsQuantized()) {
    matrix.scales = std::make_shared<const std::vector<float>>(stored.at(tensors[1].name).ToFloats());
    matrix.view.scales = reinterpret_cast<const std::byte*>(matrix.scales->data());
    matrix.view.group_stride = CeilDiv(module.cols, matrix.view.encoding.group_cols);
  }
  return matrix;
}

std::vector<float> Checkpoint::ReadVector(const Module& module) const {
  return files_.value().tensors().at(module.name).ToFloats();
}

std::vector<TensorInfo> Checkpoint::ExpectedTensors(const Module& module) const {
  if (!module.IsMatrix()) {
    const bool is_float = module.kind == ModuleKind::kRouterBias || config_.float_norms;
    return {{module.name, is_float ? "F32" : "BF16", {module.rows}}};
  }

  const std::string weight = module.name + ".weight";
  if (!Format(module).IsQuantized()) return {{weight, "BF16", {module.rows, module.cols}}};
  const auto& blocks = config_.quantization;
  // The scales multiply, despite their name.
  return {{weight, kFp8Type, {module.rows, module.cols}},
          {weight + "_scale_inv",
           "F32",
           {CeilDiv(module.rows, blocks->block_rows), CeilDiv(module.cols, blocks->block_cols)}}};
}

// The files must hold these modules and nothing else, either inside the MTP layer or outside it.
void Checkpoint::CheckTensors(const std::vector<Module>& modules, bool draft_layer) const {
  const TensorFiles& files = files_.value();
  std::unordered_set<const Tensor*> known;
  for (const Module& module : modules) {
    bool widened = !module.IsMatrix();
    for (const TensorInfo& expected : ExpectedTensors(module)) {
      const Tensor* tensor = files.Find(expected.name);
      if (tensor == nullptr) throw Error("tensor {} is missing", expected.name);
      CheckTensor(*tensor, expected, widened);
      known.insert(tensor);
      widened = true;
    }
  }
  const std::string draft_prefix = DraftPrefix(config_);
  for (const auto& [name, tensor] : files.tensors()) {
    if (name.starts_with(draft_prefix) == draft_layer && !known.contains(&tensor) && !IsHarmless(name, config_)) {
      throw Error("tensor {} is no part of the model that config.json describes", name);
    }
  }
}

}  // namespace winnow
