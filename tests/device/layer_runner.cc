#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <set>
#include <utility>

#include "device/largest.h"
#include "device/layer_case.h"

namespace winnow::test {
namespace {

using Place = std::pair<int, int>;  // A slot and a position.

// Shuffled pages for the given places, and a few that belong to nobody. All other entries of the table are -1.
class Paging {
 public:
  Paging(Device& device, const std::set<Place>& places) : table_(device, Assign(places), "the page table") {}

  PageTable view() const { return {table_.data(), stride_}; }
  size_t pages() const { return pages_; }

  // The page and the offset.
  std::pair<int, int> Locate(Place place) const {
    return {entries_[place.first * stride_ + place.second / kPageTokens], place.second % kPageTokens};
  }

 private:
  const Ints& Assign(const std::set<Place>& places) {
    std::set<Place> needed;
    for (const auto& [slot, position] : places) {
      needed.emplace(slot, position / kPageTokens);
      stride_ = std::max(stride_, position / kPageTokens + 2);
    }
    pages_ = needed.size() + 3;
    Ints free(pages_);
    std::iota(free.begin(), free.end(), 0);
    std::shuffle(free.begin(), free.end(), std::mt19937(pages_));
    entries_.assign(size_t{LayerCase::kSlots} * stride_, -1);
    for (const auto& [slot, page] : needed) {
      entries_[slot * stride_ + page] = free.back();
      free.pop_back();
    }
    return entries_;
  }

  int stride_ = 1;
  size_t pages_ = 0;
  Ints entries_;
  Array<int32_t> table_;
};

struct HiddenArrays {
  Hidden view(int width) const {
    return {residual.data(), {values.data(), squares.data(), width, LayerCase::kEpsilon}};
  }

  Array<Bf16> residual;
  Array<Bf16> values;
  Array<float> squares;
};

template <typename T>
Doubles LineOf(const std::vector<T>& array, size_t row, size_t width) {
  return ToDoubles(&array[row * width], width);
}

// Whether a vector has the least scale that fits, which puts its peak in the top octave of FP8.
bool FillsFp8(const Doubles& codes) {
  return std::any_of(codes.begin(), codes.end(), [](double code) { return std::abs(code) >= kFp8Max / 2; });
}

}  // namespace

// The weights are loaded when they are first used.
struct LayerRunner::Parameters {
  Matrix operator[](Weight weight) {
    if (!matrices.contains(weight)) matrices.try_emplace(weight, device, layer.Weights(weight));
    return matrices.at(weight).view();
  }

  const float* operator[](Vector vector) {
    return vectors.try_emplace(vector, device, layer.Values(vector)).first->second.data();
  }

  Device& device;
  LayerCase layer;
  std::map<Weight, LoadedMatrix> matrices;
  std::map<Vector, Array<float>> vectors;
};

class LayerRunner::Batch {
 public:
  Batch(Parameters& parameters, const Ints& ids)
      : weights_(parameters),
        device_(parameters.device),
        layer_(parameters.layer),
        ids_(ids),
        rows_(static_cast<int>(ids.size())),
        outputs_(ids.size()) {
    for (int row = 0; row < rows_; ++row) {
      if (!LayerCase::IsDead(ids[row])) live_.push_back(row);
    }
  }

  Outputs Run(LayerOp op) && {
    Dispatch(op);
    return TakeOutputs();
  }

  Outputs RunUnfusedMoe() && {
    Moe(/*fused=*/false);
    return TakeOutputs();
  }

 private:
  Outputs TakeOutputs() {
    EXPECT_EQ(faults_, 0) << "the first: " << first_fault_;
    return std::move(outputs_);
  }

  void Dispatch(LayerOp op) {
    switch (op) {
      case LayerOp::kGather:
        return Gather();
      case LayerOp::kJoin:
        return Join();
      case LayerOp::kProject:
      case LayerOp::kProjectFresh:
        return Project(op == LayerOp::kProject);
      case LayerOp::kScore:
        return Score();
      case LayerOp::kSelect:
        return Select();
      case LayerOp::kAttend:
        return Attend();
      case LayerOp::kDense:
        return Mlp();
      case LayerOp::kSparse:
        return Moe(/*fused=*/true);
      case LayerOp::kLogits:
        return Logits();
      default:
        return Prepare(op);
    }
  }

  void Check(bool holds, int row, const char* fault, size_t at = 0) {
    if (!holds && faults_++ == 0) first_fault_ = fmt::format("{} (row {}, at {})", fault, row, at);
  }

  size_t Size(int width) const { return static_cast<size_t>(rows_) * width; }

  // [rows, width], with line(id) at the start of each live row and poison elsewhere.
  template <typename Line>
  auto Stack(int width, const Line& line) const {
    using T = typename decltype(line(0))::value_type;
    std::vector<T> values = Poisoned<T>(Size(width));
    for (const size_t row : live_) std::ranges::copy(line(ids_[row]), &values[row * width]);
    return Array<T>(device_, values);
  }

  template <typename Position>
  RowArrays MakeRows(const Position& position) const {
    Ints slots(rows_, -1);
    Ints positions(rows_, -1);
    Ints tokens(rows_, -1);
    for (const int row : live_) {
      slots[row] = LayerCase::Slot(ids_[row]);
      positions[row] = position(ids_[row]);
      tokens[row] = LayerCase::Token(ids_[row]);
    }
    return {device_, slots, positions, tokens};
  }

  RowArrays ReadingRows() const {
    return MakeRows([&](int id) { return layer_.ReadPosition(id); });
  }

  HiddenArrays Inputs() const {
    return {Stack(layer_.hidden, [&](int id) { return layer_.Input(id).residual; }),
            Stack(layer_.hidden, [&](int id) { return layer_.Input(id).values; }),
            Stack(layer_.hidden / kNormTile, [&](int id) { return layer_.Input(id).squares; })};
  }

  HiddenArrays BlankHidden() const {
    return {{device_, Size(layer_.hidden), "the residual"},
            {device_, Size(layer_.hidden), "the normed values"},
            {device_, Size(layer_.hidden / kNormTile), "the squares"}};
  }

  Array<Bf16> Embeddings() const {
    std::vector<Bf16> table;
    for (int token = 0; token < LayerCase::kTokens; ++token) {
      std::ranges::copy(layer_.Embedding(token), std::back_inserter(table));
    }
    return {device_, table};
  }

  template <typename T>
  void Emit(const char* name, const Array<T>& array, int width, Precision precision, int roundings_before = 0) {
    const std::vector<T> values = array.Read();
    for (const int row : live_) outputs_[row][name] = {LineOf(values, row, width), precision, roundings_before};
  }

  // The normed form must follow from the residual as the device itself rounded it.
  void EmitHidden(const HiddenArrays& hidden, Precision precision, int roundings_before = 0) {
    Emit("residual", hidden.residual, layer_.hidden, precision, roundings_before);
    Emit("normed values", hidden.values, layer_.hidden, Precision::kCheckedByRunner);
    Emit("squares", hidden.squares, layer_.hidden / kNormTile, Precision::kCheckedByRunner);
    const Floats norm = layer_.Values(Vector::kNextNorm);
    for (const int row : live_) {
      const Doubles& x = outputs_[row]["residual"].values;
      const Doubles& values = outputs_[row]["normed values"].values;
      const Doubles& squares = outputs_[row]["squares"].values;
      for (size_t i = 0; i < x.size(); ++i) {
        Check(values[i] == ToFloat(ToBf16(static_cast<float>(x[i]) * norm[i])), row, "normed value is not x * w", i);
        if (i % kNormTile != 0) continue;
        const double sum = std::inner_product(&x[i], &x[i] + kNormTile, &x[i], 0.0);
        Check(std::abs(squares[i / kNormTile] - sum) <= kNormTile * 0x1p-23 * sum, row, "wrong sum of squares", i);
      }
    }
  }

  void TreatAllAsLive() {
    live_.resize(rows_);
    std::iota(live_.begin(), live_.end(), 0);
  }

  void Gather() {
    const Array<Bf16> source = Embeddings();
    const RowArrays rows = ReadingRows();
    const HiddenArrays out = BlankHidden();
    device_.Run(
        GatherOp{rows_, source.data(), rows.token.data(), out.view(layer_.hidden), weights_[Vector::kNextNorm]});
    TreatAllAsLive();
    EmitHidden(out, Precision::kExact);
  }

  void Join() {
    const Array<Bf16> embedding = Embeddings();
    const RowArrays rows = ReadingRows();
    const HiddenArrays state = Inputs();
    const Array<Bf16> out(device_, Size(2 * layer_.hidden), "the joined input");
    device_.Run(JoinDraftInputOp{rows.view(), embedding.data(), weights_[Vector::kOtherNorm],
                                 state.view(layer_.hidden).normed, weights_[Vector::kNextNorm], out.data()});
    Emit("joined", out, 2 * layer_.hidden, Precision::kBf16);
  }

  void Project(bool add) {
    const auto x = Stack(layer_.heads * layer_.value_dim, [&](int id) { return layer_.ProjectionInput(id); });
    const HiddenArrays out = add ? Inputs() : BlankHidden();
    device_.Run(ProjectOp{rows_, x.data(), weights_[Weight::kProjection], add, out.view(layer_.hidden),
                          weights_[Vector::kNextNorm]});
    EmitHidden(out, Precision::kBf16);
  }

  Place WritePlace(int row) const { return {LayerCase::Slot(ids_[row]), LayerCase::WritePosition(ids_[row])}; }

  // Of a page and a token in it.
  size_t KeyOffset(std::pair<size_t, size_t> at) const {
    return (at.first * kPageTokens + at.second) * LatentKeyBytes(layer_.cache);
  }

  void Prepare(LayerOp kind) {
    std::set<Place> places;
    for (const int row : live_) places.insert(WritePlace(row));
    const Paging paging(device_, places);
    const RowArrays rows = MakeRows(LayerCase::WritePosition);
    const HiddenArrays x = Inputs();
    const Array<double> frequencies(device_, LayerCase::Frequencies(false));
    const Array<double> index_frequencies(device_, LayerCase::Frequencies(true));
    const Array<Bf16> queries(device_, Size(layer_.heads * kKeyDim), "the queries");
    const Array<Fp8> index_queries(device_, Size(layer_.index_heads * kIndexDim), "the index queries");
    const Array<float> index_weights(device_, Size(layer_.index_heads), "the index weights");
    const Array<std::byte> latent_cache(device_, KeyOffset({paging.pages(), 0}), "the latent cache");
    const Array<IndexPage> index_cache(device_, paging.pages(), "the index cache");

    PrepareMlaOp op{
        .rows = rows.view(),
        .x = x.view(layer_.hidden).normed,
        .attention = {layer_.heads, weights_[Weight::kQueryA], weights_[Vector::kQueryNorm], weights_[Weight::kQueryB],
                      weights_[Weight::kKeyValueA], weights_[Vector::kKeyNorm], weights_[Weight::kKeyUp]},
        .rope = {frequencies.data(), layer_.interleaved},
        .index_rope = {index_frequencies.data(), layer_.index_interleaved},
        .page_table = paging.view()};
    if (MakesQueries(kind)) op.queries = queries.data();
    if (MakesIndexQueries(kind)) op.index_queries = {layer_.index_heads, index_queries.data(), index_weights.data()};
    if (MakesKey(kind)) op.latent_cache = {latent_cache.data(), layer_.cache};
    if (MakesIndexKey(kind)) {
      op.indexer = {weights_[Weight::kIndexQuery], weights_[Weight::kIndexKey], weights_[Vector::kIndexNorm],
                    weights_[Vector::kIndexBias], weights_[Weight::kIndexWeights]};
      op.index_cache = index_cache.data();
    }
    device_.Run(op);

    if (MakesQueries(kind)) Emit("queries", queries, layer_.heads * kKeyDim, Precision::kBf16, 2);
    if (MakesIndexQueries(kind)) EmitIndexQueries(index_queries, index_weights);
    if (MakesKey(kind)) EmitKeys(latent_cache.Read(), paging);
    if (MakesIndexKey(kind)) EmitIndexKeys(index_cache.Read(), paging);
  }

  // The codes are compared times their weight, which undoes a different choice of scale.
  void EmitIndexQueries(const Array<Fp8>& queries, const Array<float>& weights) {
    Emit("index weights", weights, layer_.index_heads, Precision::kFloatTimesScale);
    const std::vector<Fp8> codes = queries.Read();
    for (const int row : live_) {
      Output& out = outputs_[row]["weighted index queries"] = {{}, Precision::kFp8, 1};
      for (int h = 0; h < layer_.index_heads; ++h) {
        const Doubles head = LineOf(codes, row * layer_.index_heads + h, kIndexDim);
        const double weight = outputs_[row]["index weights"].values[h];
        Check(FillsFp8(head), row, "an index query's scale is too large", h);
        for (const double code : head) out.values.push_back(code * weight);
      }
    }
  }

  void EmitKeys(std::vector<std::byte> cache, const Paging& paging) {
    for (const int row : live_) {
      std::byte* key = &cache[KeyOffset(paging.Locate(WritePlace(row)))];
      outputs_[row]["key"] = {layer_.DecodeKey(key),
                              layer_.cache == CacheFormat::kBf16 ? Precision::kBf16 : Precision::kFp8};
      for (int i = 0; i < kLatentDim && layer_.cache == CacheFormat::kFp8; i += kKeyScaleDims) {
        const Doubles codes = ToDoubles(reinterpret_cast<const Fp8*>(key) + i, kKeyScaleDims);
        Check(FillsFp8(codes), row, "a key's scale is too large", i);
      }
      std::memset(key, 0xFF, LatentKeyBytes(layer_.cache));
    }
    Check(IsPoison(cache.data(), cache.size()), -1, "a stray write to the latent cache");
  }

  void EmitIndexKeys(std::vector<IndexPage> cache, const Paging& paging) {
    for (const int row : live_) {
      const auto [page, offset] = paging.Locate(WritePlace(row));
      Doubles key = ToDoubles(cache[page].keys[offset], kIndexDim);
      float& scale = cache[page].scales[offset];
      int exponent = 0;
      Check(FillsFp8(key) && std::frexp(scale, &exponent) == 0.5F, row, "an index key has the wrong scale");
      for (double& value : key) value *= scale;
      outputs_[row]["index key"] = {key, Precision::kFp8};
      std::ranges::fill(cache[page].keys[offset], Fp8{0xFF});
      std::memset(&scale, 0xFF, sizeof scale);
    }
    Check(IsPoison(cache.data(), cache.size() * sizeof(IndexPage)), -1, "a stray write to the index cache");
  }

  int ScoreStride() const { return RoundUp(layer_.context, kPageTokens); }
  int ScoredCount(int id) const {
    return LayerCase::IsDead(id) || layer_.ReadPosition(id) < layer_.top_k ? 0 : layer_.ReadPosition(id) + 1;
  }

  void Score() {
    std::set<Place> places;
    for (const int row : live_) {
      for (int s = 0; s <= layer_.ReadPosition(ids_[row]); ++s) places.emplace(LayerCase::Slot(ids_[row]), s);
    }
    const Paging paging(device_, places);
    auto pages = Poisoned<IndexPage>(paging.pages());
    for (const auto& [slot, s] : places) {
      const auto [page, offset] = paging.Locate({slot, s});
      std::ranges::copy(LayerCase::CachedIndexKey(slot, s), pages[page].keys[offset]);
      pages[page].scales[offset] = LayerCase::CachedIndexScale(slot, s);
    }
    const Array<IndexPage> cache(device_, pages);
    const RowArrays rows = ReadingRows();
    const auto codes = Stack(layer_.index_heads * kIndexDim, [&](int id) { return layer_.IndexQueryCodes(id); });
    const auto weights = Stack(layer_.index_heads, [&](int id) { return layer_.IndexQueryWeights(id); });
    const Array<float> scores(device_, Size(ScoreStride()), "the scores");
    device_.Run(ScoreKeysOp{.rows = rows.view(),
                            .queries = {layer_.index_heads, codes.data(), weights.data()},
                            .cache = cache.data(),
                            .page_table = paging.view(),
                            .top_k = layer_.top_k,
                            .scores = scores.data(),
                            .stride = ScoreStride()});

    const Floats values = scores.Read();
    for (size_t row = 0; row < ids_.size(); ++row) {
      const float* line = &values[row * ScoreStride()];
      if (const int count = ScoredCount(ids_[row]); count > 0) {
        outputs_[row]["scores"] = {ToDoubles(line, count),
                                   rows_ > kMaxExactRows ? Precision::kFp8Sum : Precision::kFloat};
      } else {
        Check(IsPoison(line, ScoreStride() * sizeof(float)), static_cast<int>(row), "a skipped row got scores");
      }
    }
  }

  void Select() {
    const RowArrays rows = ReadingRows();
    const auto scores =
        Stack(ScoreStride(), [&](int id) { return ScoredCount(id) > 0 ? layer_.Scores(id) : Floats(); });
    const Array<int32_t> selection(device_, Ints(Size(layer_.top_k), -2), "the selection");
    device_.Run(SelectKeysOp{rows.view(), scores.data(), ScoreStride(), layer_.top_k, selection.data()});
    TreatAllAsLive();
    Emit("selection", selection, layer_.top_k, Precision::kExact);
  }

  void Attend() {
    std::set<Place> places;
    for (const int row : live_) {
      for (const int s : layer_.Selection(ids_[row])) places.emplace(LayerCase::Slot(ids_[row]), s);
    }
    const Paging paging(device_, places);
    auto keys = Poisoned<std::byte>(KeyOffset({paging.pages(), 0}));
    for (const auto& [slot, s] : places)
      std::ranges::copy(layer_.CachedKey(slot, s), &keys[KeyOffset(paging.Locate({slot, s}))]);
    const Array cache(device_, keys);
    // Some rows are ahead of their selection, as drafts are.
    const RowArrays rows = MakeRows([&](int id) { return layer_.ReadPosition(id) + id % 4; });
    const auto queries = Stack(layer_.heads * kKeyDim, [&](int id) { return layer_.Queries(id); });
    const auto selection = Stack(layer_.top_k, [&](int id) { return layer_.Selection(id); });
    const Array<Bf16> out(device_, Size(layer_.heads * layer_.value_dim), "the attention's output");
    device_.Run(MlaOp{rows.view(),
                      layer_.heads,
                      queries.data(),
                      selection.data(),
                      layer_.top_k,
                      {cache.data(), layer_.cache},
                      paging.view(),
                      LayerCase::kAttentionScale,
                      weights_[Weight::kValueUp],
                      out.data()});
    // The sum is rounded, and on a GPU so are the probabilities.
    Emit("attention", out, layer_.heads * layer_.value_dim, Precision::kBf16, 2);
  }

  void Mlp() {
    const RowArrays rows = ReadingRows();
    const HiddenArrays arrays = Inputs();
    const Hidden hidden = arrays.view(layer_.hidden);
    device_.Run(MlpOp{.rows = rows.view(),
                      .x = hidden.normed,
                      .weights = {weights_[Weight::kDenseGateUp], weights_[Weight::kDenseDown]},
                      .out = hidden,
                      .next_norm = weights_[Vector::kNextNorm]});
    EmitHidden(arrays, Precision::kBf16, 1);
  }

  void Moe(bool fused) {
    const RowArrays rows = ReadingRows();
    const HiddenArrays arrays = Inputs();
    const Hidden hidden = arrays.view(layer_.hidden);
    const int k = layer_.experts_per_token;
    const Array<int32_t> chosen(device_, Ints(Size(k), -2), "the chosen experts");
    const Router router = {weights_[Weight::kRouter], weights_[Vector::kRouterBias], k,
                           layer_.normalize,          LayerCase::kRoutedScale,       layer_.groups,
                           layer_.groups_per_token};
    const MoeBuffers moe = {k, chosen.data()};
    const RouteOp route = {rows.view(), hidden.normed, router, moe};
    ExpertsOp experts = {
        rows.view(), hidden.normed, {weights_[Weight::kExpertGateUp], weights_[Weight::kExpertDown]}, {}, moe};
    if (layer_.shared_width > 0) experts.shared = {weights_[Weight::kSharedGateUp], weights_[Weight::kSharedDown]};
    const CombineOp combine = {rows.view(), moe, layer_.shared_width > 0, true, hidden, weights_[Vector::kNextNorm]};
    if (fused) {
      device_.Run(std::array<Op, 3>{route, experts, combine});
    } else {
      RunInTwoHalves(route, experts, combine, chosen);
    }
    EmitHidden(arrays, Precision::kBf16, 1);
    EmitExperts(chosen.Read());
  }

  // The even experts and then the odd ones, as if they were on two devices.
  void RunInTwoHalves(RouteOp route, ExpertsOp experts, CombineOp combine, const Array<int32_t>& chosen) {
    const int k = layer_.experts_per_token;
    const Array<float> weights(device_, Size(k), "the experts' weights");
    const Array<Bf16> outputs(device_, Size((k + 1) * layer_.hidden), "the experts' outputs");
    route.moe = experts.moe = combine.moe = {k, chosen.data(), weights.data(), outputs.data()};
    device_.Run(route);
    for (const int parity : {0, 1}) {
      Ints choices = chosen.Read();
      std::ranges::replace_if(choices, [&](int expert) { return expert % 2 != parity; }, -1);
      const Array<int32_t> half(device_, choices);
      experts.moe.chosen = half.data();
      if (parity == 1) experts.shared = {};
      device_.Run(experts);
      device_.Synchronize();
    }
    device_.Run(combine);
    device_.Synchronize();
  }

  // Each choice must be the best one left, as far as FP32 can tell: a logit may be off by 2e-5, and so a score by 5e-6.
  bool FollowFromBestGroups(const Doubles& experts, const Doubles& biased) const {
    constexpr double kNearTie = 1e-5;
    const auto follow_from = [&](const Doubles& group_scores) {
      Doubles left = WithinGroups(layer_, biased, Largest(group_scores, layer_.groups_per_token));
      for (const double choice : experts) {
        const auto expert = static_cast<int>(choice);
        if (expert < 0 || expert >= layer_.experts || left[expert] < std::ranges::max(left) - kNearTie) return false;
        left[expert] = -HUGE_VAL;
      }
      return true;
    };
    // Any one group may win a near tie, between sums of two scores.
    for (int group = 0; group < layer_.groups; ++group) {
      Doubles group_scores = GroupScores(layer_, biased);
      group_scores[group] += 2 * kNearTie;
      if (follow_from(group_scores)) return true;
    }
    return false;
  }

  void EmitExperts(const Ints& chosen) {
    const Floats router = layer_.Weights(Weight::kRouter).Values(0);
    const Floats bias = layer_.Values(Vector::kRouterBias);
    for (int row = 0; row < rows_; ++row) {
      Doubles experts = LineOf(chosen, row, layer_.experts_per_token);
      if (LayerCase::IsDead(ids_[row])) {
        Check(experts == Doubles(experts.size(), -1), row, "a dead row's experts are not -1");
        continue;
      }
      Doubles biased = RouterScores(layer_, router, ids_[row]);
      for (int e = 0; e < layer_.experts; ++e) biased[e] += bias[e];
      Check(FollowFromBestGroups(experts, biased), row, "these are not the best experts of the best groups, in order");
      std::ranges::sort(experts);
      outputs_[row]["experts"] = {experts};
    }
  }

  // Batches of odd size take their rows backwards.
  void Logits() {
    TreatAllAsLive();
    const bool backwards = rows_ % 2 == 1;
    const HiddenArrays x = Inputs();
    const Array<int32_t> index(device_, Ints(live_.rbegin(), live_.rend()));
    const Array<float> logits(device_, Size(layer_.vocabulary), "the logits");
    device_.Run(LogitsOp{rows_, x.view(layer_.hidden).normed, backwards ? index.data() : nullptr,
                         weights_[Weight::kHead], logits.data()});
    Emit("logits", logits, layer_.vocabulary, Precision::kFloat);
    if (backwards) std::ranges::reverse(outputs_);
  }

  Parameters& weights_;
  Device& device_;
  const LayerCase& layer_;
  const Ints& ids_;
  int rows_;
  Ints live_;
  Outputs outputs_;
  int faults_ = 0;
  std::string first_fault_;
};

LayerRunner::LayerRunner(Device& device, const LayerCase& layer, int max_rows)
    : parameters_(new Parameters{device, layer}) {
  device.ReserveWorkspace(layer.WorkloadFor(max_rows));
}

LayerRunner::~LayerRunner() = default;

Outputs LayerRunner::Run(LayerOp op, const Ints& ids) { return Batch(*parameters_, ids).Run(op); }

Outputs LayerRunner::RunUnfusedMoe(const Ints& ids) { return Batch(*parameters_, ids).RunUnfusedMoe(); }

}  // namespace winnow::test
