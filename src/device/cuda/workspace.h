#pragma once

#include <cstddef>
#include <cstdint>

#include "device/cuda/config.h"
#include "device/cuda/dispatch.h"
#include "device/cuda/gemm_library.h"
#include "device/device_spec.h"
#include "device/sequence_ops.h"

namespace winnow::cuda {

class Offloader;

// What passes between the kernels of one operation.
struct Workspace {
  // These start as zeros, and are left so.
  unsigned* finished_blocks = nullptr;
  unsigned* inner_tiles = nullptr;  // [kMaxChainedGroups] See Gemm::made_tiles.
  QueryTileCounters* sparse_tile_counters = nullptr;

  // For GEMMs within any operation. See GemmSpace.
  float* row_scales = nullptr;
  float* partial_sums = nullptr;
  size_t partial_floats = 0;
  Fp8* fp8_inputs = nullptr;  // Null where activations stay in BF16.
  float* fp8_scales = nullptr;

  // PrepareMlaOp. See Projections for the shapes.
  Bf16* query_latent = nullptr;
  float* query_squares = nullptr;
  float* latent = nullptr;
  Bf16* queries = nullptr;
  float* index_key = nullptr;
  float* index_queries = nullptr;
  float* index_weights = nullptr;

  uint32_t* chunk_maxima = nullptr;  // SelectKeysOp.

  // MlaOp. See MlaParams.
  Bf16* attended = nullptr;
  float* split_sums = nullptr;
  float* split_norms = nullptr;  // In pairs.
  // And see MlaPrefillParams.
  SparseQueryTile* sparse_query_tiles = nullptr;
  ListedTile* merged_selections = nullptr;
  // Or MlaDecodeParams.
  Bf16* decode_sums = nullptr;
  float* decode_norms = nullptr;

  float* gqa_projections = nullptr;  // PrepareGqaOp.

  // GqaOp. See GqaParams.
  float* gqa_sums = nullptr;
  float* gqa_norms = nullptr;  // In pairs.
  QueryTile* query_tiles = nullptr;
  QueryTileCounters* query_tile_counters = nullptr;

  KdaChunk* kda_chunks = nullptr;  // KdaOp.

  // MlpOp, and the three operations of a mixture of experts. See RouteParams and DownCombineParams.
  float* router_logits = nullptr;
  float* expert_weights = nullptr;
  int32_t* group_experts = nullptr;
  int32_t* group_pairs = nullptr;
  int32_t* group_count = nullptr;
  Bf16* inner = nullptr;
  Bf16* expert_outputs = nullptr;

  PartialSample* partial_samples = nullptr;  // SampleOp.

  // For a library's GEMMs within any operation: kLibraryScratchBytes, then kLibraryStagingBytes.
  std::byte* library_memory = nullptr;
  LibraryFormats library_formats;
  const GemmLibrary* library = nullptr;

  Offloader* offloader = nullptr;  // Null unless some experts are in host memory.

  size_t bytes = 0;
};

// With a null `memory`, only `bytes` means anything.
Workspace LayOutWorkspace(const Gpu& gpu, const Workload& workload, std::byte* memory);

// The most groups of `group_size` that so many choices can form.
int MaxExpertGroups(int choices, int experts, int group_size);

}  // namespace winnow::cuda
