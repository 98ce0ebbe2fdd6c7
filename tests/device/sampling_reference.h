#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "device/harness.h"

namespace winnow::test {

// One line of a SampleOp, with the sequence that it belongs to.
struct Draw {
  Floats logits;
  Sampling sampling;
  int position = 0;              // Of the sequence's newest token.
  Ints drafts;                   // Those between it and the predicted position.
  std::vector<uint16_t> counts;  // Empty is all zero.
  std::vector<bool> allowed;     // Empty is no mask.
  bool dead = false;
  std::map<int, float> biases;

  int Predicted() const { return position + static_cast<int>(drafts.size()) + 1; }
};

Floats RandomLogits(int count, float deviation, uint64_t key);

// The contract of SampleOp in double precision, by sorting. Each token's z, or -infinity if it does not stay.
std::vector<double> SurvivingLogits(const Draw& draw);

// Whether `token` has the largest z + noise, as far as the FP32 logarithms of two devices can agree.
testing::AssertionResult WinsGumbelMax(const Draw& draw, const std::vector<double>& z, int token);

// Runs one SampleOp, with each draw in a slot of its own and the rows in another order than the lines. It also
// elects tokens from three slices' proposals, expects the same ones, and gives the lines which that left undecided.
Ints Sample(Device& device, const std::vector<Draw>& draws, int ahead = 1, Ints* undecided = nullptr);

// The same for one draw at `count` consecutive positions, with no drafts or penalties.
Ints SamplePositions(Device& device, const Draw& draw, int count);

}  // namespace winnow::test
