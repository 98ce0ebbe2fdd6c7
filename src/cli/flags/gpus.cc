#include "cli/flags/gpus.h"

#include <fmt/format.h>

#include "base/error.h"
#include "cli/flags/values.h"

namespace winnow {
namespace {

constexpr std::string_view kDigits = "0123456789";

DescribedCard ParseGpu(std::string_view text) {
  if (const Card* card = FindCard(text)) return {card->Bytes(), card};
  if (text.find_first_of(kDigits) == 0 && text.find_first_not_of(kDigits) != std::string_view::npos)
    return {ParseMemory(text)};
  std::vector<std::string_view> names;
  for (const Card& card : KnownCards()) names.push_back(card.name);
  throw Error("must give each GPU's memory with a unit, such as 8x64GiB, or its name, not '{}'. The names are {}", text,
              fmt::join(names, ", "));
}

}  // namespace

std::vector<DescribedCard> ParseGpus(std::string_view text) {
  std::vector<DescribedCard> gpus;
  for (const std::string_view group : SplitList(text)) {
    const size_t times = group.find_first_not_of(kDigits);
    const bool counted = times != std::string_view::npos && (group[times] == 'x' || group[times] == 'X');
    const DescribedCard gpu = ParseGpu(counted ? group.substr(times + 1) : group);
    gpus.insert(gpus.end(), counted ? ParseInt(group.substr(0, times), 1, 1024) : 1, gpu);
  }
  return gpus;
}

}  // namespace winnow
