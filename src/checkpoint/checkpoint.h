#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/host_matrix.h"
#include "checkpoint/modules.h"

namespace winnow {

class TensorFiles;

enum class LoadFormat : uint8_t {
  kSafetensors,
  kDummy,  // Needs only config.json. The model makes up random weights.
};

// A matrix in a mapped file, with whatever had to be converted to read it. It must not outlive its Checkpoint.
struct StoredMatrix {
  HostMatrix view;
  std::vector<float> scales;
};

// A Hugging Face model folder. Opening it reads the config and checks every tensor's header against it, but reads no
// weight. Throws Error naming the file, key or tensor at fault.
class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& folder, LoadFormat format = LoadFormat::kSafetensors);
  ~Checkpoint();

  const std::filesystem::path& folder() const { return folder_; }
  const ModelConfig& config() const { return config_; }
  bool IsDummy() const { return files_ == nullptr; }
  bool HasDraftLayer() const { return has_draft_layer_; }

  // A matrix's format. Its tensors decide; for dummy weights, `quantization_config` does.
  WeightFormat Format(const Module& module) const;
  // A module's size in the files, scales included.
  size_t StoredBytes(const Module& module) const;

  // Not for dummy weights.
  StoredMatrix ReadMatrix(const Module& module) const;
  std::vector<float> ReadVector(const Module& module) const;

 private:
  std::filesystem::path folder_;
  ModelConfig config_;
  std::unique_ptr<TensorFiles> files_;
  bool has_draft_layer_ = false;
};

}  // namespace winnow
