#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <iterator>
#include <string_view>
#include <tuple>
#include <unordered_set>
#include <utility>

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

Checkpoint::Source::Source(std::filesystem::path its_folder, LoadFormat format, std::string_view overrides,
                           std::string_view prefix)
    : folder(std::move(its_folder)) {
  if (format != LoadFormat::kDummy) files.emplace(folder, prefix);
  try {
    quantization = ReadQuantization(folder, overrides);
  } catch (const Error& error) {
    if (!files) throw;
    for (const auto& [name, tensor] : files->tensors()) {
      if (!tensor.WidensToFloat()) throw Error("cannot load tensor {} ({}): {}", name, tensor.dtype, error.what());
    }
    throw;
  }
}

Checkpoint::Checkpoint(const std::filesystem::path& folder, LoadFormat format, std::string_view overrides,
                       const std::optional<std::filesystem::path>& draft_folder)
    : config_(ReadModelConfig(folder, overrides)),
      draft_prefix_(DraftPrefix(config_)),
      target_(folder, format, overrides, /*prefix=*/"") {
  if (draft_folder) draft_.emplace(*draft_folder, format, /*overrides=*/"", draft_prefix_);
  try {
    if (!IsDummy()) OpenModules(ListTargetModules(config_), /*draft_layer=*/false);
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

void Checkpoint::RequireUnchanged() const {
  for (const Source* source : {&target_, &DraftSource()}) {
    if (source->files) source->files->RequireUnchanged();
  }
}

void Checkpoint::RequireDraftLayer() const {
  if (!draft_obstacle_) return;
  throw Error(
      "{} cannot draft with MTP: {}. Serve without speculative decoding, or set \"model\" in --speculative-config to "
      "a checkpoint that has the layer",
      DraftSource().folder.string(), *draft_obstacle_);
}

Encoding Checkpoint::Format(const Module& module) const { return HeldEncoding(module, SchemeOf(module).encoding); }

bool Checkpoint::DeclaresActivations(WeightFormat format) const {
  return target_.quantization.DeclaresActivations(format) || DraftSource().quantization.DeclaresActivations(format);
}

std::vector<TensorInfo> Checkpoint::Tensors(const Module& module) const {
  if (!module.IsMatrix()) {
    const std::optional<TensorFiles>& files = SourceOf(module).files;
    const Tensor* const stored = files ? files->Find(module.name) : nullptr;
    return {stored != nullptr ? TensorInfo(*stored) : DescribeVector(module)};
  }
  const auto stored = matrices_.find(module.name);
  if (stored == matrices_.end()) return ListTensors(module, SchemeOf(module));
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

std::vector<std::span<const std::byte>> Checkpoint::Extents(const Module& module) const {
  std::vector<std::span<const std::byte>> extents;
  for (const Tensor* tensor : matrices_.at(module.name).tensors) {
    if (tensor != nullptr) extents.emplace_back(tensor->data, tensor->Bytes());
  }
  return extents;
}

StoredMatrix Checkpoint::ReadMatrix(const Module& module) const {
  try {
    return ReadStoredMatrix(module, matrices_.at(module.name));
  } catch (const Error& error) {
    throw Error("{}: {}", SourceOf(module).folder.string(), error.what());
  }
}

std::vector<float> Checkpoint::ReadVector(const Module& module) const {
  const std::vector<float> whole = SourceOf(module).files.value().tensors().at(module.name).ToFloats();
  const auto first = whole.begin() + ptrdiff_t{module.HeldRows().first} * module.cols;
  return {first, first + ptrdiff_t{module.HeldRows().count} * module.cols};
}

const Checkpoint::Source& Checkpoint::SourceOf(const Module& module) const {
  return module.name.starts_with(draft_prefix_) ? DraftSource() : target_;
}

Scheme Checkpoint::SchemeOf(const Module& module) const {
  const auto stored = matrices_.find(module.name);
  return stored != matrices_.end() ? stored->second.scheme : DeclaredScheme(module, SourceOf(module).quantization);
}

void Checkpoint::OpenDraftLayer() {
  const ModelConfig theirs = draft_ ? ReadModelConfig(draft_->folder) : config_;
  if (!theirs.declares_draft_layer) throw Error("num_nextn_predict_layers in its config.json is 0 or absent");
  const auto outline = [](const ModelConfig& config) {
    return std::tie(config.vocabulary, config.hidden, config.heads, config.gqa, config.experts, config.draft);
  };
  if (outline(theirs) != outline(config_)) {
    throw Error("its config.json describes another architecture than that of {}", target_.folder.string());
  }
  if (IsDummy()) return;
  const auto& tensors = DraftSource().files.value().tensors();
  const auto first = tensors.lower_bound(draft_prefix_);
  if (first == tensors.end() || !first->first.starts_with(draft_prefix_)) {
    throw Error("it has no {}* tensors, which exports made through transformers drop", draft_prefix_);
  }
  OpenModules(ListDraftModules(config_), /*draft_layer=*/true);
}

// The files must hold these modules and nothing else, either inside the MTP layer or outside it.
void Checkpoint::OpenModules(const std::vector<Module>& modules, bool draft_layer) {
  const Source& source = draft_layer ? DraftSource() : target_;
  const TensorFiles& files = source.files.value();
  std::vector<const Tensor*> known;
  for (const Module& module : modules) {
    if (module.IsMatrix()) {
      const MatrixTensors& found = matrices_[module.name] = FindTensors(module, files, source.quantization);
      std::ranges::remove_copy(found.tensors, std::back_inserter(known), nullptr);
    } else if (const Tensor* const vector = files.Find(module.name)) {
      CheckTensor(*vector, DescribeVector(module));
      known.push_back(vector);
    } else {
      throw Error("tensor {} is missing", module.name);
    }
  }
  std::ranges::sort(known);
  for (const auto& [name, tensor] : files.tensors()) {
    if (name.starts_with(draft_prefix_) != draft_layer || std::ranges::binary_search(known, &tensor)) continue;
    if (!IsUnused(tensor) && !IsHarmless(name, config_)) {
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
  TensorInfo info{module.name, is_float ? "F32" : "BF16", {module.rows}};
  if (module.cols > 1) info.shape.push_back(module.cols);
  return info;
}

}  // namespace winnow
