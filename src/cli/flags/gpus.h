#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "engine/plan/cards.h"

namespace winnow {

struct DescribedCard {
  size_t bytes = 0;
  const Card* card = nullptr;  // Null if only its size was given.
};

// Each GPU of "8xH200", or of "2x80GiB,48GiB". It throws as those of values.h do.
std::vector<DescribedCard> ParseGpus(std::string_view text);

}  // namespace winnow
