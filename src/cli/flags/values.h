#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <string_view>
#include <vector>

// The values of flags. Each parser throws Error with the rest of a sentence that starts with the flag's name.
namespace winnow {

int ParseInt(std::string_view text, int least, int most = std::numeric_limits<int>::max());
uint64_t ParseUnsigned(std::string_view text);
double ParseNumber(std::string_view text);

// A positive count. As in vLLM, 8k is 8,000 and 8K is 8,192; likewise m, g and t.
int ParseCount(std::string_view text);
size_t ParseBytes(std::string_view text);
// With a unit: 80GiB is 80G, and 80GB is 80g.
size_t ParseMemory(std::string_view text);
// A number of GiB, which may be 0 or have a fraction, in bytes.
size_t ParseGibibytes(std::string_view text);

// Empty items are kept, for their parser to refuse.
std::vector<std::string_view> SplitList(std::string_view text, char separator = ',');

// Returns the index of `text`.
size_t ParseChoice(std::string_view text, std::initializer_list<std::string_view> choices);

}  // namespace winnow
