#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "text/tokenizer.h"

namespace winnow {

// Texts of random tokens, from all over the vocabulary, so that they reach as many experts as real ones do.
class RandomPrompts {
 public:
  // `tokenizer` must outlive this. Every prompt starts with the same `prefix_length` tokens.
  RandomPrompts(const Tokenizer& tokenizer, int prefix_length, std::mt19937_64& random);

  // `length` counts what follows the prefix, and any token that the tokenizer adds.
  std::string Next(int length, std::mt19937_64& random) const;

 private:
  std::vector<int32_t> Fit(std::vector<int32_t> tokens, size_t length, std::mt19937_64& random) const;

  const Tokenizer& tokenizer_;
  std::vector<int32_t> plain_tokens_;
  std::vector<int32_t> prefix_;
};

}  // namespace winnow
