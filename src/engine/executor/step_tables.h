#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "device/sequence_ops.h"
#include "engine/capacity.h"
#include "engine/step.h"

// A step in the form that the device reads and writes: one packed block going up and one coming down. The same layout
// is laid over the host's copy of a block and over the device's.
namespace winnow {

// The lengths of a step's arrays, padding included. They alone decide the layout, so a graph's never changes.
// The rows come first in one block and the drafts in the other, so that a piece depends on a single length.
struct StepSize {
  int rows = 0;
  int samples = 0;
  int runs = 0;    // Entries that sample.
  int scored = 0;  // Rows that give prompt logprobs.

  static StepSize Of(const Step& step);
  static StepSize OfChains(int count, int chain) { return {count * chain, count * chain, count, 0}; }
  // Chains of any lengths.
  static StepSize OfRows(int rows, int slots) { return {rows, rows, std::min(rows, slots), 0}; }
  static StepSize Largest(const Capacity& capacity);
};

struct StepInputs {
  // With a null `block`, only `bytes` means anything.
  StepInputs(std::byte* block, const StepSize& size);

  // Fills the host's copy. The rows and runs that the step leaves over are dead.
  void Write(const Step& step, const StepSize& size) const;

  Rows rows;              // With one more slot, which is dead, for the dead runs to start at.
  int32_t* next_token;    // [rows]
  int32_t* snapshots;     // [rows] See KdaOp.
  int32_t* sample_row;    // [samples]
  SampledRun* runs;       // [runs]
  int32_t* scored_row;    // [scored]
  int32_t* scored_token;  // [scored]
  size_t bytes;
};

struct StepOutputs {
  StepOutputs(std::byte* block, const StepSize& size, const Capacity& capacity);

  // How much of the block the host needs for this step.
  size_t BytesFor(const Step& step) const;
  // Reads the host's copy.
  std::vector<Outcome> Read(const Step& step) const;

  int run_count;
  int draft_count;
  int stride;                     // Of a line of logprobs.
  int32_t* drafts;                // [draft_count, runs] A step fills as many lines as its depth.
  int32_t* emitted;               // [runs]
  int32_t* samples;               // [samples]
  TokenLogprob* logprobs;         // [samples, stride]
  TokenLogprob* prompt_logprobs;  // [scored, stride]
  size_t bytes_without_logprobs;
  size_t bytes;
};

struct StepMasks {
  StepMasks(std::byte* block, const StepSize& size, size_t words);

  // Fills the host's copy.
  void Write(const Masks& masks, const StepSize& size) const;

  int32_t* index;  // [samples]
  uint32_t* bits;  // [words]
  size_t bytes;
};

}  // namespace winnow
