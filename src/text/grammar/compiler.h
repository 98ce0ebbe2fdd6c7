#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/helper.h"
#include "text/tokenizer.h"

// Grammars over a tokenizer's tokens.
namespace winnow::grammar {

// `program` is a winnow. No grammar allows a special token, unless a reply's markup needs it.
std::shared_ptr<const HelperSetup> MakeHelperSetup(std::filesystem::path program, const Tokenizer& tokenizer,
                                                   int vocabulary, std::vector<int32_t> eos_tokens);

struct CompiledGrammar {
  uint64_t id = 0;
  std::vector<uint32_t> first_mask;
  std::string serialized;
};

// A grammar on its way. The work is cancelled when the last owner lets go. Any thread may use it.
class Compilation {
 public:
  virtual ~Compilation() = default;

  // Null if it is not done, and then `wake` will be called once it is. Throws Overloaded, or another Error
  // for a fault of the grammar's.
  virtual std::shared_ptr<const CompiledGrammar> Poll(const std::function<void()>& wake) = 0;
};

// Compiles grammars in the background, and keeps those that were lately asked for. A failure is not kept.
// Each grammar is first given a little time. One that needs more starts again in the next lane, where it holds up no
// quicker one. Any number of threads may share this.
class Compiler {
 public:
  Compiler(const std::shared_ptr<const HelperSetup>& setup, int vocabulary);
  ~Compiler();

  // From XGrammar's structural tag, in JSON.
  std::shared_ptr<Compilation> Compile(const std::string& source) const;

 private:
  class Job;
  class Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace winnow::grammar
