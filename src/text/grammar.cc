#include "text/grammar.h"

#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <mutex>
#include <optional>
#include <unordered_set>

#include "base/error.h"
#include "base/log.h"
#include "text/reply/parser.h"

// The library's hooks for its errors and warnings.
namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& message) {
  constexpr std::string_view kEndOfCondition = " is false: ";
  const size_t end = message.starts_with("Check failed") ? message.find(kEndOfCondition) : std::string::npos;
  throw winnow::Error("{}", end == std::string::npos ? message : message.substr(end + kEndOfCondition.size()));
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/, const std::string& message) {
  winnow::LogWarning("In a request's grammar: {:.200}", message);
}

}  // namespace xgrammar

namespace winnow {
namespace {

constexpr int64_t kCacheBytes = int64_t{512} << 20;
constexpr size_t kSourceBytes = size_t{128} << 20;
// Each request's own thread compiles its grammar, so that a large one takes no cores from the engine.
constexpr int kCompilerThreads = 1;

bool IsMarkup(std::string_view text) {
  return text == kThinkOpen || text == kThinkClose || kGlmCalls.HasInTag(text) || kDsmlCalls.HasInTag(text);
}

// XGrammar never allows a token that has no text.
std::vector<std::string> ListTokens(const Tokenizer& tokenizer, int vocabulary) {
  std::vector<std::string> texts(vocabulary);
  for (int32_t token = 0; token < vocabulary; ++token) {
    const std::string_view bytes = tokenizer.TokenBytes(token);
    if (!tokenizer.IsSpecial(token) || IsMarkup(bytes)) texts[token] = bytes;
  }
  return texts;
}

// XGrammar's cache also keeps every source that it has seen, good or bad, but does not count those.
class SourceTally {
 public:
  // Returns whether it is time to empty the cache.
  bool Add(const std::string& source) {
    constexpr size_t kEntryBytes = 1024;
    const size_t hash = std::hash<std::string>()(source);
    const std::scoped_lock lock(mutex_);
    if (seen_.insert(hash).second) bytes_ += source.size() + kEntryBytes;
    if (bytes_ <= kSourceBytes) return false;
    seen_.clear();
    bytes_ = 0;
    return true;
  }

 private:
  std::mutex mutex_;
  std::unordered_set<size_t> seen_;
  size_t bytes_ = 0;
};

}  // namespace

struct Grammar::Compiled {
  xgrammar::CompiledGrammar grammar;
};

struct GrammarCompiler::State {
  const Tokenizer& tokenizer;
  int vocabulary;
  std::vector<int32_t> eos_tokens;
  std::once_flag started;
  std::optional<xgrammar::GrammarCompiler> compiler;
  SourceTally sources;
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, int vocabulary, std::vector<int32_t> eos_tokens)
    : state_(new State{tokenizer, vocabulary, std::move(eos_tokens)}) {}

GrammarCompiler::~GrammarCompiler() = default;

Grammar GrammarCompiler::Compile(const std::string& structural_tag) const {
  State& state = *state_;
  std::call_once(state.started, [&] {
    const xgrammar::TokenizerInfo tokens(ListTokens(state.tokenizer, state.vocabulary), xgrammar::VocabType::RAW,
                                         state.vocabulary, state.eos_tokens);
    state.compiler.emplace(tokens, kCompilerThreads, /*cache_enabled=*/true, kCacheBytes);
  });
  if (state.sources.Add(structural_tag)) state.compiler->ClearCache();
  try {
    return Grammar(
        std::make_shared<Grammar::Compiled>(Grammar::Compiled{state.compiler->CompileStructuralTag(structural_tag)}));
  } catch (const std::exception& error) {
    throw Error("{:.400}", error.what());
  }
}

struct GrammarMatcher::State {
  xgrammar::GrammarMatcher matcher;
};

GrammarMatcher::GrammarMatcher(const Grammar& grammar)
    : state_(new State{xgrammar::GrammarMatcher(grammar.compiled_->grammar)}) {}

GrammarMatcher::~GrammarMatcher() = default;

void GrammarMatcher::Allow(std::span<const int32_t> output, std::span<const int32_t> drafts, std::span<uint32_t> mask) {
  Accept(output.subspan(std::exchange(accepted_, output.size())));
  const int guessed = Accept(drafts);
  int64_t words = std::ssize(mask);
  DLTensor tensor{
      .data = mask.data(), .device = {kDLCPU, 0}, .ndim = 1, .dtype = xgrammar::GetBitmaskDLType(), .shape = &words};
  state_->matcher.FillNextTokenBitmask(&tensor);
  if (guessed > 0) state_->matcher.Rollback(guessed);
}

int GrammarMatcher::Accept(std::span<const int32_t> tokens) {
  int taken = 0;
  for (const int32_t token : tokens) {
    // It would end the matcher, but drafts go on past it, and so does a request that ignores it.
    if (std::ranges::count(state_->matcher.GetStopTokenIds(), token) > 0) continue;
    if (!state_->matcher.AcceptToken(token)) throw Error("The grammar refuses the token {}, which it allowed", token);
    ++taken;
  }
  return taken;
}

}  // namespace winnow
