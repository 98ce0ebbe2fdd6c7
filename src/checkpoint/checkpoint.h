#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "checkpoint/cache_scales.h"
#include "checkpoint/config.h"
#include "checkpoint/layout.h"
#include "checkpoint/modules.h"
#include "checkpoint/quantization.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/stored_matrix.h"

namespace winnow {

enum class LoadFormat : uint8_t {
  kSafetensors,
  kDummy,  // Needs only config.json. The model makes up random weights.
};

// A Hugging Face model folder. Opening it reads the config and checks every tensor's header against it, but reads no
// weight. Throws Error naming the file, key or tensor at fault.
class Checkpoint {
 public:
  // See ReadConfigJson for `overrides`.
  explicit Checkpoint(const std::filesystem::path& folder, LoadFormat format = LoadFormat::kSafetensors,
                      std::string_view overrides = {});

  const std::filesystem::path& folder() const { return folder_; }
  const ModelConfig& config() const { return config_; }
  bool IsDummy() const { return !files_; }

  // Throws Error if the MTP layer is absent or unusable. Opening does not, since a checkpoint serves without it.
  void RequireDraftLayer() const;

  // The format of what is held of a matrix. Its tensors decide; where there are none, `quantization_config` does.
  Encoding Format(const Module& module) const;
  // A module's values, then any others. Where there are none, they are typed as in the published checkpoints.
  std::vector<TensorInfo> Tensors(const Module& module) const;
  size_t StoredBytes(const Module& module) const;  // Of what is held.

  bool DeclaresFp4Weights() const {
    return quantization_.FindScheme(Packing::kModelOptFp4) != nullptr ||
           quantization_.FindScheme(Packing::kCompressedFp4) != nullptr;
  }
  bool DeclaresFp8Cache() const { return quantization_.fp8_cache; }
  CacheScales CacheScale(int layer) const;

  // These give what is held, and are not for dummy weights. Several threads may read at once.
  StoredMatrix ReadMatrix(const Module& module) const;
  std::vector<float> ReadVector(const Module& module) const;

 private:
  void OpenQuantization(std::string_view overrides);
  void OpenDraftLayer();
  void OpenModules(const std::vector<Module>& modules, bool draft_layer);
  bool IsUnused(const Tensor& tensor) const;
  TensorInfo DescribeVector(const Module& module) const;

  std::filesystem::path folder_;
  ModelConfig config_;
  Quantization quantization_;
  std::optional<TensorFiles> files_;
  std::unordered_map<std::string, MatrixTensors> matrices_;  // By module. They point into `files_`.
  std::map<int, CacheScales> cache_scales_;
  std::optional<std::string> draft_obstacle_;
};

}  // namespace winnow
