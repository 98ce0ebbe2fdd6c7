#include "checkpoint/edited_checkpoint.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/file.h"
#include "base/numeric.h"
#include "checkpoint/safetensors.h"

namespace winnow::test {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

template <typename T>
void AppendBytes(const T& value, std::string& bytes) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof(T));
}

}  // namespace

std::vector<float> OwnedTensor::Floats() const {
  if (dtype != "F8_E4M3")
    return Tensor{{"", dtype, shape}, reinterpret_cast<const std::byte*>(bytes.data())}.ToFloats();
  std::vector<float> values(bytes.size());
  for (size_t i = 0; i < values.size(); ++i) values[i] = ToFloat(Fp8{static_cast<uint8_t>(bytes[i])});
  return values;
}

void OwnedTensor::Assign(const std::vector<float>& values, std::string_view type) {
  dtype = type;
  bytes.clear();
  if (type == "F32") {
    for (const float value : values) AppendBytes(value, bytes);
  } else {
    for (const float value : values) AppendBytes(ToBf16(value), bytes);
  }
}

void OwnedTensor::Scale(float factor) {
  std::vector<float> values = Floats();
  for (float& value : values) value *= factor;
  Assign(values, std::string(dtype));
}

std::string Serialize(const std::map<std::string, OwnedTensor>& tensors) {
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    header[name] = {{"dtype", tensor.dtype},
                    {"shape", tensor.shape},
                    {"data_offsets", {data.size(), data.size() + tensor.bytes.size()}}};
    data += tensor.bytes;
  }
  std::string text = header.dump();
  if (text.size() % 2 == 0) text += ' ';
  std::string file;
  AppendBytes(uint64_t{text.size()}, file);
  return file + text + data;
}

EditedCheckpoint::EditedCheckpoint(std::string_view config_patch) {
  for (const auto& entry : fs::directory_iterator(kTinyModel)) {
    fs::create_symlink(fs::absolute(entry.path()), path() / entry.path().filename());
  }
  Patch("config.json", config_patch);
}

void EditedCheckpoint::Patch(const fs::path& name, std::string_view patch) const {
  Json json = Json::parse(ReadTextFile(path() / name));
  json.merge_patch(Json::parse(patch));
  Write(name, json.dump());
}

std::map<std::string, OwnedTensor>& EditedCheckpoint::tensors() {
  if (tensors_.empty()) {
    const TensorFiles files(kTinyModel);
    for (const auto& [name, tensor] : files.tensors()) {
      tensors_[name] = {tensor.dtype, tensor.shape, {reinterpret_cast<const char*>(tensor.data), tensor.Bytes()}};
    }
  }
  return tensors_;
}

void EditedCheckpoint::Dequantize(const std::string& module) {
  OwnedTensor& weight = tensors().at(module + ".weight");
  const OwnedTensor scale = tensors().extract(module + ".weight_scale_inv").mapped();
  const std::vector<float> scales = scale.Floats();
  std::vector<float> values = weight.Floats();
  const int64_t cols = weight.shape[1];
  for (int64_t i = 0; i < std::ssize(values); ++i)
    values[i] *= scales[i / cols / 128 * scale.shape[1] + i % cols / 128];
  weight.Assign(values, "BF16");
}

void EditedCheckpoint::WriteTensors(int shards) {
  const fs::path index = "model.safetensors.index.json";
  fs::remove(path() / index);
  if (shards == 1) return Write("model.safetensors", Serialize(tensors()));

  std::map<std::string, std::map<std::string, OwnedTensor>> files;
  Json weight_map;
  for (const auto& [name, tensor] : tensors()) {
    const std::string file = fmt::format("part-{}.safetensors", weight_map.size() % shards);
    files[file][name] = tensor;
    weight_map[name] = file;
  }
  for (const auto& [file, contents] : files) Write(file, Serialize(contents));
  Write(index, Json{{"weight_map", weight_map}}.dump());
}

std::string ErrorOf(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace winnow::test
