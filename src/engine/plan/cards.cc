#include "engine/plan/cards.h"

#include <algorithm>
#include <string>

#include "base/ascii.h"

namespace winnow {
namespace {

constexpr double kPcie4 = 12;  // Through the host, and so half of the bus's rate.
constexpr double kPcie5 = 25;

constexpr Card kKnownCards[] = {
    {"RTX3090", 23.5, 86, 936, kPcie4},    {"RTX4090", 23.5, 89, 1008, kPcie4}, {"RTX5090", 31.3, 120, 1792, kPcie5},
    {"A40", 44.3, 86, 696, kPcie4},        {"A6000", 47.4, 86, 768, kPcie4},    {"L40S", 44.4, 89, 864, kPcie4},
    {"RTXPRO6000", 95, 120, 1792, kPcie5}, {"CMP170HX", 63.4, 80, 1700, 1.5},  // With its memory unlocked.
    {"A100-40GB", 39.4, 80, 1555, 240},    {"A100", 79.2, 80, 2039, 240},       {"H100", 79.2, 90, 3350, 360},
    {"H200", 139.8, 90, 4800, 360},        {"B200", 178.3, 100, 8000, 720},     {"B300", 267.7, 103, 8000, 720},
};

std::string Bare(std::string_view name) {
  std::string bare = AsciiLower(name);
  std::erase_if(bare, [](char letter) { return letter == ' ' || letter == '-' || letter == '_'; });
  return bare;
}

}  // namespace

std::span<const Card> KnownCards() { return kKnownCards; }

const Card* FindCard(std::string_view name) {
  const Card* const found =
      std::ranges::find(kKnownCards, Bare(name), [](const Card& card) { return Bare(card.name); });
  return found != std::end(kKnownCards) ? found : nullptr;
}

// No digit may follow, or an A4000 would pass for an A40.
const Card* RecogniseCard(std::string_view device_name) {
  // These have another memory or link than the card whose name they bear. A "class" is of a GPU described by its size.
  for (const std::string_view variant : {"pcie", "nvl", "laptop", "class"}) {
    if (Bare(device_name).find(variant) != std::string::npos) return nullptr;
  }
  for (size_t begin = 0; begin < device_name.size(); ++begin) {
    for (size_t end = device_name.size(); end > begin; --end) {
      const bool digit_follows = end < device_name.size() && device_name[end] >= '0' && device_name[end] <= '9';
      const Card* const card = digit_follows ? nullptr : FindCard(device_name.substr(begin, end - begin));
      if (card == nullptr) continue;
      return card->name == "A100" && device_name.find("40GB") != std::string_view::npos ? FindCard("A100-40GB") : card;
    }
  }
  return nullptr;
}

}  // namespace winnow
