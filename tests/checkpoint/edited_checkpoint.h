#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "support/files.h"

namespace winnow::test {

struct OwnedTensor {
  std::string dtype;
  std::vector<int64_t> shape;
  std::string bytes;

  std::vector<float> Floats() const;                                     // Of F32, BF16 or F8_E4M3.
  void Assign(const std::vector<float>& values, std::string_view type);  // As F32 or BF16.
  void Scale(float factor);                                              // Of those two.
};

// The contents of a safetensors file, whose data starts at an odd offset.
std::string Serialize(const std::map<std::string, OwnedTensor>& tensors);

// The tiny model in a temporary folder, to be changed. It starts as links to the original's files.
class EditedCheckpoint {
 public:
  // `config_patch` is a JSON merge patch: null removes a key.
  explicit EditedCheckpoint(std::string_view config_patch = "{}");

  const std::filesystem::path& path() const { return folder_.path(); }
  void Write(const std::filesystem::path& name, std::string_view contents) const { folder_.Write(name, contents); }
  void Patch(const std::filesystem::path& name, std::string_view patch) const;

  // Changes take effect with WriteTensors.
  std::map<std::string, OwnedTensor>& tensors();
  // Replaces a module's FP8 codes and scales with their products, as BF16.
  void Dequantize(const std::string& module);
  // With one shard, as model.safetensors. Otherwise tensors are dealt out in turn, which parts weights from scales.
  void WriteTensors(int shards = 1);

 private:
  TempFolder folder_;
  std::map<std::string, OwnedTensor> tensors_;
};

// The message of the Error that `action` throws.
std::string ErrorOf(const std::function<void()>& action);

}  // namespace winnow::test
