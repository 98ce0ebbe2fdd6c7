#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/request.h"
#include "text/grammar/matcher.h"
#include "text/tokenizer.h"

namespace winnow {

// What a request keeps the model from writing. A token must pass every rule.
struct TokenRules {
  std::shared_ptr<grammar::RequestGrammar> grammar;
  std::vector<int32_t> allowed;                 // Empty allows all.
  std::vector<std::vector<int32_t>> bad_words;  // The last token of each may not follow the others.
  int min_tokens = 0;                           // Before one of `stop_tokens`, unless nothing else is allowed.
  std::vector<int32_t> stop_tokens;
  std::optional<int> thinking_budget;  // After so many tokens of reasoning, the tag that closes it must come.

  bool IsEmpty() const {
    return !grammar && allowed.empty() && bad_words.empty() && min_tokens == 0 && !thinking_budget;
  }
};

// The masks for one choice. With a thinking budget, `tokenizer` must have the tags of reasoning as tokens.
std::shared_ptr<MaskSource> MakeMasks(std::shared_ptr<const TokenRules> rules, const Tokenizer* tokenizer,
                                      std::span<const int32_t> prompt);

}  // namespace winnow
