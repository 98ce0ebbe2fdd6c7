#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "model/activations.h"
#include "model/bytes_read.h"
#include "model/op_list.h"
#include "model/size_check.h"
#include "model/stage.h"
#include "model/weight_placer.h"

// A layer is an Attention followed by an Ffn. Each kind of either is one class in one file of this folder, which owns
// its weights, its cache, its tensor-parallel sharding, its byte count and its operations.
namespace winnow {

// Under decode context parallelism, a large pass may have the ranks gather its sequences' pages, a layer at a time.
// Those then make a cache of pages of kPageTokens, in which rank r's part of pages[i] is page r * count + i.
struct GatheredCache {
  const int32_t* pages = nullptr;  // [count]
  int count = 0;
  PageTable page_table;  // Into that cache.
};

// Rows, and where their sequences' caches are.
struct Pass {
  Rows rows;
  PageTable page_table;
  int position_bound = 0;  // Above every live row's position.
  std::optional<GatheredCache> gathered;
  const int32_t* snapshots = nullptr;  // See KdaOp.
};

// What the layers of one forward pass or draft step run with.
struct LayerContext {
  const Pass& pass;
  const Activations& activations;
  const double* rope_frequencies;
  OpList& ops;
  const int32_t* selection = nullptr;  // The keys to attend to. A layer that runs its indexer replaces it.
  bool runs_indexers = true;
  bool writes_cache = true;
  int selection_share = 0;  // If not 0, each rank has selected only for its share of the rows, of so many.
};

// One rank's part of half a layer. Making one is cheap: it can be sized and counted without any weight.
class Sublayer {
 public:
  // The stage must outlive it. The MTP layer has the index LayerCount().
  Sublayer(const Stage& stage, int layer) : stage_(stage), config_(stage.config), layer_(layer) {}
  virtual ~Sublayer() = default;

  // Throws Error if the devices cannot run its sizes, or the ranks cannot divide them.
  virtual void CheckSizes(const SizeCheck& check) const = 0;
  // Raises the sizes of the scratch memory that all layers share to what it needs.
  virtual void Require(ScratchSizes& sizes) const = 0;
  // The least that it reads in a decode step, of weights and of its cache. A mean need not be a whole number.
  virtual double BytesRead(const Checkpoint& checkpoint, const LayerWork& work) const = 0;
  // About how many kernels it launches on a GPU, for the size of a graph.
  virtual int EstimateKernels(int rows) const = 0;

  virtual void PlaceWeights(WeightPlacer& place) = 0;

  // Reads `activations.hidden.normed`, adds its result to the residual stream, and norms that by `next_norm`.
  virtual void Run(LayerContext& context, const float* next_norm) const = 0;

 protected:
  // Dummy layers together add less to the residual stream than the embedding put there. So rows stay as different as
  // their tokens, and route as independent rows would, where full-strength attention would draw them together.
  float DummyResidualGain() const { return 1 / std::sqrt(2 * static_cast<float>(config_.LayerCount())); }

  const Stage& stage_;
  const Architecture& config_;
  int layer_;
};

class Attention : public Sublayer {
 public:
  using Sublayer::Sublayer;

  virtual void PlaceCache(size_t pages, Arena& arena) = 0;
  virtual std::vector<CacheArray> CacheArrays() const = 0;
  // What it keeps for each slot, outside the paged cache...
  virtual void PlaceStates(Arena& /*arena*/) {}
  // ...and the part of that which a sequence needs to go on from the end of a page.
  virtual std::vector<CacheArray> StateArrays() const { return {}; }
  // How many different caches the ranks hold. Each rank's is that of the rank so many before it.
  virtual int CacheShards() const = 0;
  // Writes the cache for the input `x`, and attends to nothing.
  virtual void WriteCache(LayerContext& context, const Normed& x) const = 0;
  // For benchmarks: stands in for a prefill of every page.
  virtual void RandomizeCache(BenchmarkSupport& support, size_t pages, uint64_t key) const = 0;

 protected:
  // Adds `o` times `activations.attended` to the residual stream.
  static void ProjectOutput(LayerContext& context, const Matrix& o, const float* next_norm) {
    context.ops.AddRowParallel(ProjectOp{.rows = context.pass.rows.count,
                                         .x = context.activations.attended,
                                         .weights = o,
                                         .out = context.activations.hidden,
                                         .next_norm = next_norm});
  }

  // Its `pass` is left for each run to set.
  RecentRows PlaceRings(int width, Arena& arena) const {
    RecentRows recent{.width = width, .rewind = stage_.rewind};
    recent.rings = arena.Take<Bf16>(RingValues(recent));
    return recent;
  }
  size_t RingValues(const RecentRows& recent) const {
    return static_cast<size_t>(stage_.slots) * recent.RingLength() * recent.width;
  }
};

class Ffn : public Sublayer {
 public:
  using Sublayer::Sublayer;

  // Those of its own, which outlast the layer's turn.
  virtual void PlaceActivations(Arena& /*arena*/) {}
  // [rows, experts_per_token] The experts that it chose in its last run, or null if it has none.
  virtual const int32_t* ChosenExperts() const { return nullptr; }
};

std::unique_ptr<Attention> MakeMla(const Stage& stage, int layer);
std::unique_ptr<Attention> MakeGqa(const Stage& stage, int layer);
std::unique_ptr<Attention> MakeKda(const Stage& stage, int layer);
std::unique_ptr<Ffn> MakeDenseFfn(const Stage& stage, int layer);
std::unique_ptr<Ffn> MakeMoe(const Stage& stage, int layer);

}  // namespace winnow
