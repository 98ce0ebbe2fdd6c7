#pragma once

#include <cstdint>

#include "device/cuda/stream.h"
#include "device/offload/layout.h"

// The GEMMs of offloaded experts, for up to kMaxExactRows rows. The GPU shares each with the CPU: see
// offload/mailbox.h.
namespace winnow::cuda {

// What all of a GPU's shared GEMMs use.
struct HostLink {
  offload::Mailbox* mailbox = nullptr;  // Pinned.
  offload::Operands on_host;
  offload::Counters* counters = nullptr;
  offload::WorkList* work = nullptr;  // The GPU's copy of the mailbox's.
  offload::Operands on_gpu;
  std::byte* staging = nullptr;
};

struct SharedGemm {
  offload::Request request;
  const int32_t* chosen = nullptr;
  offload::SlicedMatrix weights;
  std::byte* cache = nullptr;
};

// These prepare a GEMM's inputs for both sides, post its request, and wait for the GPU's part of the work. The inputs
// are `x`, or else the SwiGLU of the last GEMM's sums.
void LaunchPostGateUp(Stream& stream, const HostLink& link, const SharedGemm& gemm, const Normed& x);
void LaunchPostDown(Stream& stream, const HostLink& link, const SharedGemm& gemm, const SharedGemm& gate_up,
                    const Normed& x, float limit);

// The GPU's part, in the CPU's arithmetic. See cpu::MultiplyPrepared.
void LaunchPanelGemm(Stream& stream, const HostLink& link, const SharedGemm& gemm);

// Writes the last GEMM's sums to MoeBuffers::outputs.
void LaunchCollectSums(Stream& stream, const HostLink& link, const SharedGemm& gemm, int experts_per_token,
                       Bf16* outputs);

}  // namespace winnow::cuda
