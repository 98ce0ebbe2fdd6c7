#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "text/added_tokens.h"
#include "text/bpe.h"
#include "text/splitter.h"

namespace winnow {

// What a tokenizer.json describes, in the order in which it is applied to a text.
struct TokenizerFile {
  struct Token {
    std::string bytes;
    bool special = false;
    bool control = false;
  };

  AddedTokens raw_tokens;
  bool nfc = false;
  AddedTokens normalized_tokens;
  std::vector<Splitter> splitters;
  Bpe bpe;
  std::vector<int32_t> prefix_ids;  // With add_special_tokens, these surround a text's ids.
  std::vector<int32_t> suffix_ids;

  AddedTokens control_tokens;  // See Tokenizer::IsControl.
  std::vector<Token> tokens;   // By id.
};

// Throws Error naming the file and whatever in it is malformed or not supported.
TokenizerFile ReadTokenizerFile(const std::filesystem::path& path);

}  // namespace winnow
