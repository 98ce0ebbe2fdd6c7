#pragma once

#include <optional>
#include <string_view>
#include <vector>

namespace winnow {

// vLLM's counters of speculation.
struct Acceptance {
  // From the text of /metrics, summed over a server's engines.
  static Acceptance Read(std::string_view metrics);
  // Nothing unless drafts have run since.
  std::optional<Acceptance> Since(const Acceptance& before) const;

  double Rate() const { return accepted_tokens / draft_tokens; }
  double Length() const { return 1 + accepted_tokens / rounds; }

  double rounds = 0;
  double draft_tokens = 0;
  double accepted_tokens = 0;
  std::vector<double> accepted_by_position;
};

}  // namespace winnow
