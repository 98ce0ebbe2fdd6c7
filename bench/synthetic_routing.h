#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <deque>
#include <random>
#include <vector>

namespace winnow {

// The experts that one sequence's tokens choose in one layer of GLM-5.2. No trace of the real routing is public, so the
// constants are fitted to published figures: of 256 experts, the most popular 13.5% get 30% of the choices, and an LRU
// cache of that size hits 57%. offload_projection prints both.
class SyntheticRouting {
 public:
  static constexpr int kExperts = 256;
  static constexpr int kExpertsPerToken = 8;
  static constexpr double kPublishedCacheShare = 0.135;

  // A choice is that of a recent token with this chance, and that token lies so many back on average.
  struct Locality {
    double chance;
    double mean_age;
  };
  // The figures leave the age open.
  static constexpr Locality kLocalities[] = {{0.55, 4}, {0.73, 10}, {0.925, 30}};

  explicit SyntheticRouting(unsigned seed, const Locality& locality = kLocalities[1])
      : random_(seed), repeats_(locality.chance), age_(1 / locality.mean_age) {}

  // Expert 0 is the most popular.
  const std::vector<int32_t>& NextToken() {
    std::vector<int32_t> chosen;
    while (chosen.size() < kExpertsPerToken) {
      const size_t age = age_(random_);
      const bool repeats = repeats_(random_) && age < recent_.size();
      const int expert = repeats ? recent_[age][random_() % kExpertsPerToken] : popularity_(random_);
      if (std::ranges::count(chosen, expert) == 0) chosen.push_back(expert);
    }
    recent_.push_front(chosen);
    if (recent_.size() > kRemembered) recent_.pop_back();
    return recent_.front();
  }

 private:
  static constexpr double kZipfExponent = 0.46;
  static constexpr size_t kRemembered = 512;

  std::mt19937 random_;
  std::discrete_distribution<int> popularity_{kExperts, 0.5, kExperts + 0.5,
                                              [](double rank) { return std::pow(rank, -kZipfExponent); }};
  std::bernoulli_distribution repeats_;
  std::geometric_distribution<size_t> age_;
  std::deque<std::vector<int32_t>> recent_;
};

}  // namespace winnow
