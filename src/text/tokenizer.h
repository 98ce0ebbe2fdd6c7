#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/unicode.h"

namespace winnow {

struct TokenizerFile;

// A byte-level BPE tokenizer that agrees with Hugging Face's `tokenizers`. Any number of threads may share one.
class Tokenizer {
 public:
  static constexpr size_t kAll = SIZE_MAX / 8;

  // Reads `folder`/tokenizer.json. Throws Error naming any part of it that is not supported.
  explicit Tokenizer(const std::filesystem::path& folder);
  Tokenizer(Tokenizer&&) noexcept;
  Tokenizer& operator=(Tokenizer&&) noexcept;
  ~Tokenizer();

  // `add_special_tokens` adds what the file's post-processor asks for, such as a BOS. Throws Error on invalid UTF-8.
  // Of a text with more than `enough` tokens, only a start that also has more may be encoded.
  std::vector<int32_t> Encode(std::string_view text, bool add_special_tokens, size_t enough = kAll) const;

  // For text that goes into a prompt but must not steer it: puts kTextMark into each control token's string, and into
  // a last few characters that the next text could complete as one. Throws Error on invalid UTF-8.
  std::string MarkAsText(std::string_view text) const;

  // As Encode, for a prompt with such text in it. No added token spans a mark, and the marks themselves are left out.
  std::vector<int32_t> EncodeMarked(std::string_view text, bool add_special_tokens, size_t enough = kAll) const;

  // Always valid UTF-8: bytes that are not become U+FFFD. To decode a stream, use Detokenizer.
  std::string Decode(std::span<const int32_t> ids, bool skip_special_tokens) const;

  // The bytes that a token stands for, which may be part of a character. Empty for any id without text, such as
  // those that pad a model's vocabulary. Valid as long as the tokenizer.
  std::string_view TokenBytes(int32_t id) const;

  // The same as valid UTF-8, for showing one token alone.
  std::string TokenText(int32_t id) const;

  // Whether skip_special_tokens drops this token.
  bool IsSpecial(int32_t id) const;

  // Whether this is an added token that is special or looks like markup, as <think> and ｜DSML｜ do.
  bool IsControl(int32_t id) const;
  bool HasControlToken(std::string_view text) const;

  // The id of the single token, added or not, that stands for exactly `text`.
  std::optional<int32_t> FindToken(std::string_view text) const;

  // One more than the largest id with text.
  int32_t size() const;

 private:
  std::unique_ptr<const TokenizerFile> file_;
};

}  // namespace winnow
