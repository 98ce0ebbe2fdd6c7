#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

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
  // See ReadConfigJson for `overrides`. The MTP layer's weights, and their formats, may come from a second checkpoint
  // of the same architecture, which need hold nothing else.
  explicit Checkpoint(const std::filesystem::path& folder, LoadFormat format = LoadFormat::kSafetensors,
                      std::string_view overrides = {}, const std::optional<std::filesystem::path>& draft_folder = {});

  const std::filesystem::path& folder() const { return target_.folder; }
  const ModelConfig& config() const { return config_; }
  bool IsDummy() const { return !target_.files; }

  // Throws Error if the MTP layer is absent or unusable. Opening does not, since a checkpoint serves without it.
  void RequireDraftLayer() const;

  // The format of what is held of a matrix. Its tensors decide; where there are none, `quantization_config` does.
  Encoding Format(const Module& module) const;
  // A module's values, then any others. Where there are none, they are typed as in the published checkpoints.
  std::vector<TensorInfo> Tensors(const Module& module) const;
  size_t StoredBytes(const Module& module) const;  // Of what is held.

  bool AllowsQuantizedInputs(const Module& module) const { return SchemeOf(module).quantized_inputs; }
  bool DeclaresActivations(WeightFormat format) const;  // For any module.
  bool DeclaresFp8Cache() const { return target_.quantization.fp8_cache; }

  // The rest are not for dummy weights. Several threads may read at once.
  // Where a matrix lies in the mapped files, whole: its codes, and then its other tensors.
  std::vector<std::span<const std::byte>> Extents(const Module& module) const;
  // These give what is held.
  StoredMatrix ReadMatrix(const Module& module) const;
  std::vector<float> ReadVector(const Module& module) const;
  // For after the last read. Throws Error if a file has been written since it was opened.
  void RequireUnchanged() const;

 private:
  struct Source {
    // Only the shards with a tensor whose name starts with `prefix` need be there.
    Source(std::filesystem::path its_folder, LoadFormat format, std::string_view overrides, std::string_view prefix);

    std::filesystem::path folder;
    std::optional<TensorFiles> files;
    Quantization quantization;
  };

  const Source& DraftSource() const { return draft_ ? *draft_ : target_; }
  const Source& SourceOf(const Module& module) const;
  Scheme SchemeOf(const Module& module) const;
  void OpenDraftLayer();
  void OpenModules(const std::vector<Module>& modules, bool draft_layer);
  bool IsUnused(const Tensor& tensor) const;
  TensorInfo DescribeVector(const Module& module) const;

  ModelConfig config_;
  std::string draft_prefix_;
  Source target_;
  std::optional<Source> draft_;
  std::unordered_map<std::string, MatrixTensors> matrices_;  // By module. They point into the sources' files.
  std::optional<std::string> draft_obstacle_;
};

}  // namespace winnow
