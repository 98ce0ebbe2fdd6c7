#include "cli/client/acceptance.h"

#include <algorithm>
#include <charconv>

#include "cli/flags/values.h"

namespace winnow {
namespace {

constexpr size_t kMaxPositions = 256;

// Zero unless `text` starts with one.
template <typename T>
T LeadingNumber(std::string_view text) {
  T value{};
  std::from_chars(text.data(), text.data() + text.size(), value);
  return value;
}

}  // namespace

Acceptance Acceptance::Read(std::string_view metrics) {
  constexpr std::string_view kPosition = "position=\"";
  Acceptance sum;
  for (const std::string_view line : SplitList(metrics, '\n')) {
    const std::string_view name = line.substr(0, line.find_first_of("{ "));
    const auto value = LeadingNumber<double>(line.substr(line.rfind(' ') + 1));
    if (name == "vllm:spec_decode_num_drafts_total") sum.rounds += value;
    if (name == "vllm:spec_decode_num_draft_tokens_total") sum.draft_tokens += value;
    if (name == "vllm:spec_decode_num_accepted_tokens_total") sum.accepted_tokens += value;
    const size_t label = line.find(kPosition);
    if (name != "vllm:spec_decode_num_accepted_tokens_per_pos_total" || label == std::string_view::npos) continue;
    const size_t position = std::min(LeadingNumber<size_t>(line.substr(label + kPosition.size())), kMaxPositions);
    if (position >= sum.accepted_by_position.size()) sum.accepted_by_position.resize(position + 1);
    sum.accepted_by_position[position] += value;
  }
  return sum;
}

std::optional<Acceptance> Acceptance::Since(const Acceptance& before) const {
  if (rounds <= before.rounds || draft_tokens <= before.draft_tokens) return std::nullopt;
  Acceptance change{rounds - before.rounds, draft_tokens - before.draft_tokens,
                    accepted_tokens - before.accepted_tokens, accepted_by_position};
  for (size_t i = 0; i < std::min(accepted_by_position.size(), before.accepted_by_position.size()); ++i) {
    change.accepted_by_position[i] -= before.accepted_by_position[i];
  }
  return change;
}

}  // namespace winnow
