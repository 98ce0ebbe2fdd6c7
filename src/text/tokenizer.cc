#include "text/tokenizer.h"

#include "base/error.h"
#include "text/tokenizer_file.h"
#include "text/unicode.h"

namespace winnow {
namespace {

// Appends the ids of the added tokens in `text`, and lets `encode_gap` append those of the text around them.
template <typename EncodeGap>
void EncodeAround(const AddedTokens& tokens, std::string_view text, std::vector<int32_t>& ids, EncodeGap encode_gap) {
  while (const auto match = tokens.FindFirst(text)) {
    if (match->begin > 0) encode_gap(text.substr(0, match->begin));
    ids.push_back(match->id);
    text.remove_prefix(match->end);
  }
  if (!text.empty()) encode_gap(text);
}

void EncodeNormalized(const TokenizerFile& file, std::string_view text, std::vector<int32_t>& ids) {
  EncodeAround(file.normalized_tokens, text, ids, [&](std::string_view gap) {
    std::vector<std::string_view> words = {gap};
    for (const Splitter& splitter : file.splitters) words = splitter.Split(words);
    file.bpe.Encode(words, ids);
  });
}

}  // namespace

Tokenizer::Tokenizer(const std::filesystem::path& folder)
    : file_(std::make_unique<TokenizerFile>(ReadTokenizerFile(folder / "tokenizer.json"))) {}
Tokenizer::Tokenizer(Tokenizer&&) noexcept = default;
Tokenizer& Tokenizer::operator=(Tokenizer&&) noexcept = default;
Tokenizer::~Tokenizer() = default;

std::vector<int32_t> Tokenizer::Encode(std::string_view text, bool add_special_tokens) const {
  if (const size_t valid = ValidUtf8Size(text); valid < text.size()) {
    throw Error("the text is not valid UTF-8 at byte {}", valid);
  }
  std::vector<int32_t> ids;
  if (add_special_tokens) ids = file_->prefix_ids;
  EncodeAround(file_->raw_tokens, text, ids, [&](std::string_view gap) {
    EncodeNormalized(*file_, file_->nfc ? std::string_view(NormalizeNfc(gap)) : gap, ids);
  });
  if (add_special_tokens) ids.insert(ids.end(), file_->suffix_ids.begin(), file_->suffix_ids.end());
  return ids;
}

std::string Tokenizer::Decode(std::span<const int32_t> ids, bool skip_special_tokens) const {
  std::string bytes;
  for (const int32_t id : ids) {
    if (!skip_special_tokens || !IsSpecial(id)) bytes += TokenBytes(id);
  }
  return ToValidUtf8(bytes);
}

std::string_view Tokenizer::TokenBytes(int32_t id) const {
  if (id < 0 || id >= size()) return {};
  return file_->tokens[id].bytes;
}

std::string Tokenizer::TokenText(int32_t id) const { return ToValidUtf8(TokenBytes(id)); }

bool Tokenizer::IsSpecial(int32_t id) const { return id >= 0 && id < size() && file_->tokens[id].special; }

std::optional<int32_t> Tokenizer::FindToken(std::string_view text) const {
  for (const AddedTokens* tokens : {&file_->raw_tokens, &file_->normalized_tokens}) {
    const auto match = tokens->FindFirst(text);
    if (match && match->end - match->begin == text.size()) return match->id;
  }
  return file_->bpe.Find(text);
}

int32_t Tokenizer::size() const { return static_cast<int32_t>(file_->tokens.size()); }

}  // namespace winnow
