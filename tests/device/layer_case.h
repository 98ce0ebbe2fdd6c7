#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "device/test_matrix.h"

// A layer with seeded weights and an endless list of seeded rows. A row's inputs depend only on its id, so its results
// can be compared between batches, between devices, and with a reference.
namespace winnow::test {

enum class LayerOp : uint8_t {
  kGather,
  kJoin,
  kProject,
  kProjectFresh,    // Without the addition.
  kPrepare,         // All four results.
  kPrepareShared,   // No indexer.
  kPrepareQueries,  // The queries alone.
  kPrepareCaches,   // The caches alone.
  kScore,
  kSelect,
  kAttend,
  kDense,
  kSparse,
  kLogits,
};

inline bool MakesQueries(LayerOp op) { return op != LayerOp::kPrepareCaches; }
inline bool MakesIndexQueries(LayerOp op) { return op == LayerOp::kPrepare; }
inline bool MakesKey(LayerOp op) { return op != LayerOp::kPrepareQueries; }
inline bool MakesIndexKey(LayerOp op) { return op == LayerOp::kPrepare || op == LayerOp::kPrepareCaches; }

enum class Weight : uint8_t {
  kProjection,
  kQueryA,
  kQueryB,
  kKeyValueA,
  kKeyUp,
  kValueUp,
  kIndexQuery,
  kIndexKey,
  kIndexWeights,
  kDenseGateUp,
  kDenseDown,
  kSharedGateUp,
  kSharedDown,
  kExpertGateUp,
  kExpertDown,
  kRouter,
  kHead,
};

enum class Vector : uint8_t { kNextNorm, kOtherNorm, kQueryNorm, kKeyNorm, kIndexNorm, kIndexBias, kRouterBias };

struct NormedRow {
  std::vector<Bf16> residual;
  std::vector<Bf16> values;
  Floats squares;
};

struct LayerCase {
  static constexpr int kSlots = 3;
  static constexpr int kTokens = 11;
  static constexpr float kEpsilon = 0.01F;  // Large enough for its absence to show.
  static constexpr float kAttentionScale = 0.0625F;
  static constexpr float kRoutedScale = 2.5F;

  const char* name = "";
  Encoding format = kFp8;
  CacheFormat cache = CacheFormat::kBf16;
  bool quantized_inputs = false;
  bool randomize = false;  // See TestMatrix::Source.
  int hidden = 192;
  int heads = 4;
  int q_rank = 64;
  int nope_dim = 192;
  int value_dim = 64;
  int index_heads = 32;
  int top_k = 100;
  int context = 300;
  int dense_width = 320;
  int experts = 8;
  int experts_per_token = 2;
  int groups = 1;
  int groups_per_token = 1;
  float router_bias = 6.94F;  // The mean. As in GLM-5.2, whose biases BF16 cannot tell apart.
  int expert_width = 64;
  int shared_width = 64;  // 0 for no shared expert.
  Encoding shared_format = format;
  Encoding head_format = format;
  bool normalize = true;
  int vocabulary = 1001;
  bool interleaved = true;
  bool index_interleaved = true;

  Workload WorkloadFor(int rows) const;
  TestMatrix Weights(Weight weight) const;
  Floats Values(Vector vector) const;
  static Doubles Frequencies(bool indexer);

  static bool IsDead(int id) { return id % 7 == 5; }
  static int Slot(int id) { return id % kSlots; }
  static int Token(int id) { return id * 5 % kTokens; }
  static int WritePosition(int id);  // Distinct within a slot: from 0, across pages, and near 1,000,000.
  int ReadPosition(int id) const;    // Mostly near the end of the context, and some on either side of top_k.

  std::vector<Bf16> Embedding(int token) const;
  NormedRow Input(int id) const;
  std::vector<Bf16> ProjectionInput(int id) const;
  std::vector<Bf16> Queries(int id) const;
  std::vector<Fp8> IndexQueryCodes(int id) const;
  Floats IndexQueryWeights(int id) const;
  Floats Scores(int id) const;   // With many ties.
  Ints Selection(int id) const;  // Not padded, and sometimes empty.
  std::vector<std::byte> CachedKey(int slot, int position) const;
  static std::vector<Fp8> CachedIndexKey(int slot, int position);
  static float CachedIndexScale(int slot, int position);

  // A key as the cache holds it, and as attention then reads it.
  std::vector<std::byte> EncodeKey(const Doubles& key) const;
  Doubles DecodeKey(const std::byte* bytes) const;
};

// How an output is held, and so how far two right answers can differ.
enum class Precision : uint8_t {
  kExact,
  kFloat,
  kFloatTimesScale,  // Times a power of two, which a peak at a boundary can move by one step.
  kFp8Sum,           // A float, that FP8 tensor cores may have summed.
  kBf16,
  kFp8,
  kCheckedByRunner,  // It follows from other outputs. Only comparisons of bits look at it.
};

struct Output {
  Doubles values;
  Precision precision = Precision::kExact;
  int roundings_before = 0;  // How many times the operation rounds to BF16 on the way to it.
};

using RowOutputs = std::map<std::string, Output>;  // Empty for a row whose outputs may be anything.
using Outputs = std::vector<RowOutputs>;

// Runs operations on a device, with all that they must not read or write poisoned, and checks what needs no reference.
class LayerRunner {
 public:
  LayerRunner(Device& device, const LayerCase& layer, int max_rows);
  ~LayerRunner();

  Outputs Run(LayerOp op, const Ints& ids);
  // LayerOp::kSparse, with each operation in a call of its own.
  Outputs RunUnfusedMoe(const Ints& ids);

 private:
  class Batch;
  struct Parameters;

  std::unique_ptr<Parameters> parameters_;
};

// The same in plain double precision, rounding only where the operations' contracts do.
Outputs Reference(const LayerCase& layer, LayerOp op, const Ints& ids);

// sigmoid(logit) for each expert.
Doubles RouterScores(const LayerCase& layer, const Floats& router, int id);

// These take each expert's score + bias. The second turns it into -infinity outside `groups`.
Doubles GroupScores(const LayerCase& layer, const Doubles& biased);
Doubles WithinGroups(const LayerCase& layer, Doubles biased, const Ints& groups);

template <typename T>
Doubles ToDoubles(const T* values, size_t count) {
  Doubles out(count);
  for (size_t i = 0; i < count; ++i) {
    if constexpr (std::is_arithmetic_v<T>) {
      out[i] = values[i];
    } else {
      out[i] = ToFloat(values[i]);
    }
  }
  return out;
}

template <typename T>
Doubles ToDoubles(const std::vector<T>& values) {
  return ToDoubles(values.data(), values.size());
}

}  // namespace winnow::test
