#pragma once

#include <memory>
#include <string_view>
#include <vector>

struct pcre2_real_code_8;

namespace winnow {

// Cuts text at both ends of each match of a pattern, keeping the matches and the gaps. Thread-safe.
class Splitter {
 public:
  // `pattern` is in the dialect of tokenizer.json, Oniguruma's. Throws Error on what PCRE2 would read differently.
  static Splitter FromRegex(std::string_view pattern);
  static Splitter FromLiteral(std::string_view text);

  // The pieces of `texts`, in order and none empty. Each text must be valid UTF-8, and is searched alone.
  std::vector<std::string_view> Split(const std::vector<std::string_view>& texts) const;

 private:
  Splitter(std::string_view pattern, unsigned options);

  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace winnow
