#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <vector>

#include "model/model.h"

namespace winnow::test {

inline constexpr int kDraftSteps = 3;

// The mean absolute difference from float32 allowed in a sequence. Simulated BF16 rounding with FP8 indexer keys gives
// up to 0.06 and 0.09.
inline constexpr double kTargetLimit = 0.10;
inline constexpr double kDraftLimit = 0.15;
// With an FP8 cache too, it gives up to 0.07 and 0.20.
inline constexpr double kFp8TargetLimit = 0.15;
inline constexpr double kFp8DraftLimit = 0.30;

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

// Not a number if either holds one.
double MeanDifference(std::span<const float> a, std::span<const float> b);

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
  int far_page = 0;  // If set, the second half of the sequence lies about so many pages further on.
};

// Feeds a sequence its own tokens, as drafts too. Its pages are out of order, and start full of random data.
// Where later draft steps write the cache, each row's would overwrite its neighbours': the chunk must then be 1.
Scores Score(Device& device, const std::filesystem::path& folder, const std::vector<int32_t>& ids,
             const RunOptions& options = {});

// Also prints the differences.
void ExpectWithinLimits(const Scores& actual, const Scores& expected, CacheFormat cache = CacheFormat::kBf16);

}  // namespace winnow::test
