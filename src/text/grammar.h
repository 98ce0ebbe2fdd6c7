#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "text/tokenizer.h"

// Grammars over a tokenizer's tokens. Only grammar.cc sees XGrammar.
namespace winnow {

// Cheap to copy, and any number of threads may share one.
class Grammar {
 private:
  friend class GrammarCompiler;
  friend class GrammarMatcher;
  struct Compiled;

  explicit Grammar(std::shared_ptr<const Compiled> compiled) : compiled_(std::move(compiled)) {}

  std::shared_ptr<const Compiled> compiled_;
};

// Keeps the grammars that it has lately compiled. Any number of threads may share one.
class GrammarCompiler {
 public:
  // `tokenizer` must outlive this. It is not read until a grammar is asked for.
  GrammarCompiler(const Tokenizer& tokenizer, int vocabulary, std::vector<int32_t> eos_tokens);
  ~GrammarCompiler();

  // From XGrammar's structural tag, in JSON. No grammar allows a special token, unless a reply's markup needs it.
  // Throws Error.
  Grammar Compile(const std::string& structural_tag) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Follows one reply through a grammar.
class GrammarMatcher {
 public:
  explicit GrammarMatcher(const Grammar& grammar);
  ~GrammarMatcher();

  // Writes a bit for each token: whether it may follow `output` and then `drafts`. EOS may wherever the text is whole.
  // `output` only ever grows, and every token must have been allowed.
  void Allow(std::span<const int32_t> output, std::span<const int32_t> drafts, std::span<uint32_t> mask);

 private:
  // Returns how many tokens the grammar has taken.
  int Accept(std::span<const int32_t> tokens);

  struct State;
  std::unique_ptr<State> state_;
  size_t accepted_ = 0;  // Of the output.
};

}  // namespace winnow
