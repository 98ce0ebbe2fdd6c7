#include "text/tokenizer_file.h"

#include <array>
#include <nlohmann/json.hpp>
#include <optional>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "text/unicode.h"

namespace winnow {
namespace {

using nlohmann::json;

constexpr int64_t kMaxTokenId = (1 << 24) - 1;

// What the ByteLevel pre-tokenizer splits by when use_regex is set.
constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// A vocabulary spells each byte as one visible character: itself if that is visible in Latin-1, else the next from
// U+0100 on. This gives each such character's byte, or -1.
constexpr auto kByteOfCharacter = [] {
  std::array<int16_t, 256 + 68> bytes{};
  size_t next_substitute = 256;
  for (int16_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    bytes[byte] = -1;
    bytes[visible ? byte : next_substitute++] = byte;
  }
  return bytes;
}();

// Nothing if `spelling` has characters outside that alphabet, as added tokens may.
std::optional<std::string> SpelledBytes(std::string_view spelling) {
  std::string bytes;
  while (!spelling.empty()) {
    const char32_t character = PopCharacter(spelling);
    if (character >= kByteOfCharacter.size() || kByteOfCharacter[character] < 0) return std::nullopt;
    bytes += static_cast<char>(kByteOfCharacter[character]);
  }
  return bytes;
}

// Null if absent.
const json& Member(const json& object, const char* key) {
  static const json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

void RefuseIfSet(const json& object, const char* key, std::string_view owner) {
  const json& value = Member(object, key);
  if (value.is_null() || value == false || value == 0 || value == std::string()) return;
  throw Error("'{}' in {} is not supported", key, owner);
}

int32_t ReadId(const json& value) {
  if (value.is_number_float()) throw Error("token id {} is not an integer", value.get<double>());
  const auto id = value.get<int64_t>();
  if (id < 0 || id > kMaxTokenId) throw Error("token id {} is not between 0 and {}", id, kMaxTokenId);
  return static_cast<int32_t>(id);
}

struct Step {
  std::string type;
  const json& settings;
};

// The steps of a stage that is null, one step, or a Sequence that lists them under `list_key`.
std::vector<Step> ReadSteps(const json& stage, const char* list_key) {
  if (stage.is_null()) return {};
  if (stage.at("type") != "Sequence") return {{stage.at("type"), stage}};
  std::vector<Step> steps;
  for (const json& step : stage.at(list_key)) steps.push_back({step.at("type"), step});
  return steps;
}

void SetToken(int32_t id, TokenizerFile::Token token, TokenizerFile& file) {
  if (id >= std::ssize(file.tokens)) file.tokens.resize(id + 1);
  file.tokens[id] = std::move(token);
}

void ReadMerge(const json& merge, Bpe& bpe) {
  std::string_view left;
  std::string_view right;
  if (merge.is_string()) {
    const std::string_view both = merge.get_ref<const std::string&>();
    left = both.substr(0, both.find(' '));
    if (left.size() < both.size()) right = both.substr(left.size() + 1);
  } else {
    left = merge.at(0).get_ref<const std::string&>();
    right = merge.at(1).get_ref<const std::string&>();
  }
  const auto left_bytes = SpelledBytes(left);
  const auto right_bytes = SpelledBytes(right);
  if (!left_bytes || !right_bytes || !bpe.AddMerge(*left_bytes, *right_bytes)) {
    throw Error("the merge of '{}' and '{}' needs a token that is not in the vocabulary", left, right);
  }
}

void ReadModel(const json& model, TokenizerFile& file) {
  const std::string type = model.value("type", "BPE");
  if (type != "BPE") throw Error("the model '{}' is not supported, only byte-level BPE", type);
  for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback"}) {
    RefuseIfSet(model, key, "the model");
  }
  file.bpe = Bpe(model.value("ignore_merges", false));
  for (const auto& [spelling, id] : model.at("vocab").get_ref<const json::object_t&>()) {
    const auto bytes = SpelledBytes(spelling);
    if (bytes) file.bpe.AddToken(*bytes, ReadId(id));
    SetToken(ReadId(id), {bytes.value_or(spelling)}, file);
  }
  if (!file.bpe.HasEveryByte()) RefuseIfSet(model, "unk_token", "a model that lacks some bytes");
  for (const json& merge : model.at("merges")) ReadMerge(merge, file.bpe);
}

void ReadNormalizer(const json& stage, TokenizerFile& file) {
  for (const auto& [type, settings] : ReadSteps(stage, "normalizers")) {
    if (type != "NFC") throw Error("the normalizer '{}' is not supported", type);
    file.nfc = true;
  }
}

void ReadAddedToken(const json& token, TokenizerFile& file) {
  const std::string content = token.at("content");
  for (const char* key : {"single_word", "lstrip", "rstrip"}) RefuseIfSet(token, key, "the added token " + content);
  const int32_t id = ReadId(token.at("id"));
  const bool special = token.value("special", false);
  if (token.value("normalized", !special)) {
    file.normalized_tokens.Add(file.nfc ? NormalizeNfc(content) : content, id);
  } else {
    file.raw_tokens.Add(content, id);
  }
  const bool control = special || content.starts_with('<') || content.starts_with("｜");
  if (control) file.control_tokens.Add(content, id);
  SetToken(id, {SpelledBytes(content).value_or(content), special, control}, file);
}

Splitter ReadSplit(const json& settings) {
  const std::string behavior = settings.at("behavior");
  if (behavior != "Isolated") throw Error("the Split behavior '{}' is not supported", behavior);
  const json& pattern = settings.at("pattern");
  return pattern.contains("Regex") ? Splitter::FromRegex(pattern.at("Regex").get<std::string>())
                                   : Splitter::FromLiteral(pattern.at("String").get<std::string>());
}

void ReadPreTokenizer(const json& stage, TokenizerFile& file) {
  bool byte_level = false;
  for (const auto& [type, settings] : ReadSteps(stage, "pretokenizers")) {
    if (byte_level) throw Error("the pre-tokenizer '{}' is not supported after ByteLevel", type);
    if (type == "Split") {
      file.splitters.push_back(ReadSplit(settings));
    } else if (type == "Digits") {
      file.splitters.push_back(Splitter::FromRegex(settings.value("individual_digits", false) ? "\\p{N}" : "\\p{N}+"));
    } else if (type == "ByteLevel") {
      RefuseIfSet(settings, "add_prefix_space", "the ByteLevel pre-tokenizer");
      if (settings.value("use_regex", true)) file.splitters.push_back(Splitter::FromRegex(kGpt2Pattern));
      byte_level = true;
    } else {
      throw Error("the pre-tokenizer '{}' is not supported", type);
    }
  }
  if (!byte_level) throw Error("a tokenizer without the ByteLevel pre-tokenizer is not supported");
}

void ReadTemplateProcessing(const json& settings, TokenizerFile& file) {
  int texts = 0;
  for (const json& item : settings.at("single")) {
    if (item.contains("Sequence")) {
      ++texts;
      continue;
    }
    const std::string name = item.at("SpecialToken").at("id");
    for (const json& id : settings.at("special_tokens").at(name).at("ids")) {
      (texts == 0 ? file.prefix_ids : file.suffix_ids).push_back(ReadId(id));
    }
  }
  if (texts != 1) throw Error("TemplateProcessing that holds the text {} times is not supported", texts);
}

void ReadPostProcessor(const json& stage, TokenizerFile& file) {
  bool has_template = false;
  for (const auto& [type, settings] : ReadSteps(stage, "processors")) {
    if (type == "ByteLevel") continue;  // It changes only offsets.
    if (type != "TemplateProcessing") throw Error("the post-processor '{}' is not supported", type);
    if (std::exchange(has_template, true)) throw Error("a second TemplateProcessing is not supported");
    ReadTemplateProcessing(settings, file);
  }
}

void CheckDecoder(const json& stage) {
  const std::vector<Step> steps = ReadSteps(stage, "decoders");
  for (const auto& [type, settings] : steps) {
    if (type != "ByteLevel") throw Error("the decoder '{}' is not supported", type);
  }
  if (steps.size() != 1) throw Error("a tokenizer without exactly one ByteLevel decoder is not supported");
}

}  // namespace

// "truncation" and "padding" are not read: transformers, too, sets them anew at each call.
TokenizerFile ReadTokenizerFile(const std::filesystem::path& path) {
  const std::string text = ReadTextFile(path);
  try {
    const json root = json::parse(text);
    TokenizerFile file;
    ReadNormalizer(Member(root, "normalizer"), file);
    ReadModel(root.at("model"), file);
    for (const json& token : Member(root, "added_tokens")) ReadAddedToken(token, file);
    ReadPreTokenizer(Member(root, "pre_tokenizer"), file);
    ReadPostProcessor(Member(root, "post_processor"), file);
    CheckDecoder(Member(root, "decoder"));
    return file;
  } catch (const json::exception& error) {
    throw Error("{} is malformed: {}", path.string(), error.what());
  } catch (const Error& error) {
    throw Error("{}: {}", path.string(), error.what());
  }
}

}  // namespace winnow
