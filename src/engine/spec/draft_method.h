#pragma once

#include <cstdint>
#include <string_view>

namespace winnow {

// The `method` of --speculative-config. MTP runs on the device (drafter.h), and n-gram lookup on the host
// (prompt_lookup.h). With MTP and an NgramRange too, MTP drafts wherever the lookup finds nothing.
enum class DraftMethod : uint8_t { kMtp, kNgram };

constexpr std::string_view NameOf(DraftMethod method) { return method == DraftMethod::kMtp ? "mtp" : "ngram"; }

// How many of a text's last tokens a lookup matches.
struct NgramRange {
  static constexpr int kLongest = 1024;

  int min = 0;
  int max = 0;  // 0 for no lookup.
};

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
      case DraftMethod::kNgram:
        return {};
    }
    return {};
  }
};

}  // namespace winnow
