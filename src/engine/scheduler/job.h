#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "engine/scheduler/page_pool.h"
#include "engine/scheduler/sequence.h"

namespace winnow {

// A request in the scheduler: its sequence, and what it holds. One that stops running drains: it keeps its slot and
// pages while a step names them.
struct Job {
  enum class Status : uint8_t { kWaiting, kRunning, kEnded };

  RequestId id;
  Sequence sequence;
  std::pair<int32_t, uint64_t> order;  // Its priority and its arrival. The lesser goes first.
  Status status = Status::kWaiting;
  int slot = -1;
  // Held from its admission until its first chunk. So long, the devices do not know of it, and it may still find pages.
  std::optional<Admission> admission;

  std::vector<int32_t> pages;
  int granted = 0;               // Those of them that the devices have been told of.
  int reserved = 0;              // More that its prefill can count on.
  int published = 0;             // The pages before this one are...
  Prefix prefix = kEmptyPrefix;  // ...and this stands for their text.
  int loaded = 0;                // Those that it has had from host memory...
  bool loading = false;          // ...and whether the next is there too.
  int refused_at = -1;           // The available pages with which it last could not start.

  // For a recurrent model. These two count pages: up to the snapshot that it goes on from, and those that it has found,
  // which may be more.
  int restored = 0;
  int matched = 0;
  int snapshot_at = 0;              // The tokens before the last one that it has published or gone on from.
  std::vector<Snapshot> snapshots;  // That its steps write, in order, until their pages are published.
  std::vector<Prefix> lasting;      // Those that it has published, for as long as the cache has room...
  std::optional<Prefix> latest;     // ...and one that its next replaces.

  int prefilled = 0;     // The positions before this one are in some chunk since the last admission...
  int prefill_end = 0;   // ...and this is where the chunks will end.
  int scored_until = 0;  // The furthest that any chunk has ever reached.

  int steps_in_flight = 0;
  int least_unseen = 0;  // Bounds on how many tokens those steps will bring.
  int most_unseen = 0;
  uint64_t last_turn = 0;   // Orders the jobs by when they last decoded.
  int drafts = 0;           // Those that the device will hold after the steps in flight. For AsyncVerifier, as is...
  bool slow_masks = false;  // ...whether its masks take too long for a step to wait for them.

  int cached_tokens = 0;
  bool has_results = false;
  std::optional<std::chrono::steady_clock::time_point> first_scheduled;

  bool IsPrefilling() const { return prefilled < prefill_end; }
  int PageCount() const { return static_cast<int>(pages.size()); }

  // How many tokens' cache rows it may have written, at most, after one more step that writes `rows` of them from its
  // newest token on.
  int Reach(int rows) const { return std::min(sequence.Length() - 1 + most_unseen + rows, sequence.limit()); }
};

}  // namespace winnow
