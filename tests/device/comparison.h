#pragma once

#include <string>

#include "device/layer_case.h"

// Each returns nothing if the outputs agree, and otherwise a line for each output that does not.
namespace winnow::test {

// Within what rounding explains, by the precision that `actual` states.
std::string DifferencesBeyondRounding(const Outputs& actual, const Outputs& expected);

std::string DifferencesInBits(const Outputs& actual, const Outputs& expected);

// The norm of the difference, over that of `expected`.
double RelativeError(const Doubles& actual, const Doubles& expected);

// The share of the BF16 values that are equal, in the output where it is least.
double LeastEqualShare(const Outputs& actual, const Outputs& expected);

}  // namespace winnow::test
