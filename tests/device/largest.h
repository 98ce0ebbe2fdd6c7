#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace winnow::test {

// The places of the `k` largest values, or of all if there are fewer, in ascending order. The lower place wins a tie.
std::vector<int32_t> Largest(const std::vector<double>& values, size_t k);

}  // namespace winnow::test
