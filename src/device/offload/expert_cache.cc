#include "device/offload/expert_cache.h"

#include <algorithm>
#include <utility>

namespace winnow::offload {

ExpertCache::ExpertCache(int experts, int slots)
    : capacity_(slots), slots_(experts), last_use_(experts), held_(experts) {
  for (auto& of_expert : slots_) of_expert.fill(-1);
}

int ExpertCache::Admit(int expert, int slice) {
  const int slot = filled_ < capacity_ ? filled_++ : Evict();
  if (slot >= 0) ++held_[expert];
  return slots_[expert][slice] = slot;
}

int ExpertCache::Evict() {
  int victim = -1;
  int64_t oldest = pass_;
  for (int expert = 0; expert < std::ssize(held_); ++expert) {
    if (held_[expert] == 0 || last_use_[expert] >= oldest) continue;
    victim = expert;
    oldest = last_use_[expert];
  }
  if (victim < 0) return -1;
  --held_[victim];
  return std::exchange(*std::ranges::max_element(slots_[victim]), -1);
}

}  // namespace winnow::offload
