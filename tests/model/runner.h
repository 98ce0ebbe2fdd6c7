#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <vector>

#include "model/model.h"
#include "support/logprobs.h"

namespace winnow::test {

inline constexpr int kDraftSteps = 3;

// Entry i of the target's scores ids[i + 1]. Entry t of draft step s scores ids[t + s + 2].
struct Scores {
  std::vector<float> target;
  std::vector<std::vector<float>> drafts;

  bool operator==(const Scores&) const = default;
};

struct ScoredCase {
  std::vector<int32_t> ids;
  Scores expected;
};

std::vector<ScoredCase> ReadScoredCases(const nlohmann::json& list);

// The bundled model's, from transformers in float32, shortest first.
const std::vector<ScoredCase>& ScoredCases();

// Keeps host data on the device for as long as it lives.
class Uploader {
 public:
  explicit Uploader(Device& device) : device_(device) {}
  int32_t* operator()(const std::vector<int32_t>& values);
  // One row for each token, at consecutive positions of slot 0.
  Rows Run(int first_position, std::span<const int32_t> tokens);

 private:
  Device& device_;
  std::vector<Buffer> buffers_;
};

std::vector<float> Download(Device& device, const float* values, size_t count);

struct RunOptions {
  int chunk = 2048;         // Rows in a pass.
  std::vector<int> cuts{};  // The layers at which stages after the first begin.
  int draft_steps = kDraftSteps;
  size_t score_bytes = ModelOptions{}.score_bytes;
  bool graph = false;  // Records each pass, then launches it.
  std::optional<CacheFormat> cache_format{};
  bool bf16_activations = true;
  Shard shard{};
  bool gathers = true;  // Under -dcp, in passes of over kMaxExactRows rows.
  int far_page = 0;     // If set, the second half of the sequence lies about so many pages further on.
};

// Feeds a sequence its own tokens, as drafts too. Its pages are out of order, and start full of random data.
// Where later draft steps write the cache, each row's would overwrite its neighbours': the chunk must then be 1.
class Scorer {
 public:
  // For sequences of up to `longest` ids. Under tensor parallelism, every rank has a Scorer and makes the same calls.
  Scorer(Device& device, const Checkpoint& checkpoint, int longest, const RunOptions& options,
         Communicator* peers = nullptr);

  // `chunk` is at most the options'. It allocates nothing on the device, which could wait for another rank.
  Scores Score(const std::vector<int32_t>& ids, int chunk);

 private:
  Device& device_;
  RunOptions options_;
  int vocabulary_;
  int context_;
  bool drafts_write_cache_;
  std::deque<Model> stages_;
  Uploader upload_;
  PageTable table_;
  std::optional<GatheredCache> gathered_;
  Rows rows_;  // Of the whole context.
  Buffer state_;
  Buffer logprobs_;
  Buffer downloaded_;
};

Scores Score(Device& device, const std::filesystem::path& folder, const std::vector<int32_t>& ids,
             const RunOptions& options = {});

// Also prints the differences.
void ExpectWithinLimits(const Scores& actual, const Scores& expected, CacheFormat cache = CacheFormat::kBf16);

}  // namespace winnow::test
