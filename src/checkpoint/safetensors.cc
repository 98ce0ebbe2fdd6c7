#include "checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <future>
#include <set>
#include <string_view>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "base/numeric.h"

namespace winnow {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr double kMaxElements = 0x1p48;
constexpr size_t kParsingThreads = 8;

Error CutShort(const fs::path& path, size_t size, uint64_t needed) {
  return Error("{} is cut short: it has {} bytes and needs at least {}; download it again", path.string(), size,
               needed);
}

// A file is the header's length in 8 bytes, the header, then the data from whose start the header counts offsets.
std::vector<Tensor> ReadHeader(std::span<const std::byte> file, const fs::path& path) {
  const std::string_view text(reinterpret_cast<const char*>(file.data()), file.size());
  RefuseLfsPointer(text, path);
  if (file.size() < sizeof(uint64_t)) throw CutShort(path, file.size(), sizeof(uint64_t));
  const auto header_bytes = LoadUnaligned<uint64_t>(file.data(), 0);
  if (header_bytes > kMaxHeaderBytes) throw Error("{} is not a safetensors file", path.string());
  const size_t data_start = sizeof(uint64_t) + header_bytes;
  if (data_start > file.size()) throw CutShort(path, file.size(), data_start);

  const JsonObject header =
      JsonObject::Parse(text.substr(sizeof(uint64_t), header_bytes), "the header of " + path.string());
  std::vector<Tensor> tensors;
  for (const std::string& name : header.Keys()) {
    if (name == "__metadata__") continue;
    const auto entry = header.Get<JsonObject>(name);
    TensorInfo info{name, entry.Get<std::string>("dtype"), entry.Get<std::vector<int64_t>>("shape")};
    double elements = 1;
    for (const int64_t side : info.shape) {
      elements *= static_cast<double>(side);
      if (side < 0 || elements > kMaxElements) throw entry.Refusal("shape", "no tensor has that shape");
    }
    const auto offsets = entry.Get<std::vector<int64_t>>("data_offsets");
    if (offsets.size() != 2 || offsets[0] < 0 || offsets[0] > offsets[1]) {
      throw entry.Refusal("data_offsets", "it must be a start and an end");
    }
    if (info.Bytes() != 0 && std::cmp_not_equal(info.Bytes(), offsets[1] - offsets[0])) {
      throw entry.Refusal("data_offsets", fmt::format("its type and shape take {} bytes", info.Bytes()));
    }
    if (data_start + offsets[1] > file.size()) throw CutShort(path, file.size(), data_start + offsets[1]);
    tensors.push_back({std::move(info), file.data() + data_start + offsets[0]});
  }
  return tensors;
}

JsonObject ReadWeightMap(const fs::path& index) { return JsonObject::Read(index).Get<JsonObject>("weight_map"); }

std::set<std::string> ShardsOf(const JsonObject& weight_map, std::string_view prefix) {
  std::set<std::string> shards;
  for (const std::string& name : weight_map.Keys()) {
    if (!name.starts_with(prefix)) continue;
    const auto [shard, added] = shards.insert(weight_map.Get<std::string>(name));
    if (added && !StaysInFolder(*shard)) throw weight_map.Refusal(name, "a shard must be inside the model's folder");
  }
  return shards;
}

}  // namespace

size_t TensorInfo::Elements() const {
  size_t elements = 1;
  for (const int64_t side : shape) elements *= side;
  return elements;
}

size_t TensorInfo::Bytes() const {
  static constexpr std::pair<std::string_view, size_t> kSizes[] = {{"F8_E4M3", 1}, {"U8", 1},  {"I8", 1},  {"BF16", 2},
                                                                   {"F16", 2},     {"F32", 4}, {"I32", 4}, {"I64", 8}};
  for (const auto& [type, size] : kSizes) {
    if (dtype == type) return Elements() * size;
  }
  return 0;
}

std::vector<float> Tensor::ToFloats() const {
  WINNOW_CHECK(WidensToFloat());
  std::vector<float> values(Elements());
  if (dtype == "F32") {
    for (size_t i = 0; i < values.size(); ++i) values[i] = LoadUnaligned<float>(data, i);
  } else if (dtype == "BF16") {
    for (size_t i = 0; i < values.size(); ++i) values[i] = ToFloat(LoadUnaligned<Bf16>(data, i));
  } else {
    for (size_t i = 0; i < values.size(); ++i) values[i] = ToFloat(LoadUnaligned<F16>(data, i));
  }
  return values;
}

std::vector<std::string> ListShards(const fs::path& index, std::string_view prefix) {
  const std::set<std::string> shards = ShardsOf(ReadWeightMap(index), prefix);
  return {shards.begin(), shards.end()};
}

TensorFiles::TensorFiles(const fs::path& folder, std::string_view prefix) {
  if (const fs::path index = folder / kWeightIndex; exists(index)) {
    OpenShards(index, prefix);
  } else if (const fs::path single = folder / kSingleWeightFile; exists(single)) {
    for (const Tensor& tensor : ReadHeader(Map(single), single)) tensors_.emplace(tensor.name, tensor);
  } else {
    throw Error(
        "{} has neither model.safetensors nor model.safetensors.index.json; --load-format dummy needs no weights",
        folder.string());
  }
}

const Tensor* TensorFiles::Find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

// Headers may list a quarter of a million tensors, so several are parsed at once.
void TensorFiles::OpenShards(const fs::path& index, std::string_view prefix) {
  const JsonObject weight_map = ReadWeightMap(index);
  std::deque<std::future<std::vector<Tensor>>> parsing;
  const auto take_oldest = [&] {
    for (Tensor& tensor : parsing.front().get()) tensors_.try_emplace(tensor.name, std::move(tensor));
    parsing.pop_front();
  };
  for (const std::string& shard : ShardsOf(weight_map, prefix)) {
    if (parsing.size() == kParsingThreads) take_oldest();
    const fs::path path = index.parent_path() / shard;
    parsing.push_back(std::async(std::launch::async, [&weight_map, shard, path, file = Map(path)] {
      std::vector<Tensor> tensors = ReadHeader(file, path);
      // Where several shards hold a tensor, the index says which copy counts.
      std::erase_if(tensors, [&](const Tensor& tensor) {
        return weight_map.Find<std::string>(tensor.name).value_or(shard) != shard;
      });
      return tensors;
    }));
  }
  while (!parsing.empty()) take_oldest();

  auto tensor = tensors_.begin();
  for (const std::string& name : weight_map.Keys()) {  // Both are sorted.
    if (!name.starts_with(prefix)) continue;
    while (tensor != tensors_.end() && tensor->first < name) ++tensor;
    if (tensor == tensors_.end() || tensor->first != name)
      throw weight_map.Refusal(name, "that shard has no such tensor");
  }
}

std::span<const std::byte> TensorFiles::Map(const fs::path& path) { return files_.emplace_back(path).bytes(); }

void TensorFiles::RequireUnchanged() const { std::ranges::for_each(files_, &MappedFile::RequireUnchanged); }

}  // namespace winnow
