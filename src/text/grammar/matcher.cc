#include "text/grammar/matcher.h"

#include <algorithm>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace winnow::grammar {
namespace {

using std::chrono::milliseconds;

// A mask takes about 0.1 ms with 150,000 tokens. A request is slow from the first that takes kLongestQuickMask, or once
// its latest have added up to that beyond kUsualMask each.
constexpr milliseconds kUsualMask{2};
constexpr milliseconds kLongestQuickMask{200};
constexpr size_t kQuickGrammarBytes = size_t{64} << 20;  // A larger one takes longer than that to load.

}  // namespace

MatcherHelpers::MatcherHelpers(const std::shared_ptr<const HelperSetup>& setup)
    : quick(std::clamp(static_cast<int>(std::thread::hardware_concurrency()) / 2, 2, 8), setup, /*background=*/false),
      slow(2, setup, /*background=*/true) {}

Matcher::Matcher(std::shared_ptr<RequestGrammar> grammar) : grammar_(std::move(grammar)) {}

Matcher::~Matcher() { Leave(); }

bool Matcher::Allow(std::span<const int32_t> output, std::span<const int32_t> drafts, bool quick,
                    std::span<uint32_t> mask) {
  if (output.empty() && drafts.empty()) {
    std::ranges::copy(grammar_->compiled->first_mask, mask.begin());
    return true;
  }
  if (quick && (grammar_->is_slow || grammar_->compiled->serialized.size() > kQuickGrammarBytes)) return false;
  for (bool is_first = true;; is_first = false) {
    try {
      Ask(output, drafts, quick).payload.copy(reinterpret_cast<char*>(mask.data()), mask.size_bytes());
      return true;
    } catch (const LimitReached&) {
      grammar_->is_slow = true;
      if (quick) return false;
      if (!is_first || slot_->users == 1) throw;  // Otherwise it may have been the others' memory.
    } catch (const HelperLost&) {
      if (!is_first) throw;
    }
  }
}

Helper::Result Matcher::Ask(std::span<const int32_t> output, std::span<const int32_t> drafts, bool quick) {
  MatcherHelpers& helpers = *grammar_->helpers;
  if (!slot_ || slot_is_quick_ != quick) {
    Leave();
    slot_ = (quick ? helpers.quick : helpers.slow).Take();
    slot_is_quick_ = quick;
    id_ = ++helpers.last_matcher;
    accepted_ = 0;
  }
  const std::scoped_lock lock(slot_->mutex);
  Helper& helper = slot_->helper;
  if (std::exchange(generation_, helper.generation()) != helper.generation()) accepted_ = 0;
  const bool is_replay = accepted_ == 0;
  std::vector<int32_t> tokens(output.begin() + static_cast<ptrdiff_t>(std::exchange(accepted_, output.size())),
                              output.end());
  tokens.insert(tokens.end(), drafts.begin(), drafts.end());

  const CompiledGrammar& compiled = *grammar_->compiled;
  const Call call{.kind = Call::Kind::kMask,
                  .drafts = static_cast<uint32_t>(drafts.size()),
                  .limit = quick ? kLongestQuickMask : kLongestWork,
                  .grammar = compiled.id,
                  .matcher = id_};
  Helper::Result result = helper.Run(call, AsBytes<int32_t>(tokens));
  if (result.answer.kind == Answer::Kind::kUnknownGrammar) {
    helper.Run({.kind = Call::Kind::kLoad, .grammar = compiled.id}, compiled.serialized);
    result = helper.Run(call, AsBytes<int32_t>(tokens));
  }
  Account(result.answer.cost / (is_replay ? std::ssize(tokens) : 1));
  return result;
}

void Matcher::Account(std::chrono::nanoseconds cost) {
  const std::chrono::nanoseconds excess(grammar_->excess_ns += (cost - kUsualMask).count());
  if (excess.count() < 0) grammar_->excess_ns = 0;
  if (excess > kLongestQuickMask) grammar_->is_slow = true;
}

void Matcher::Leave() {
  if (!slot_) return;
  grammar_->helpers->cleaner.Post([slot = std::move(slot_), id = id_, generation = generation_] {
    const std::scoped_lock lock(slot->mutex);
    try {
      if (slot->helper.generation() == generation) slot->helper.Run({.kind = Call::Kind::kDrop, .matcher = id}, {});
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the matcher has gone with its helper.
    }
  });
}

}  // namespace winnow::grammar
