#include "checkpoint/checkpoint.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>

#include "base/file.h"
#include "checkpoint/edited_checkpoint.h"

namespace winnow::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char* kIndex = "model.safetensors.index.json";
constexpr const char* kShard = "model-00002-of-00002.safetensors";
constexpr const char* kLfsPointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 7390328\n";

const OwnedTensor kOneFloat{"F32", {1}, std::string(4, '\0')};

std::string OpenError(const EditedCheckpoint& edited) {
  return ErrorOf([&] { Checkpoint{edited.path()}; });
}

std::string ErrorAfter(const std::function<void(std::map<std::string, OwnedTensor>&)>& edit) {
  EditedCheckpoint edited;
  edit(edited.tensors());
  edited.WriteTensors();
  return OpenError(edited);
}

std::string WithHeader(const std::string& header) {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + header + std::string(16, '\0');
}

TEST(Safetensors, WidensEachFloatTypeExactlyAtAnyAlignment) {
  const TempFolder folder;
  folder.Write("model.safetensors",
               Serialize({{"bf16", {"BF16", {2}, {"\xE1\x40\x80\xBF", 4}}},
                          {"f16", {"F16", {2, 3}, {"\x01\x3C\x00\xC0\x01\x00\xFF\x03\xFF\x7B\x00\xFC", 12}}},
                          {"f32", {"F32", {}, {"\x01\x00\xE0\x40", 4}}}}));
  const TensorFiles files(folder.path());
  EXPECT_THAT(files.Find("bf16")->ToFloats(), ElementsAre(7.03125F, -1));
  EXPECT_THAT(files.Find("f16")->ToFloats(), ElementsAre(0x1.004p0F, -2, 0x1p-24F, 0x3FFp-24F, 65504, -INFINITY));
  EXPECT_THAT(files.Find("f32")->ToFloats(), ElementsAre(0x1.c00002p2F));
}

TEST(Safetensors, SaysWhatIsWrongWithAShard) {
  const EditedCheckpoint edited;
  const std::string whole = ReadTextFile(edited.path() / kShard);
  const auto error = [&](std::string_view contents) {
    edited.Write(kShard, contents);
    const std::string message = OpenError(edited);
    EXPECT_THAT(message, HasSubstr(kShard));
    return message;
  };
  for (const size_t size : {size_t{0}, size_t{5}, size_t{100}, whole.size() - 1}) {
    EXPECT_THAT(error(whole.substr(0, size)), HasSubstr("is cut short"));
  }
  EXPECT_THAT(error(kLfsPointer), HasSubstr("Git LFS pointer"));
  EXPECT_THAT(error("<html>Not found</html>"), HasSubstr("is not a safetensors file"));
  EXPECT_THAT(error(WithHeader("{]")), HasSubstr("is not valid JSON"));
  EXPECT_THAT(error(WithHeader(R"({"t": {"dtype": "F32", "shape": [2]}})")), HasSubstr("t.data_offsets is missing"));
  EXPECT_THAT(error(WithHeader(R"({"t": {"dtype": "F32", "shape": [2], "data_offsets": [8, 0]}})")),
              HasSubstr("it must be a start and an end"));
  EXPECT_THAT(error(WithHeader(R"({"t": {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}})")),
              HasSubstr("its type and shape take 12 bytes"));
  EXPECT_THAT(
      error(WithHeader(R"({"t": {"dtype": "F32", "shape": [4294967296, 4294967296], "data_offsets": [0, 0]}})")),
      HasSubstr("no tensor has that shape"));
  EXPECT_THAT(error(WithHeader("{}")), HasSubstr("that shard has no such tensor"));

  fs::remove(edited.path() / kShard);
  EXPECT_THAT(OpenError(edited), HasSubstr(std::string(kShard) + ": No such file"));
}

TEST(Safetensors, SaysWhatIsWrongWithAnIndex) {
  const EditedCheckpoint edited;
  const TempFolder other;
  const fs::path outside = other.Write("other.safetensors", Serialize({}));
  for (const fs::path& name : {outside, fs::relative(outside, edited.path())}) {
    edited.Patch(kIndex, R"({"weight_map": {"lm_head.weight": ")" + name.string() + R"("}})");
    EXPECT_THAT(OpenError(edited), HasSubstr("a shard must be inside the model's folder"));
  }
  edited.Write(kIndex, "{}");
  EXPECT_THAT(OpenError(edited), HasSubstr("weight_map is missing"));
  edited.Write(kIndex, kLfsPointer);
  EXPECT_THAT(OpenError(edited), HasSubstr("Git LFS pointer"));
  fs::remove(edited.path() / kIndex);
  EXPECT_THAT(OpenError(edited), HasSubstr("has neither model.safetensors nor"));
}

TEST(Checkpoint, FindsScalesInAnotherShardAndOfAnotherType) {
  EditedCheckpoint edited;
  const Module module = DescribeMla(ReadModelConfig(kTinyModel), 0).kv_a;
  edited.tensors().at(module.name + ".weight_scale_inv").Assign({1, 2, 3, 4, 5, 6, 7, 8, 9, 10}, "BF16");
  edited.WriteTensors(2);

  const Checkpoint checkpoint(edited.path());
  const StoredMatrix matrix = checkpoint.ReadMatrix(module);
  const std::string& codes = edited.tensors().at(module.name + ".weight").bytes;
  EXPECT_EQ(std::memcmp(matrix.view.Row(0), codes.data(), codes.size()), 0);
  const auto scale = [&view = matrix.view](int row, int col) {
    return ScaleValue(view.encoding.scale_type, view.ScaleBits(row, view.Group(col)));
  };
  // 576 rows make four and a half blocks.
  EXPECT_EQ(scale(127, 128), 2);
  EXPECT_EQ(scale(511, 127), 7);
  EXPECT_EQ(scale(512, 255), 10);
  EXPECT_EQ(checkpoint.StoredBytes(module), 576 * 256 + 10 * 2);
}

TEST(Checkpoint, TensorsDecideTheFormatAndWithoutThemTheConfigDoes) {
  EditedCheckpoint edited(R"({"quantization_config": {"ignored_layers": ["model.layers.0.self_attn.q_b_proj"]}})");
  const MlaModules layer = DescribeMla(ReadModelConfig(kTinyModel), 0);
  edited.Dequantize(layer.o.name);
  edited.WriteTensors();

  const Checkpoint real(edited.path());
  EXPECT_EQ(real.Format(layer.o).format, WeightFormat::kBf16);
  EXPECT_EQ(real.Format(layer.q_b).format, WeightFormat::kFp8);
  const Checkpoint dummy(edited.path(), LoadFormat::kDummy);
  EXPECT_EQ(dummy.Format(layer.o).format, WeightFormat::kFp8);
  EXPECT_EQ(dummy.Format(layer.q_b).format, WeightFormat::kBf16);
}

TEST(Checkpoint, NamesTheTensorAtFault) {
  const std::string up = "model.layers.2.mlp.experts.5.up_proj.weight";
  const std::string wk = "model.layers.1.self_attn.indexer.wk.weight";
  EXPECT_THAT(ErrorAfter([&](auto& all) { all.erase(wk); }), HasSubstr(wk + " is missing"));
  EXPECT_THAT(ErrorAfter([&](auto& all) { all.erase(up + "_scale_inv"); }), HasSubstr(up + "_scale_inv is missing"));
  EXPECT_THAT(ErrorAfter([&](auto& all) { all.at(wk).shape = {256, 128}; }),
              HasSubstr(wk + " has shape [256, 128], but config.json implies [128, 256]"));
  EXPECT_THAT(ErrorAfter([&](auto& all) { all.at(up).dtype = "F8_E5M2"; }), HasSubstr(up + " is F8_E5M2"));
  EXPECT_THAT(ErrorAfter([](auto& all) { all.at("lm_head.weight").dtype = "I16"; }),
              HasSubstr("lm_head.weight is I16"));
  EXPECT_THAT(ErrorAfter([](auto& all) { all.at("model.norm.weight").dtype = "I16"; }),
              HasSubstr("model.norm.weight is I16"));
  EXPECT_THAT(ErrorAfter([](auto& all) { all["lm_head.bias"] = kOneFloat; }), HasSubstr("lm_head.bias is no part"));

  EXPECT_THAT(OpenError(EditedCheckpoint(R"({"quantization_config": null})")),
              HasSubstr("is F8_E4M3, but config.json has no quantization_config"));
  EXPECT_THAT(OpenError(EditedCheckpoint(R"({"quantization_config": {"weight_block_size": [64, 64]}})")),
              HasSubstr("q_a_proj.weight_scale_inv has shape [1, 2], but config.json implies [2, 4]"));
}

TEST(Checkpoint, IgnoresHarmlessExtras) {
  EditedCheckpoint edited;
  for (const char* name : {"model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.3.self_attn.indexer.wk.weight",
                           "model.layers.4.embed_tokens.weight", "model.layers.4.shared_head.head.weight"}) {
    edited.tensors()[name] = kOneFloat;
  }
  edited.WriteTensors();
  EXPECT_NO_THROW(Checkpoint(edited.path()).RequireDraftLayer());
}

TEST(Checkpoint, OpensWithoutAUsableDraftLayerAndSaysWhatItLacks) {
  const auto obstacle = [](const EditedCheckpoint& edited) {
    const Checkpoint checkpoint(edited.path());
    return ErrorOf([&] { checkpoint.RequireDraftLayer(); });
  };
  EXPECT_THAT(obstacle(EditedCheckpoint(R"({"num_nextn_predict_layers": 0})")), HasSubstr("num_nextn_predict_layers"));

  EditedCheckpoint edited;
  edited.tensors().erase("model.layers.4.hnorm.weight");
  edited.WriteTensors();
  EXPECT_THAT(obstacle(edited), HasSubstr("cannot draft with MTP: tensor model.layers.4.hnorm.weight is missing"));

  std::erase_if(edited.tensors(), [](const auto& entry) { return entry.first.starts_with("model.layers.4."); });
  edited.WriteTensors();
  EXPECT_THAT(obstacle(edited), HasSubstr("it has no model.layers.4.* tensors"));
}

}  // namespace
}  // namespace winnow::test
