#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/host_matrix.h"
#include "checkpoint/modules.h"
#include "checkpoint/safetensors.h"

namespace winnow {

enum class LoadFormat : uint8_t {
  kSafetensors,
  kDummy,  // Needs only config.json. The model makes up random weights.
};

// A matrix in a mapped file, with whatever had to be converted to read it. It must not outlive its Checkpoint.
struct StoredMatrix {
  HostMatrix view;
  std::shared_ptr<const std::vector<float>> scales;
};

// What a layer's keys and values are divided by in an FP8 cache. A latent cache uses the key's.
struct CacheScales {
  float key = 1;
  float value = 1;
};

// A Hugging Face model folder. Opening it reads the config and checks every tensor's header against it, but reads no
// weight. Throws Error naming the file, key or tensor at fault.
class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& folder, LoadFormat format = LoadFormat::kSafetensors);

  const std::filesystem::path& folder() const { return folder_; }
  const ModelConfig& config() const { return config_; }
  bool IsDummy() const { return !files_; }

  // Throws Error if the MTP layer is absent or unusable. Opening does not, since a checkpoint serves without it.
  void RequireDraftLayer() const;

  // A matrix's format. Its tensors decide; for dummy weights, `quantization_config` does.
  Encoding Format(const Module& module) const;
  // A module's values, then its scales if it has any. With dummy weights, they are typed as in the official releases.
  std::vector<TensorInfo> Tensors(const Module& module) const;
  size_t StoredBytes(const Module& module) const;

  bool DeclaresFp8Cache() const { return false; }
  CacheScales CacheScale(int /*layer*/) const { return {}; }

  // Not for dummy weights. Several threads may read at once.
  StoredMatrix ReadMatrix(const Module& module) const;
  std::vector<float> ReadVector(const Module& module) const;

 private:
  std::vector<TensorInfo> ExpectedTensors(const Module& module) const;
  void CheckTensors(const std::vector<Module>& modules, bool draft_layer) const;

  std::filesystem::path folder_;
  ModelConfig config_;
  std::optional<TensorFiles> files_;
};

}  // namespace winnow
