#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/random.h"
#include "checkpoint/edited_checkpoint.h"
#include "checkpoint/stored_matrix.h"
#include "checkpoint/transpose.h"

namespace winnow::test {
namespace {

using Json = nlohmann::json;
using testing::HasSubstr;

const std::filesystem::path kSamples = "tests/data/library-samples";
constexpr int kRows = 32;
constexpr int kCols = 96;

const Json& SampleConfigs() {
  static const Json configs = Json::parse(ReadTextFile(kSamples / "configs.json"));
  return configs;
}

template <typename T>
std::string BytesOf(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

// A matrix that a format's own library packed, to be changed and then read as the module `m`, from an odd offset.
class Sample {
 public:
  explicit Sample(const std::string& name) : config(SampleConfigs().at(name).at("quantization_config")) {
    static const TensorFiles files(kSamples);
    for (const auto& [full_name, tensor] : files.tensors()) {
      if (!full_name.starts_with(name + ".")) continue;
      tensors["m" + full_name.substr(name.size())] = {
          tensor.dtype, tensor.shape, {reinterpret_cast<const char*>(tensor.data), tensor.Bytes()}};
    }
    values = tensors.at("m.values").Floats();
  }

  const MatrixTensors& Open() {
    folder_.Write("config.json", Json{{"quantization_config", config}}.dump());
    folder_.Write(kSingleWeightFile, Serialize(tensors));
    return found_ = FindTensors(module, files_.emplace(folder_.path()), ReadQuantization(folder_.path()));
  }

  const HostMatrix& Read() { return (stored_ = ReadStoredMatrix(module, Open())).view; }
  const MatrixTensors& found() const { return found_; }

  std::string OpenError() {
    return ErrorOf([&] { Open(); });
  }
  std::string ReadError() {
    return ErrorOf([&] { Read(); });
  }

  // Integers' products are exact in FP32. NVFP4's three factors round according to their order.
  int CountWrongValues() {
    const HostMatrix& matrix = Read();
    const float tolerance = matrix.encoding.format == WeightFormat::kFp4 ? 0x1p-22F : 0;
    int wrong = 0;
    const Range rows = module.HeldRows();
    const Range cols = module.HeldCols();
    EXPECT_EQ(std::pair(matrix.rows, matrix.cols), std::pair(rows.count, cols.count));
    for (int i = 0; i < rows.count * cols.count; ++i) {
      const float value = values[(rows.first + i / cols.count) * kCols + cols.first + i % cols.count];
      wrong += !(std::abs(matrix.Value(i / cols.count, i % cols.count) - value) <= tolerance * std::abs(value));
      wrong += matrix.encoding.IsQuantized() &&
               matrix.Group(i % cols.count) >= CeilDiv(cols.count, matrix.encoding.group_cols);
    }
    return wrong;
  }

  Module module{"m", ModuleKind::kLinear, kRows, kCols};
  Json config;
  std::map<std::string, OwnedTensor> tensors;
  std::vector<float> values;  // As the library reads them.

 private:
  TempFolder folder_;
  std::optional<TensorFiles> files_;
  MatrixTensors found_;
  StoredMatrix stored_;
};

TEST(Formats, ReadAsTheirOwnLibrariesDo) {
  ASSERT_EQ(SampleConfigs().size(), 28);
  for (const auto& entry : SampleConfigs().items()) EXPECT_EQ(Sample(entry.key()).CountWrongValues(), 0) << entry.key();
}

// The samples are small, so these start at multiples of 8, and most of them inside a group.
TEST(Formats, ReadInSlices) {
  for (const auto& entry : SampleConfigs().items()) {
    Sample sample(entry.key());
    for (const std::optional<Range> rows : {std::optional<Range>(), {Range{8, 16}}}) {
      for (const std::optional<Range> cols :
           {std::optional<Range>(), {Range{0, 48}}, {Range{40, 56}}, {Range{64, 8}}}) {
        sample.module.row_slice = rows;
        sample.module.col_slice = cols;
        EXPECT_EQ(sample.CountWrongValues(), 0) << entry.key() << " from row " << sample.module.HeldRows().first
                                                << ", column " << sample.module.HeldCols().first;
      }
    }
  }
}

TEST(Formats, ConfigsAloneListTheLibrariesTensors) {
  for (const auto& entry : SampleConfigs().items()) {
    Sample sample(entry.key());
    const TempFolder folder;
    folder.Write("config.json", entry.value().dump());
    const Scheme declared = DeclaredScheme(sample.module, ReadQuantization(folder.path()));
    Encoding actual = sample.Open().scheme.encoding;
    actual.scale_type = declared.encoding.scale_type;  // No config gives it.
    EXPECT_EQ(declared.encoding, actual) << entry.key();
    for (const TensorInfo& tensor : ListTensors(sample.module, declared)) {
      if (tensor.name.ends_with("input_scale")) continue;  // The samples have no activations.
      ASSERT_TRUE(sample.tensors.contains(tensor.name)) << entry.key() << ' ' << tensor.name;
    }
  }
}

// As when an MTP layer is grafted on from another export. GPTQ's convention and FP8's blocks need the config.
TEST(Formats, TensorsAloneSayWhatTheConfigLeavesOut) {
  for (const auto& entry : SampleConfigs().items()) {
    Sample sample(entry.key());
    const Scheme scheme = sample.Open().scheme;
    sample.config = {{"quant_method", "fp8"}, {"weight_block_size", {128, 128}}};
    if (scheme.packing == Packing::kGptq && scheme.encoding.zero_points) {
      EXPECT_THAT(sample.ReadError(), HasSubstr("m.qzeros has zero points other than"));
    } else if (entry.key() == "compressed-fp8-block") {
      EXPECT_THAT(sample.OpenError(), HasSubstr("m.weight_scale has shape [2, 3]"));
    } else {
      EXPECT_EQ(sample.CountWrongValues(), 0) << entry.key();
    }
  }
}

TEST(Formats, TakeNoMoreMemoryOrWorkThanTheyNeed) {
  const Encoding int4{.format = WeightFormat::kInt4, .scale_type = ScaleType::kF16, .group_cols = 32};
  EXPECT_EQ(Sample("auto-gptq-int4-symmetric").Open().scheme.encoding, int4);
  EXPECT_EQ(Sample("auto-round-awq").Open().scheme.encoding, int4);
  for (const char* name : {"compressed-int4-symmetric", "compressed-nvfp4", "modelopt-nvfp4", "compressed-fp8-block"}) {
    Sample sample(name);
    const HostMatrix& matrix = sample.Read();
    EXPECT_EQ(matrix.codes, sample.found()[Role::kCodes]->data) << name;
    EXPECT_EQ(matrix.scales, sample.found()[Role::kScales]->data) << name;
  }
}

TEST(Formats, AGroupIndexScattersOnlyIfItSaysSomething) {
  std::vector<int32_t> groups(kCols);
  for (int col = 0; col < kCols; ++col) groups[col] = col / 32;
  for (const auto& [name, index] : {std::pair{"compressed-actorder", "m.weight_g_idx"}, {"gptq-actorder", "m.g_idx"}}) {
    Sample sample(name);
    const auto scattered_with = [&, index = index](int col, int32_t group) {
      std::vector<int32_t> edited = groups;
      edited[col] = group;
      sample.tensors.at(index).bytes = BytesOf(edited);
      return sample.Read().encoding.scattered;
    };
    EXPECT_FALSE(scattered_with(0, 0));
    EXPECT_TRUE(scattered_with(kCols - 1, 1));
    EXPECT_TRUE(scattered_with(31, 1));
    EXPECT_FALSE(scattered_with(40, -1));
    EXPECT_THAT(ErrorOf([&] { scattered_with(40, 3); }), HasSubstr(index + std::string(" names group 3")));
  }
}

// GPTQModel subtracts 0x11111111 from each word of zero points.
TEST(Formats, ClassicGptqKeepsAZeroPointOfZero) {
  Sample sample("auto-gptq-int4-asymmetric");
  sample.tensors.at("m.qzeros").bytes = BytesOf(std::vector<uint32_t>(3 * kRows / 8, 0xF0081F05 - 0x11111111));
  const HostMatrix& matrix = sample.Read();
  const int expected[] = {5, 0, 15, 1, 8, 0, 0, 15};
  for (int row = 0; row < kRows; ++row) EXPECT_EQ(matrix.ZeroPoint(row, 2), expected[row % 8]) << row;
}

TEST(Formats, SymmetricGptqMayMislabelItsConvention) {
  Sample sample("auto-gptq-int4-symmetric");
  sample.config["packing_format"] = "auto_round";
  EXPECT_EQ(sample.CountWrongValues(), 0);
}

// No library that installs without a GPU writes it.
TEST(Formats, W4Afp8IsTwosComplement) {
  Sample sample("awq");
  sample.config = {{"quant_method", "w4afp8"}};
  sample.module = {"mlp.experts.0.up_proj", ModuleKind::kLinear, 2, 256};
  sample.tensors["mlp.experts.0.up_proj.weight"] = {"I8", {2, 128}, "\x78\xF1" + std::string(254, '\x2E')};
  OwnedTensor& scales = sample.tensors["mlp.experts.0.up_proj.weight_scale_inv"] = {"", {2, 2}, ""};
  scales.Assign({1, 2, 3, 0.5}, "BF16");
  const HostMatrix& matrix = sample.Read();
  std::vector<float> values;
  for (const int i : {0, 1, 2, 3, 128, 257, 510}) values.push_back(matrix.Value(i / 256, i % 256));
  EXPECT_THAT(values, testing::ElementsAre(-8, 7, 1, -1, -4, 6, -1));
}

TEST(Formats, F16IsKeptAndF32IsRoundedToBf16) {
  Sample sample("awq");
  sample.module = {"plain", ModuleKind::kPlain, 1, 2};
  sample.tensors["plain.weight"] = {"F16", {1, 2}, {"\x01\x3C\x00\xC0", 4}};
  EXPECT_EQ(sample.Read().Value(0, 0), 0x1.004p0F);
  sample.tensors["plain.weight"].Assign({1, 0x1.018p0F}, "F32");
  EXPECT_EQ(sample.Read().Value(0, 1), 0x1.02p0F);
}

TEST(Formats, RefuseTensorsThatContradictTheConfig) {
  const auto error = [](const char* name, const char* patch) {
    Sample sample(name);
    const bool grouped = sample.config.contains("config_groups");
    (grouped ? sample.config["config_groups"]["group_0"]["weights"] : sample.config).merge_patch(Json::parse(patch));
    return sample.OpenError();
  };
  EXPECT_THAT(error("compressed-int4-symmetric", R"({"num_bits": 8})"),
              HasSubstr("m.weight_packed has shape [32, 12], but config.json implies [32, 24]"));
  EXPECT_THAT(error("compressed-int4-symmetric", R"({"group_size": 16})"), HasSubstr("m.weight_scale has shape"));
  EXPECT_THAT(error("compressed-int4-symmetric", R"({"symmetric": false})"),
              HasSubstr("m.weight_zero_point is missing"));
  EXPECT_THAT(error("compressed-int4-asymmetric", R"({"symmetric": true})"), HasSubstr("m.weight_zero_point holds"));
  EXPECT_THAT(error("auto-gptq-int8-symmetric", R"({"bits": 4})"), HasSubstr("m.qweight has shape"));
  EXPECT_THAT(error("awq", R"({"group_size": -1})"), HasSubstr("m.scales has shape"));
}

TEST(Formats, RefuseWhatOnlyLooksLikeThem) {
  const auto error = [](const char* name, const std::function<void(Sample&)>& edit) {
    Sample sample(name);
    edit(sample);
    return sample.ReadError();
  };
  EXPECT_THAT(error("modelopt-nvfp4", [](Sample& s) { s.tensors.at("m.weight").shape = {kRows / 2, kCols}; }),
              HasSubstr("m.weight has shape [16, 96]"));  // ModelOpt's int4.
  EXPECT_THAT(error("compressed-nvfp4", [](Sample& s) { s.tensors.at("m.weight_scale").dtype = "U8"; }),
              HasSubstr("m.weight_scale has shape [32, 6]"));  // MXFP4's scales, but in groups of 16.
  EXPECT_THAT(error("compressed-nvfp4", [](Sample& s) { s.tensors.at("m.weight_scale").dtype = "I8"; }),
              HasSubstr("m.weight_scale is I8; it must be F8_E4M3"));
  Sample mxfp4("quark-mxfp4");
  mxfp4.tensors.at("m.weight_scale").bytes.back() = '\xFF';
  EXPECT_THAT(mxfp4.ReadError(), HasSubstr("m.weight_scale has a scale that is NaN"));
  EXPECT_THAT(error("compressed-fp8-block", [](Sample& s) { s.tensors.at("m.weight").dtype = "F8_E5M2"; }),
              HasSubstr("m.weight is F8_E5M2"));
  EXPECT_THAT(error("modelopt-nvfp4", [](Sample& s) { s.tensors.erase("m.weight_scale_2"); }),
              HasSubstr("m.weight_scale_2 is missing"));
  EXPECT_THAT(error("awq", [](Sample& s) { s.tensors.erase("m.qweight"); }), HasSubstr("m.qweight is missing"));
  EXPECT_THAT(error("awq", [](Sample& s) { s.module.kind = ModuleKind::kPlain; }),
              HasSubstr("m.qweight is I32, but only attention and MLP projections"));

  EXPECT_THAT(error("modelopt-nvfp4", [](Sample& s) { s.tensors.at("m.weight_scale").bytes.back() = '\xB8'; }),
              HasSubstr("m.weight_scale has a negative scale"));
  EXPECT_THAT(error("compressed-nvfp4", [](Sample& s) { s.tensors.at("m.weight_global_scale").Assign({0}, "F32"); }),
              HasSubstr("m.weight_global_scale is 0"));
  EXPECT_THAT(error("auto-gptq-int4-symmetric", [](Sample& s) { s.tensors.at("m.qzeros").bytes.back() = '\x67'; }),
              HasSubstr("m.qzeros has zero points other than 8"));
  EXPECT_THAT(error("gptq-actorder", [](Sample& s) { s.config["desc_act"] = false; }),
              HasSubstr("m.g_idx reorders the groups"));
}

std::vector<std::byte> RandomBytes(size_t count) {
  std::vector<std::byte> bytes(count);
  for (size_t i = 0; i < count; ++i) bytes[i] = static_cast<std::byte>(DeriveKey(1, i));
  return bytes;
}

TEST(Transpose, CoversWholeAndRaggedTiles) {
  constexpr int kHeight = 131;
  constexpr int kWidth = 70;
  for (const int size : {2, 4}) {
    const std::vector<std::byte> in = RandomBytes(kHeight * kWidth * size);
    std::vector<std::byte> out(in.size());
    Transpose({in.data(), kHeight, kWidth, kWidth}, size, out.data());
    for (int i = 0; i < kHeight * kWidth; ++i) {
      ASSERT_EQ(std::memcmp(&in[i * size], &out[(i % kWidth * kHeight + i / kWidth) * size], size), 0) << i;
    }
  }
}

TEST(Transpose, UndoesAwqsShuffle) {
  constexpr int kInputs = 536;
  constexpr int kOutputs = 152;
  const std::vector<std::byte> in = RandomBytes(kInputs * kOutputs / 2);
  std::vector<std::byte> out(in.size());
  TransposeAwq({in.data(), kInputs, kOutputs, kOutputs}, out.data());
  const auto nibble = [](const auto& bytes, int index) {
    return static_cast<int>(bytes[index / 2]) >> index % 2 * 4 & 15;
  };
  for (int k = 0; k < kInputs; ++k) {
    for (int n = 0; n < kOutputs; ++n) {
      ASSERT_EQ(nibble(out, n * kInputs + k), nibble(in, k * kOutputs + n / 8 * 8 + n % 8 / 2 + n % 2 * 4));
    }
  }
}

}  // namespace
}  // namespace winnow::test
