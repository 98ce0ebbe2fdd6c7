#include "cli/client/random_prompts.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace winnow {

RandomPrompts::RandomPrompts(const Tokenizer& tokenizer, int prefix_length, std::mt19937_64& random)
    : tokenizer_(tokenizer) {
  for (int32_t token = 0; token < tokenizer.size(); ++token) {
    const std::string_view bytes = tokenizer.TokenBytes(token);
    const bool is_text = !bytes.empty() && tokenizer.TokenText(token) == bytes;
    if (is_text && !tokenizer.IsControl(token)) plain_tokens_.push_back(token);
  }
  if (plain_tokens_.empty()) throw Error("The tokenizer has no plain tokens to make prompts of");
  prefix_ = Fit({}, prefix_length, random);
}

std::string RandomPrompts::Next(int length, std::mt19937_64& random) const {
  const int64_t added = std::ssize(tokenizer_.Encode("", /*add_special_tokens=*/true));
  return tokenizer_.Decode(Fit(prefix_, prefix_.size() + std::max<int64_t>(length - added, 1), random), false);
}

// Random tokens are not how their own text is encoded, so it is cut or extended until the two agree in length.
std::vector<int32_t> RandomPrompts::Fit(std::vector<int32_t> tokens, size_t length, std::mt19937_64& random) const {
  constexpr int kMaxTries = 50;
  for (int tries = 0; tries < kMaxTries && tokens.size() != length; ++tries) {
    while (tokens.size() < length) tokens.push_back(plain_tokens_[random() % plain_tokens_.size()]);
    tokens.resize(length);
    tokens = tokenizer_.Encode(tokenizer_.Decode(tokens, false), /*add_special_tokens=*/false);
  }
  return tokens;
}

}  // namespace winnow
