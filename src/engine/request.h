#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/shared.h"
#include "device/sequence_ops.h"

// What goes into the engine, and what comes out.
namespace winnow {

// Says which tokens may come next. One thread at a time calls it, and a last call may outlast the request and the
// engine.
class MaskSource {
 public:
  virtual ~MaskSource() = default;

  // Sets bit t % 32 of mask[t / 32] for each token t that may follow `output` and then `drafts`. The mask arrives
  // zeroed. `output` only ever grows. Drafts are guesses, but each was allowed by the mask before it.
  // An exception fails the request.
  virtual void Allow(std::span<const int32_t> output, std::span<const int32_t> drafts, std::span<uint32_t> mask) = 0;

  // The same, on threads that all requests rely on. A source that would hold one for long returns false instead, and is
  // then asked again through Allow.
  virtual bool TryAllow(std::span<const int32_t> output, std::span<const int32_t> drafts, std::span<uint32_t> mask) {
    Allow(output, drafts, mask);
    return true;
  }
};

struct Request {
  std::vector<int32_t> prompt;
  Sampling sampling;                            // The engine sets its key, from the next two.
  std::optional<int64_t> seed;                  // Without one, the request gets a fresh seed.
  int choice = 0;                               // Choices with the same seed draw independent samples.
  std::optional<int> max_tokens;                // By default, the rest of the context. 0 only scores the prompt.
  Shared<std::map<int32_t, float>> logit_bias;  // By token, for at most kMaxBiases.
  Shared<std::vector<int32_t>> stop_token_ids;
  bool ignore_eos = false;
  std::optional<int> logprobs;         // Asks for each generated token's logprob, and for this many alternatives.
  std::optional<int> prompt_logprobs;  // The same for each prompt token but the first.
  std::shared_ptr<MaskSource> mask_source;
  std::string cache_salt;  // Only requests with the same one share cached prefixes.
  int32_t priority = 0;    // Lower goes first, under SchedulingPolicy::kPriority.
};

// The model's own distribution at one position, before masks, biases, penalties and temperature.
struct Logprobs {
  TokenLogprob chosen;
  std::vector<TokenLogprob> top;  // Likeliest first. It may include the chosen token.
};

enum class FinishReason : uint8_t {
  kStop,  // An EOS token, or one of stop_token_ids.
  kLength,
  kCancelled,
  kError,
};

// What a request has gained since its last update. The update with a finish reason is the last.
struct Update {
  std::vector<int32_t> tokens;            // A token that stops the request is included.
  std::vector<Logprobs> logprobs;         // One for each of `tokens`, if asked for.
  std::vector<Logprobs> prompt_logprobs;  // For prompt[1..], all in the first update, if asked for.
  std::vector<int32_t> drafts;            // Those verified in this step.
  int accepted_drafts = 0;                // How many of them are among `tokens`.
  int first_draft = 0;                    // Their place in their round. Only waves spread a round over several steps.

  std::optional<FinishReason> finish_reason;
  std::optional<int32_t> stop_token;  // Set if one of stop_token_ids ended the request, but not for an EOS token.
  std::string error;                  // Set with kError.

  int cached_tokens = 0;  // Of the prompt, found in the cache when the request first left the queue.
  // When the request first left the queue. Unset if it never did.
  std::optional<std::chrono::steady_clock::time_point> first_scheduled;
};

// Runs on the engine's thread, so it must be quick and must not throw. It may call Submit and Cancel.
using UpdateCallback = std::function<void(Update)>;

using RequestId = uint64_t;

}  // namespace winnow
