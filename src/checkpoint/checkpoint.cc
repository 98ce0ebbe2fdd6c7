#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <iterator>
#include <string_view>
#include <unordered_set>

#include "base/error.h"
#include "base/log.h"

namespace winnow {
namespace {

// An MLP's matrices, and all the routed experts of a layer, are multiplied together and so need one encoding. But an
// expert that no calibration token reached keeps its columns in order, beside others that do not.
void ScatterTogether(std::unordered_map<std::string, MatrixTensors>& matrices) {
  const auto mlp_of = [](std::string_view module) {
    return module.substr(0, std::min(module.find(".experts."), module.rfind('.') + 1));
  };
  std::unordered_set<std::string_view> scattered;
  for (const auto& [module, matrix] : matrices) {
    if (matrix.scheme.encoding.scattered && module.find(".mlp.") != module.npos) scattered.insert(mlp_of(module));
  }
  for (auto& [module, matrix] : matrices) {
    if (matrix[Role::kGroupIndex] && scattered.contains(mlp_of(module))) matrix.scheme.encoding.scattered = true;
  }
}

}  // namespace

Checkpoint::Checkpoint(const std::filesystem::path& folder, LoadFormat format, std::string_view overrides)
    : folder_(folder), config_(ReadModelConfig(folder, overrides)) {
  if (format != LoadFormat::kDummy) files_.emplace(folder);
  OpenQuantization(overrides);
  try {
    if (files_) OpenModules(ListTargetModules(config_), /*draft_layer=*/false);
  } catch (const Error& error) {
    throw Error("{}: {}", folder.string(), error.what());
  }
  try {
    OpenDraftLayer();
  } catch (const Error& error) {
    draft_obstacle_ = error.what();
  }
  ScatterTogether(matrices_);
  const auto rounded =
      std::ranges::count_if(matrices_, [](const auto& entry) { return entry.second[Role::kCodes]->dtype == "F32"; });
  if (rounded > 0) LogWarning("{} has F32 matrices, {} in all. They are rounded to BF16", folder.string(), rounded);
}

void Checkpoint::RequireDraftLayer() const {
  if (!draft_obstacle_) return;
  throw Error("{} cannot draft with MTP: {}. It can be served without speculative decoding", folder_.string(),
              *draft_obstacle_);
}

Encoding Checkpoint::Format(const Module& module) const {
  const auto stored = matrices_.find(module.name);
  const Scheme scheme = stored != matrices_.end() ? stored->second.scheme : DeclaredScheme(module, quantization_);
  return HeldEncoding(module, scheme.encoding);
}

std::vector<TensorInfo> Checkpoint::Tensors(const Module& module) const {
  if (!module.IsMatrix()) {
    const Tensor* const stored = files_ ? files_->Find(module.name) : nullptr;
    return {stored != nullptr ? TensorInfo(*stored) : DescribeVector(module)};
  }
  const auto stored = matrices_.find(module.name);
  if (stored == matrices_.end()) return ListTensors(module, DeclaredScheme(module, quantization_));
  std::vector<TensorInfo> tensors;
  for (const Tensor* tensor : stored->second.tensors) {
    if (tensor != nullptr) tensors.push_back(*tensor);
  }
  return tensors;
}

size_t Checkpoint::StoredBytes(const Module& module) const {
  size_t bytes = 0;
  for (const TensorInfo& tensor : Tensors(module)) bytes += tensor.Bytes();
  return bytes * module.HeldRows().count / module.rows * module.HeldCols().count / module.cols;
}

CacheScales Checkpoint::CacheScale(int layer) const {
  const auto found = cache_scales_.find(layer);
  return found == cache_scales_.end() ? CacheScales{} : found->second;
}

StoredMatrix Checkpoint::ReadMatrix(const Module& module) const {
  try {
    return ReadStoredMatrix(module, matrices_.at(module.name));
  } catch (const Error& error) {
    throw Error("{}: {}", folder_.string(), error.what());
  }
}

std::vector<float> Checkpoint::ReadVector(const Module& module) const {
  const std::vector<float> whole = files_.value().tensors().at(module.name).ToFloats();
  const auto first = whole.begin() + module.HeldRows().first;
  return {first, first + module.HeldRows().count};
}

void Checkpoint::OpenQuantization(std::string_view overrides) {
  try {
    quantization_ = ReadQuantization(folder_, overrides);
  } catch (const Error& error) {
    if (!files_) throw;
    for (const auto& [name, tensor] : files_->tensors()) {
      if (!tensor.WidensToFloat()) throw Error("cannot load tensor {} ({}): {}", name, tensor.dtype, error.what());
    }
    throw;
  }
}

void Checkpoint::OpenDraftLayer() {
  if (!config_.declares_draft_layer) throw Error("num_nextn_predict_layers in its config.json is 0 or absent");
  if (!files_) return;
  const std::string prefix = DraftPrefix(config_);
  const auto first = files_->tensors().lower_bound(prefix);
  if (first == files_->tensors().end() || !first->first.starts_with(prefix)) {
    throw Error("it has no {}* tensors, which exports made through transformers drop", prefix);
  }
  OpenModules(ListDraftModules(config_), /*draft_layer=*/true);
}

// The files must hold these modules and nothing else, either inside the MTP layer or outside it.
void Checkpoint::OpenModules(const std::vector<Module>& modules, bool draft_layer) {
  const TensorFiles& files = files_.value();
  std::vector<const Tensor*> known;
  for (const Module& module : modules) {
    if (module.IsMatrix()) {
      const MatrixTensors& found = matrices_[module.name] = FindTensors(module, files, quantization_);
      std::ranges::remove_copy(found.tensors, std::back_inserter(known), nullptr);
    } else if (const Tensor* const vector = files.Find(module.name)) {
      CheckTensor(*vector, DescribeVector(module));
      known.push_back(vector);
    } else {
      throw Error("tensor {} is missing", module.name);
    }
  }
  std::ranges::sort(known);
  const std::string draft_prefix = DraftPrefix(config_);
  for (const auto& [name, tensor] : files.tensors()) {
    if (name.starts_with(draft_prefix) != draft_layer || std::ranges::binary_search(known, &tensor)) continue;
    if (!ReadCacheScale(tensor, config_, cache_scales_) && !IsUnused(tensor) && !IsHarmless(name, config_)) {
      throw Error("tensor {} is no part of the model that config.json describes", name);
    }
  }
}

// What a format adds beside a matrix's own tensors: W4AFP8's activation scales, and AutoGPTQ's biases of zero.
bool Checkpoint::IsUnused(const Tensor& tensor) const {
  const auto beside = [&](std::string_view suffix, const char* sibling, Packing packing) {
    if (!tensor.name.ends_with(suffix)) return false;
    const auto matrix = matrices_.find(tensor.name.substr(0, tensor.name.size() - suffix.size()) + sibling);
    return matrix != matrices_.end() && matrix->second.scheme.packing == packing;
  };
  if (beside(".bias", "", Packing::kGptq) && tensor.WidensToFloat()) {
    return std::ranges::all_of(tensor.ToFloats(), [](float value) { return value == 0; });
  }
  return beside("w1.input_scale", "gate_proj", Packing::kW4Afp8) ||
         beside("w2.input_scale", "down_proj", Packing::kW4Afp8) ||
         beside("w3.input_scale", "up_proj", Packing::kW4Afp8);
}

TensorInfo Checkpoint::DescribeVector(const Module& module) const {
  const bool is_float = module.kind == ModuleKind::kRouterBias || config_.float_norms;
  return {module.name, is_float ? "F32" : "BF16", {module.rows}};
}

}  // namespace winnow
