#pragma once

#include <cstddef>
#include <span>
#include <string_view>

namespace winnow {

// A kind of GPU, for planning without it.
struct Card {
  std::string_view name;
  double gibibytes = 0;  // As CUDA reports it, which is less than the card's name says.
  int capability = 0;
  double memory_gb_per_s = 0;  // Its peak.
  double link_gb_per_s = 0;    // To its peers, in each direction, as such cards are usually connected.

  size_t Bytes() const { return static_cast<size_t>(gibibytes * (1 << 30)); }
};

std::span<const Card> KnownCards();

// These ignore case, spaces and punctuation, and return null if there is no such card.
const Card* FindCard(std::string_view name);
// By a name that contains its own, such as "NVIDIA H100 80GB HBM3".
const Card* RecogniseCard(std::string_view device_name);

}  // namespace winnow
