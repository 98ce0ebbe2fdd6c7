#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <random>
#include <set>
#include <utility>
#include <vector>

#include "base/random.h"
#include "engine/capacity.h"
#include "engine/spec/draft_tracker.h"
#include "engine/step.h"

// What the scheduler is tested against: a page table, a cache and host pages, but no model.
namespace winnow::test {

using Tokens = std::vector<int32_t>;

inline constexpr int kSimulatedVocabulary = 200;
inline constexpr int32_t kSimulatedEos = 0;

// The simulated model: a hash of the whole text.
inline int32_t NextToken(const Tokens& text) {
  uint64_t hash = 0;
  for (const int32_t token : text) hash = DeriveKey(hash, token);
  return static_cast<int32_t>(hash % kSimulatedVocabulary);
}

inline Tokens ExpectedOutput(const Request& request) {
  Tokens text = request.prompt;
  for (int i = 0; i < request.max_tokens; ++i) {
    text.push_back(NextToken(text));
    if (text.back() == kSimulatedEos && !request.ignore_eos) break;
  }
  return {text.begin() + std::ssize(request.prompt), text.end()};
}

// Its cache holds each row's token, and it reads the text back through the page table. So a row that lands in a page
// which its sequence was not given throws, and one that lands in another's page changes that one's output. With
// snapshots each slot has a recurrent state too, which must be that same text.
class SimulatedDevice {
 public:
  SimulatedDevice(const Capacity& capacity, std::mt19937& random)
      : capacity_(capacity),
        random_(random),
        draft_tracker_(capacity),
        slots_(capacity.slots),
        cache_(capacity.pages, Tokens(capacity.PageTokens())),
        host_(capacity.host_pages),
        states_(capacity.slots + capacity.snapshots),
        host_states_(capacity.host_snapshots) {}

  // Returns the step's reports.
  std::deque<std::vector<Outcome>> Run(const Step& step) {
    for (const Admission& admission : step.changes.admissions) {
      slots_.at(admission.slot) = {.state = admission.state, .chain = admission.chain};
    }
    for (const PageGrant& grant : step.changes.grants) {
      Tokens& pages = slots_.at(grant.slot).pages;
      EXPECT_EQ(grant.first, pages.size());
      pages.insert(pages.end(), grant.pages.begin(), grant.pages.end());
    }
    bound_ = step.position_bound;
    Swap(step.changes.swaps.awaited, cache_, host_);
    Swap(step.changes.swaps.background, cache_, host_);
    Swap(step.changes.state_swaps.awaited, states_, host_states_);
    for (const auto& [snapshot, slot] : step.changes.restores) states_.at(slot) = states_.at(snapshot);
    Swap(step.changes.state_swaps.background, states_, host_states_);
    busy_states_.clear();
    for (const PageSwap& swap : step.changes.state_swaps.background) busy_states_.insert(swap.page);
    busy_.clear();
    for (const PageSwap& swap : step.changes.swaps.background) {
      if (swap.load_from >= 0) busy_.insert(swap.page);
    }
    if (capacity_.stages > 1) return RunStages(step);
    std::vector<Outcome> outcomes;
    for (const Entry& entry : step.entries) {
      Slot& slot = slots_.at(entry.slot);
      Outcome& outcome = outcomes.emplace_back(entry.IsChain() ? RunChain(slot, entry) : RunChunk(slot, entry));
      if (!outcome.tokens.empty()) AdvanceAndDraft(slot, step.draft_plan.depth, outcome);
    }
    return {outcomes};
  }

  const Tokens& Pages(int slot) const { return slots_[slot].pages; }

 private:
  struct Slot {
    SequenceState state;
    Tokens chain;
    Tokens pages;
  };

  int32_t& Cell(const Slot& slot, int position) {
    EXPECT_LT(position, bound_);
    const int32_t page = slot.pages.at(position / capacity_.PageTokens());
    EXPECT_FALSE(busy_.contains(page)) << "It is being loaded beside this step.";
    return cache_.at(page)[position % capacity_.PageTokens()];
  }

  void Write(const Entry& entry, int position, int32_t token) {
    Cell(slots_.at(entry.slot), position) = token;
    if (capacity_.snapshots == 0) return;
    EXPECT_FALSE(busy_states_.contains(entry.slot));
    Tokens& state = states_.at(entry.slot);
    EXPECT_TRUE(position == 0 || std::ssize(state) - position <= capacity_.chain) << "It cannot be rewound so far.";
    state.resize(position, -1);
    state.push_back(token);
    for (const auto& [tokens, slot] : entry.snapshots) {
      if (entry.IsChain() ? (position + 1) % kPageTokens != 0 : position + 1 != tokens) continue;
      EXPECT_FALSE(busy_states_.contains(slot));
      states_.at(slot) = state;
    }
  }

  static void Swap(const std::vector<PageSwap>& swaps, std::vector<Tokens>& device, std::vector<Tokens>& host) {
    for (const PageSwap& swap : swaps) {
      EXPECT_NE(swap.store_to, swap.load_from);
      if (swap.store_to >= 0) host.at(swap.store_to) = device.at(swap.page);
      if (swap.load_from >= 0) device.at(swap.page) = host.at(swap.load_from);
    }
  }

  Tokens Text(const Slot& slot, int length) {
    Tokens text;
    for (int position = 0; position < length; ++position) text.push_back(Cell(slot, position));
    const Tokens& state = states_[&slot - slots_.data()];
    EXPECT_TRUE(capacity_.snapshots == 0 || std::ranges::mismatch(text, state).in1 == text.end());
    return text;
  }

  // Stale waves write the cache too, as they do on every stage but the last.
  std::deque<std::vector<Outcome>> RunStages(Step step) {
    for (const Entry& entry : step.entries) {
      for (int row = 0; const int32_t link : entry.chain_tokens) Write(entry, entry.position + row++, link);
    }
    draft_tracker_.DropStale(step);
    std::deque<std::vector<Outcome>> reports(1);
    std::vector<Tokens> texts;  // Of the entries that sample.
    for (const Entry& entry : step.entries) {
      Outcome& outcome = reports[0].emplace_back();
      if (entry.samples > 0) texts.emplace_back();
      if (entry.slot < 0) continue;
      const Slot& slot = slots_[entry.slot];
      outcome = entry.IsChain() ? RunLinks(slot, entry) : RunChunk(slot, entry);
      if (entry.samples == 0) continue;
      texts.back() = Text(slot, entry.position + entry.rows - entry.samples + 1);
      texts.back().insert(texts.back().end(), outcome.tokens.begin(), outcome.tokens.end());
    }
    const int passes = draft_tracker_.Accept(step, reports[0]);
    for (int pass = 0; pass < passes; ++pass) {
      if (step.draft_plan.waves) reports.emplace_back(step.entries.size());
      Tokens drafts;
      for (const Tokens& text : texts) drafts.push_back(Guess(text));
      draft_tracker_.Extend(step, pass, drafts, reports.back());
      for (size_t run = 0; run < texts.size(); ++run) texts[run].push_back(drafts[run]);
    }
    return reports;
  }

  Outcome RunLinks(const Slot& slot, const Entry& entry) {
    Outcome outcome;
    for (int row = 0; row < entry.rows && (row == 0 || entry.chain_tokens[row] == outcome.tokens.back()); ++row) {
      outcome.tokens.push_back(NextToken(Text(slot, entry.position + row + 1)));
    }
    return outcome;
  }

  // One in five is wrong, or fewer where chains are long.
  int32_t Guess(const Tokens& text) {
    return (NextToken(text) + (random_() % std::max(5, capacity_.drafts) == 0 ? 1 : 0)) % kSimulatedVocabulary;
  }

  Outcome RunChunk(const Slot& slot, const Entry& entry) {
    Outcome outcome;
    for (int row = 0; row < entry.rows; ++row) Write(entry, entry.position + row, entry.tokens[row]);
    for (int row = entry.first_scored; row < entry.first_scored + entry.scored; ++row) {
      outcome.prompt_logprobs.push_back({.chosen = {entry.tokens[row + 1], static_cast<float>(entry.position + row)}});
    }
    if (entry.samples > 0) outcome.tokens = {NextToken(Text(slot, entry.position + entry.rows))};
    return outcome;
  }

  Outcome RunChain(const Slot& slot, const Entry& entry) {
    const int first = slot.state.position;
    const int live = std::min(entry.rows, slot.state.limit - first);
    EXPECT_TRUE(live <= 0 || entry.rows == std::ssize(slot.chain)) << "All its drafts are verified, and no stale one.";
    for (int link = 0; link < live; ++link) Write(entry, first + link, slot.chain.at(link));
    Outcome outcome;
    for (int link = 0; link < live && (link == 0 || slot.chain[link] == outcome.tokens.back()); ++link) {
      outcome.tokens.push_back(NextToken(Text(slot, first + link + 1)));
    }
    return outcome;
  }

  // Most drafts are right. Each but the first writes a cache row, as without index sharing.
  void AdvanceAndDraft(Slot& slot, int depth, Outcome& outcome) {
    slot.state.position += static_cast<int>(outcome.tokens.size());
    Tokens text = Text(slot, slot.state.position);
    text.push_back(outcome.tokens.back());
    for (int step = 0; step < depth; ++step) {
      const int row = slot.state.position - 1 + step;
      if (step > 0 && row + 2 < slot.state.limit) Cell(slot, row) = -1;
      text.push_back(Guess(text));
      outcome.drafts.push_back(text.back());
    }
    slot.chain.assign(text.begin() + slot.state.position, text.end());
  }

  Capacity capacity_;
  std::mt19937& random_;
  DraftTracker draft_tracker_;
  std::vector<Slot> slots_;
  std::vector<Tokens> cache_;
  std::vector<Tokens> host_;
  std::vector<Tokens> states_;
  std::vector<Tokens> host_states_;
  std::set<int32_t> busy_;
  std::set<int32_t> busy_states_;
  int bound_ = 0;
};

}  // namespace winnow::test
