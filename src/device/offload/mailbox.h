#pragma once

#include <cstdint>

#include "device/offload/sliced_matrix.h"

// The pinned memory through which a GPU and the CPU share the GEMM of an offloaded matrix. The GPU posts a request, the
// CPU answers with the GPU's part of the work, and then says when it has finished its own.
namespace winnow::offload {

// A choice is row * experts_per_token + which of the row's experts it is.
inline constexpr int kMaxChoices = kMaxExactRows * kMaxExpertsPerToken;

struct Request {
  int32_t matrix = 0;
  int32_t choices = 0;
  int32_t choices_per_input = 0;  // So many neighbours multiply the same vector.
};

// A slice of an expert, with all the choices of that expert.
struct alignas(4) Job {
  int16_t expert = 0;
  uint8_t slice = 0;
  bool fetched = false;  // The GPU must first copy it from host memory, to its slot if it has one.
  int32_t slot = -1;     // In the matrix's cache.
  int16_t first = 0;     // In WorkList::members.
  int16_t count = 0;
};

struct WorkList {
  int32_t job_count = 0;
  int16_t members[kMaxChoices];        // The choices, by expert.
  uint8_t cpu_slices[kMaxChoices];     // For each choice, a bit for each slice whose sums come from the CPU.
  Job jobs[kMaxExperts * kMaxSlices];  // The GPU's. Those that are fetched come first.
};

// Each flag is the number of the last request that has come so far, and covers the fields up to the next flag.
struct Mailbox {
  alignas(128) uint32_t posted = 0;
  Request request;
  int32_t chosen[kMaxChoices];  // The expert of each choice, or -1.

  alignas(128) uint32_t planned = 0;
  alignas(128) WorkList work;

  alignas(128) uint32_t finished = 0;  // It covers the CPU's sums.
  alignas(128) uint32_t timed_out =
      0;  // The host sets it if a request stays open too long. The GPU then waits no more.
};

// A GEMM's operands. The GPU and the host each have a set.
struct Operands {
  std::byte* inputs = nullptr;  // [vectors, cpu::PreparedBytes]
  float* sums = nullptr;        // [choices, outputs]
};

}  // namespace winnow::offload
