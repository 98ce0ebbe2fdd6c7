#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/mapped_file.h"

namespace winnow {

template <typename T>
T LoadUnaligned(const std::byte* bytes, size_t index) {
  T value;
  std::memcpy(&value, bytes + index * sizeof(T), sizeof(T));
  return value;
}

struct TensorInfo {
  std::string name;
  std::string dtype;  // As safetensors spells it: BF16, F8_E4M3...
  std::vector<int64_t> shape;

  size_t Elements() const;
  size_t Bytes() const;  // 0 for a type that we do not know.
  bool WidensToFloat() const { return dtype == "F32" || dtype == "BF16" || dtype == "F16"; }
};

struct Tensor : TensorInfo {
  const std::byte* data = nullptr;  // In a mapped file, at any alignment.

  template <typename T>
  T At(size_t index) const {
    return LoadUnaligned<T>(data, index);
  }

  std::vector<float> ToFloats() const;  // Exact. Only if WidensToFloat().
};

inline constexpr const char* kWeightIndex = "model.safetensors.index.json";
inline constexpr const char* kSingleWeightFile = "model.safetensors";  // Read only if there is no index.

// The files that an index names for the tensors whose names start with `prefix`, each once. Throws Error if one would
// be outside the index's folder.
std::vector<std::string> ListShards(const std::filesystem::path& index, std::string_view prefix = {});

// The tensors of model.safetensors, or of the shards that model.safetensors.index.json lists. The files are mapped, and
// only their headers are read. Throws Error naming the file and what is wrong with it.
class TensorFiles {
 public:
  // Shards that hold no tensor whose name starts with `prefix` are left out.
  explicit TensorFiles(const std::filesystem::path& folder, std::string_view prefix = {});

  const std::map<std::string, Tensor>& tensors() const { return tensors_; }
  const Tensor* Find(const std::string& name) const;
  void RequireUnchanged() const;  // See MappedFile.

 private:
  std::span<const std::byte> Map(const std::filesystem::path& path);
  void OpenShards(const std::filesystem::path& index, std::string_view prefix);

  std::vector<MappedFile> files_;
  std::map<std::string, Tensor> tensors_;
};

}  // namespace winnow
