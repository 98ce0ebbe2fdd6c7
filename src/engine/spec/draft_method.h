#pragma once

#include <cstdint>

namespace winnow {

// The `method` of --speculative-config. See drafter.h for how each runs.
enum class DraftMethod : uint8_t { kMtp };

// What drafting asks of the memory plan and of the scheduler.
struct DraftNeeds {
  bool mtp_layer = false;
  bool cache_depends_on_next_token = false;  // A page is then shared only if the token after it matches too.
  int lookahead = 0;                         // Cache rows that it may write past a sequence's accepted ones.

  static DraftNeeds Of(DraftMethod method, int drafts) {
    if (drafts == 0) return {};
    switch (method) {
      case DraftMethod::kMtp:
        return {.mtp_layer = true, .cache_depends_on_next_token = true, .lookahead = drafts - 1};
    }
    return {};
  }
};

}  // namespace winnow
