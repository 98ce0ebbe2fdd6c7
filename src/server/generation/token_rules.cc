#include "server/generation/token_rules.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "engine/token_mask.h"
#include "text/reply/parser.h"

namespace winnow {
namespace {

using Tokens = std::span<const int32_t>;
using Mask = std::span<uint32_t>;

// The output, and then the drafts.
struct Written {
  Tokens output;
  Tokens drafts;

  size_t size() const { return output.size() + drafts.size(); }
  int32_t operator[](size_t i) const { return i < output.size() ? output[i] : drafts[i - output.size()]; }

  bool EndsWith(Tokens end) const {
    if (end.size() > size()) return false;
    size_t at = size() - end.size();
    return std::ranges::all_of(end, [&](int32_t token) { return (*this)[at++] == token; });
  }
};

// Finds the position at which a reply has used up its reasoning.
class ThinkingBudget {
 public:
  ThinkingBudget(int tokens, const Tokenizer& tokenizer, Tokens prompt)
      : tokens_(tokens),
        open_(tokenizer.FindToken(kThinkOpen).value()),
        close_(tokenizer.FindToken(kThinkClose).value()),
        call_(tokenizer.FindToken(kGlmCalls.open).value_or(close_)),
        prompt_opens_(ReasoningAfter(tokenizer, prompt) == ReasoningState::kOpen) {}

  int32_t close() const { return close_; }

  bool EndsAfter(const Written& written) const {
    if (written.size() != tokens_ + (prompt_opens_ ? 0 : 1)) return false;
    for (size_t i = 0; i < written.size(); ++i) {
      if (written[i] == close_ || written[i] == call_) return false;
    }
    return prompt_opens_ || written[0] == open_;
  }

 private:
  size_t tokens_;
  int32_t open_;
  int32_t close_;
  int32_t call_;
  bool prompt_opens_;
};

class RuleMasks : public MaskSource {
 public:
  RuleMasks(std::shared_ptr<const TokenRules> rules, const Tokenizer* tokenizer, Tokens prompt)
      : rules_(std::move(rules)) {
    if (rules_->grammar) matcher_.emplace(rules_->grammar);
    if (rules_->thinking_budget) budget_.emplace(*rules_->thinking_budget, *tokenizer, prompt);
  }

  void Allow(Tokens output, Tokens drafts, Mask mask) override { Fill({output, drafts}, /*quick=*/false, mask); }
  bool TryAllow(Tokens output, Tokens drafts, Mask mask) override {
    return Fill({output, drafts}, /*quick=*/true, mask);
  }

 private:
  bool Fill(const Written& written, bool quick, Mask mask) {
    std::ranges::fill(mask, ~0U);
    if (matcher_ && !FollowGrammar(written, quick, mask)) return false;
    if (!rules_->allowed.empty()) KeepOnly(rules_->allowed, mask);
    for (const Tokens word : rules_->bad_words) {
      if (written.EndsWith(word.first(word.size() - 1))) Forbid(mask, word.back());
    }
    if (budget_ && budget_->EndsAfter(written) && Allows(mask, budget_->close()))
      KeepOnly(std::array{budget_->close()}, mask);
    if (std::cmp_less(written.size(), rules_->min_tokens)) PutOffStopping(mask);
    return true;
  }

  bool FollowGrammar(const Written& written, bool quick, Mask mask) try {
    return matcher_->Allow(written.output, written.drafts, quick, mask);
  } catch (const Error& error) {
    throw Error("The grammar cannot be followed: {}", error.what());
  }

  static void KeepOnly(Tokens tokens, Mask mask) {
    const std::vector<uint32_t> before(mask.begin(), mask.end());
    std::ranges::fill(mask, 0);
    for (const int32_t token : tokens) {
      if (Allows(before, token)) Permit(mask, token);
    }
  }

  void PutOffStopping(Mask mask) const {
    const std::vector<uint32_t> before(mask.begin(), mask.end());
    for (const int32_t token : rules_->stop_tokens) Forbid(mask, token);
    if (std::ranges::all_of(mask, [](uint32_t word) { return word == 0; })) std::ranges::copy(before, mask.begin());
  }

  std::shared_ptr<const TokenRules> rules_;
  std::optional<grammar::Matcher> matcher_;
  std::optional<ThinkingBudget> budget_;
};

}  // namespace

std::shared_ptr<MaskSource> MakeMasks(std::shared_ptr<const TokenRules> rules, const Tokenizer* tokenizer,
                                      std::span<const int32_t> prompt) {
  return std::make_shared<RuleMasks>(std::move(rules), tokenizer, prompt);
}

}  // namespace winnow
