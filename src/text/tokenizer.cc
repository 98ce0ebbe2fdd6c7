#include "text/tokenizer.h"

#include "base/cancellation.h"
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

void RequireUtf8(std::string_view text) {
  if (const size_t valid = ValidUtf8Size(text); valid < text.size()) {
    throw Error("the text is not valid UTF-8 at byte {}", valid);
  }
}

// Checks the text between the marks, and normalises it if the file asks for that.
std::string Normalize(const TokenizerFile& file, std::string_view text) {
  std::string normal;
  while (true) {
    const std::string_view run = text.substr(0, text.find(kTextMark));
    RequireUtf8(run);
    normal += file.nfc ? std::string_view(NormalizeNfc(run)) : run;
    if (run.size() == text.size()) return normal;
    normal += kTextMark;
    text.remove_prefix(run.size() + 1);
  }
}

void EncodeNormalized(const TokenizerFile& file, std::string_view text, std::vector<int32_t>& ids) {
  EncodeAround(file.normalized_tokens, text, ids, [&](std::string_view gap) {
    std::string unmarked(gap);
    std::erase(unmarked, kTextMark);
    std::vector<std::string_view> words = {unmarked};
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

std::vector<int32_t> Tokenizer::Encode(std::string_view text, bool add_special_tokens, size_t enough) const {
  RequireUtf8(text);
  return EncodeMarked(text, add_special_tokens, enough);
}

std::string Tokenizer::MarkAsText(std::string_view text) const {
  RequireUtf8(text);
  const std::string normal = Normalize(*file_, text);  // Which may be what spells a token.
  std::string marked;
  for (std::string_view rest = normal; !rest.empty();) {
    CancellationScope::Check();
    const bool starts_token = file_->control_tokens.MayStart(rest);
    AppendUtf8(PopCharacter(rest), marked);
    if (starts_token) marked += kTextMark;
  }
  return marked;
}

std::vector<int32_t> Tokenizer::EncodeMarked(std::string_view text, bool add_special_tokens, size_t enough) const {
  for (size_t bytes = 4 * enough; bytes < text.size(); bytes *= 2) {
    while (bytes < text.size() && (text[bytes] & 0xC0) == 0x80) ++bytes;
    std::vector<int32_t> start = EncodeMarked(text.substr(0, bytes), add_special_tokens);
    if (start.size() > enough) return start;
  }
  std::vector<int32_t> ids;
  if (add_special_tokens) ids = file_->prefix_ids;
  EncodeAround(file_->raw_tokens, text, ids,
               [&](std::string_view gap) { EncodeNormalized(*file_, Normalize(*file_, gap), ids); });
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

bool Tokenizer::IsControl(int32_t id) const { return id >= 0 && id < size() && file_->tokens[id].control; }

bool Tokenizer::HasControlToken(std::string_view text) const {
  const auto match = file_->control_tokens.FindFirst(text);
  return match && match->end - match->begin == text.size();
}

std::optional<int32_t> Tokenizer::FindToken(std::string_view text) const {
  for (const AddedTokens* tokens : {&file_->raw_tokens, &file_->normalized_tokens}) {
    const auto match = tokens->FindFirst(text);
    if (match && match->end - match->begin == text.size()) return match->id;
  }
  return file_->bpe.Find(text);
}

int32_t Tokenizer::size() const { return static_cast<int32_t>(file_->tokens.size()); }

}  // namespace winnow
