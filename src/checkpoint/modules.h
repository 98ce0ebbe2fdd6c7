#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"

// What a checkpoint must hold, worked out from its config alone.
namespace winnow {

enum class ModuleKind : uint8_t {
  kLinear,  // A matrix that may be quantised.
  kPlain,   // A matrix that never is.
  kBare,    // The same, but its tensor's name has no `.weight`.
  kNorm,
  kBias,  // Of a norm or a projection, or any other small table.
  kRouterBias,
};

struct Range {
  int first = 0;
  int count = 0;
};

struct Module {
  std::string name;  // Of a matrix, its tensors' names without the last part. Of a vector, its tensor's name.
  ModuleKind kind = ModuleKind::kLinear;
  int rows = 0;
  int cols = 1;
  // Under tensor parallelism, what one rank holds. Each starts at a multiple of 64.
  std::optional<Range> row_slice{};
  std::optional<Range> col_slice{};

  Range HeldRows() const { return row_slice.value_or(Range{0, rows}); }
  Range HeldCols() const { return col_slice.value_or(Range{0, cols}); }
  bool IsMatrix() const {
    return kind == ModuleKind::kLinear || kind == ModuleKind::kPlain || kind == ModuleKind::kBare;
  }
};

struct MlpModules {
  Module gate, up, down;
};

struct PoolModules {
  Module gate, position_bias;
};

struct IndexerModules {
  Module wq_b, wk, k_norm, k_norm_bias, weights_proj;
  std::optional<PoolModules> pool;
};

struct MoeModules {
  std::optional<MlpModules> shared;
  Module router, bias;
  std::vector<MlpModules> experts;
};

struct MlaModules {
  Module q_a, q_a_norm, q_b, kv_a, kv_a_norm, kv_b, o;
  std::optional<IndexerModules> indexer;
};

struct BiasedModule {
  Module matrix;
  std::optional<Module> bias;
};

struct GqaModules {
  BiasedModule q, k, v;
  Module o;
};

struct KdaModules {
  std::array<Module, 3> qkv, convolutions;
  Module decay_down, decay_up, decay_bias, log_rate, beta, gate_down, gate_up, o_norm, o;
};

struct HyperConnectionModules {
  Module mix, bias, scale;
};

// What every layer has, whatever its kinds.
struct NormModules {
  Module input, post_attention;
};

// What the MTP layer has beyond any other layer's modules.
struct DraftModules {
  Module embedding_norm, state_norm, join, final_norm;
};

struct OuterModules {
  Module embedding, final_norm, head;  // A tied head is the embedding's module.
};

OuterModules DescribeOuter(const Architecture& config);
DraftModules DescribeDraft(const Architecture& config);

// The parts of a layer.
NormModules DescribeNorms(const Architecture& config, int layer);
MlaModules DescribeMla(const Architecture& config, int layer);
GqaModules DescribeGqa(const Architecture& config, int layer);
KdaModules DescribeKda(const Architecture& config, int layer);
// Around the attention, and around the FFN.
std::array<HyperConnectionModules, 2> DescribeHyperConnections(const Architecture& config, int layer);
MlpModules DescribeDenseFfn(const Architecture& config, int layer);
MoeModules DescribeMoe(const Architecture& config, int layer);

// How the names of the MTP layer's tensors start.
std::string DraftPrefix(const Architecture& config);

// Whether it is a tensor that some exports carry, and that plays no part.
bool IsHarmless(std::string_view name, const Architecture& config);

// The same, as flat lists: all that the target model has, and all that the MTP layer has.
std::vector<Module> ListTargetModules(const Architecture& config);
std::vector<Module> ListDraftModules(const Architecture& config);
// The copies of the embedding and head that DeepSeek's MTP layer has too. They are never read: drafts use the
// originals.
std::vector<Module> ListDraftCopies(const Architecture& config);

}  // namespace winnow
