#include "engine/spec/draft_tracker.h"

#include <algorithm>

namespace winnow {

void DraftTracker::DropStale(Step& step) {
  for (const Admission& admission : step.changes.admissions) {
    chains_[admission.slot] = {.position = admission.state.position, .limit = admission.state.limit};
    if (capacity_.LooksUpDrafts()) chains_[admission.slot].lookup.emplace(capacity_.lookup, admission.history);
  }
  for (Entry& entry : step.entries) {
    const Chain& chain = chains_[entry.slot];
    if (!entry.IsChain()) continue;
    if (entry.position != chain.position || entry.chain_tokens.front() != chain.token) entry.slot = -1;
    if (entry.rows <= std::ssize(chain.drafts)) entry.next_draft = chain.drafts[entry.rows - 1];
  }
}

int DraftTracker::Accept(const Step& step, std::span<Outcome> outcomes) {
  int passes = 0;
  for (size_t i = 0; i < outcomes.size(); ++i) {
    const std::vector<int32_t>& tokens = outcomes[i].tokens;
    if (tokens.empty()) continue;
    Chain& chain = chains_[step.entries[i].slot];
    chain.position += static_cast<int>(tokens.size());
    chain.token = tokens.back();
    ConsumeDrafts(chain.drafts, tokens);
    const int wanted = std::min(step.draft_plan.depth, chain.Room());
    if (chain.lookup) {
      const ptrdiff_t known = std::ssize(chain.drafts);
      chain.lookup->Append(tokens);
      chain.lookup->Extend(chain.drafts, wanted);
      outcomes[i].drafts.assign(chain.drafts.begin() + known, chain.drafts.end());
    }
    const auto standing = static_cast<int>(chain.drafts.size());
    if (standing < wanted && standing <= step.draft_plan.refill) passes = std::max(passes, wanted);
  }
  return capacity_.Drafting().mtp_layer ? passes : 0;
}

void DraftTracker::Extend(const Step& step, int pass, std::span<int32_t> drafts, std::span<Outcome> outcomes) {
  for (size_t i = 0, run = 0; i < step.entries.size(); ++i) {
    const Entry& entry = step.entries[i];
    if (entry.samples == 0) continue;
    int32_t& draft = drafts[run++];
    if (entry.slot < 0) continue;
    Chain& chain = chains_[entry.slot];
    if (pass < std::ssize(chain.drafts)) {
      draft = chain.drafts[pass];
    } else if (pass < chain.Room()) {
      chain.drafts.push_back(draft);
      outcomes[i].drafts.push_back(draft);
    }
  }
}

}  // namespace winnow
