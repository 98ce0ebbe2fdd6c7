#include <algorithm>
#include <cmath>
#include <complex>
#include <numeric>
#include <utility>

#include "device/largest.h"
#include "device/layer_case.h"

namespace winnow::test {
namespace {

template <typename Function>
Doubles Map(Doubles x, const Function& function) {
  for (size_t i = 0; i < x.size(); ++i) x[i] = function(x[i], i);
  return x;
}

Doubles Rounded(const Doubles& x) {
  return Map(x, [](double v, size_t) { return ToFloat(ToBf16(static_cast<float>(v))); });
}

Doubles Times(const Doubles& x, double factor) {
  return Map(x, [&](double v, size_t) { return v * factor; });
}

Doubles Times(const Doubles& x, const Floats& factors) {
  return Map(x, [&](double v, size_t i) { return v * factors[i]; });
}

Doubles Plus(const Doubles& x, const Doubles& y) {
  return Map(x, [&](double v, size_t i) { return v + y[i]; });
}

Doubles Slice(const Doubles& x, int first, int count) { return {x.begin() + first, x.begin() + first + count}; }
void Append(Doubles& to, const Doubles& x) { to.insert(to.end(), x.begin(), x.end()); }
double Dot(const Doubles& x, const Doubles& y) { return std::inner_product(x.begin(), x.end(), y.begin(), 0.0); }

double InverseRms(const Doubles& x, double epsilon = LayerCase::kEpsilon) {
  return 1 / std::sqrt(Dot(x, x) / static_cast<double>(x.size()) + epsilon);
}

Doubles Rms(const Doubles& x, const Floats& norm) { return Times(Times(x, norm), InverseRms(x)); }

Doubles NormedValue(const NormedRow& row) { return Times(ToDoubles(row.values), InverseRms(ToDoubles(row.residual))); }

// Rotates the first kRopeDim values.
Doubles Turned(Doubles x, int position, bool indexer, bool interleaved) {
  const Doubles frequencies = LayerCase::Frequencies(indexer);
  for (size_t i = 0; i < frequencies.size(); ++i) {
    const size_t first = interleaved ? 2 * i : i;
    const size_t second = interleaved ? 2 * i + 1 : i + frequencies.size();
    const auto turned = std::complex(x[first], x[second]) * std::polar(1.0, position * frequencies[i]);
    x[first] = turned.real();
    x[second] = turned.imag();
  }
  return x;
}

// The values after a trip through FP8, and their scale.
std::pair<Doubles, double> Quantized(const Doubles& x) {
  double peak = 1e-4;
  for (const double v : x) peak = std::max(peak, std::abs(v));
  const double scale = std::exp2(std::ceil(std::log2(peak / 448)));
  return {Map(x, [&](double v, size_t) { return ToFloat(ToFp8(static_cast<float>(v / scale))) * scale; }), scale};
}

class Oracle {
 public:
  explicit Oracle(const LayerCase& layer) : layer_(layer) {}

  RowOutputs Run(LayerOp op, int id) {
    const bool dead = LayerCase::IsDead(id);
    const NormedRow input = layer_.Input(id);
    const Doubles x = NormedValue(input);
    const Doubles residual = ToDoubles(input.residual);
    const auto hidden = [](const Doubles& sum) { return RowOutputs{{"residual", {Rounded(sum)}}}; };

    if (op == LayerOp::kGather) {
      return hidden(dead ? Doubles(layer_.hidden) : ToDoubles(layer_.Embedding(LayerCase::Token(id))));
    }
    if (op == LayerOp::kSelect) return Select(id);
    if (op == LayerOp::kLogits) return {{"logits", {Apply(Weight::kHead, x)}}};
    if (dead) return {};
    switch (op) {
      case LayerOp::kJoin: {
        Doubles joined = Rms(ToDoubles(layer_.Embedding(LayerCase::Token(id))), layer_.Values(Vector::kOtherNorm));
        Append(joined, Rms(x, layer_.Values(Vector::kNextNorm)));
        return {{"joined", {Rounded(joined)}}};
      }
      case LayerOp::kProject:
        return hidden(Plus(residual, Apply(Weight::kProjection, ToDoubles(layer_.ProjectionInput(id)))));
      case LayerOp::kProjectFresh:
        return hidden(Apply(Weight::kProjection, ToDoubles(layer_.ProjectionInput(id))));
      case LayerOp::kScore:
        return Score(id);
      case LayerOp::kAttend:
        return Attend(id);
      case LayerOp::kDense:
        return hidden(Plus(residual, Mlp(Weight::kDenseGateUp, Weight::kDenseDown, 0, x)));
      case LayerOp::kSparse:
        return Sparse(id, x, residual);
      default:
        return Prepare(op, LayerCase::WritePosition(id), x);
    }
  }

 private:
  const Floats& Weights(Weight weight, int index = 0) {
    Floats& values = weights_[{weight, index}];
    if (values.empty()) values = layer_.Weights(weight).Values(index);
    return values;
  }

  Doubles Apply(Weight weight, const Doubles& x, int index = 0) { return Product(Weights(weight, index), x); }

  RowOutputs Prepare(LayerOp op, int position, const Doubles& x) {
    RowOutputs out;
    const Doubles raw = Apply(Weight::kQueryA, x);
    const Doubles latent = Times(Rounded(Times(raw, layer_.Values(Vector::kQueryNorm))), InverseRms(raw));
    if (MakesQueries(op)) {
      const Doubles heads = Rounded(Apply(Weight::kQueryB, latent));
      for (int h = 0; h < layer_.heads; ++h) {
        const int first = h * (layer_.nope_dim + kRopeDim);
        const Doubles rope = Slice(heads, first + layer_.nope_dim, kRopeDim);
        Append(out["queries"].values, Rounded(Apply(Weight::kKeyUp, Slice(heads, first, layer_.nope_dim), h)));
        Append(out["queries"].values, Rounded(Turned(rope, position, false, layer_.interleaved)));
      }
    }
    if (MakesIndexQueries(op)) {
      const Doubles heads = Apply(Weight::kIndexQuery, latent);
      const Doubles weights = Times(Apply(Weight::kIndexWeights, x), 1 / std::sqrt(layer_.index_heads * 128.0));
      for (int h = 0; h < layer_.index_heads; ++h) {
        const Doubles head = Slice(heads, h * kIndexDim, kIndexDim);
        const auto [values, scale] = Quantized(Turned(head, position, true, layer_.index_interleaved));
        Append(out["weighted index queries"].values, Times(values, weights[h]));
        out["index weights"].values.push_back(weights[h] * scale);
      }
    }
    if (MakesKey(op)) {
      const Doubles key = Apply(Weight::kKeyValueA, x);
      Doubles cached = Rms(Slice(key, 0, kLatentDim), layer_.Values(Vector::kKeyNorm));
      Append(cached, Turned(Slice(key, kLatentDim, kRopeDim), position, false, layer_.interleaved));
      out["key"].values = layer_.DecodeKey(layer_.EncodeKey(cached).data());
    }
    if (MakesIndexKey(op)) {
      Doubles key = Apply(Weight::kIndexKey, x);
      key = Plus(key, Doubles(kIndexDim, -std::accumulate(key.begin(), key.end(), 0.0) / kIndexDim));
      key = Times(Times(key, InverseRms(key, 1e-6)), layer_.Values(Vector::kIndexNorm));
      key = Plus(key, ToDoubles(layer_.Values(Vector::kIndexBias)));
      out["index key"].values = Quantized(Turned(key, position, true, layer_.index_interleaved)).first;
    }
    return out;
  }

  RowOutputs Score(int id) const {
    if (layer_.ReadPosition(id) < layer_.top_k) return {};
    const int slot = LayerCase::Slot(id);
    const Doubles codes = ToDoubles(layer_.IndexQueryCodes(id));
    const Floats queries(codes.begin(), codes.end());
    const Doubles weights = ToDoubles(layer_.IndexQueryWeights(id));
    Doubles scores;
    for (int s = 0; s <= layer_.ReadPosition(id); ++s) {
      const Doubles dots = Product(queries, ToDoubles(LayerCase::CachedIndexKey(slot, s)));
      scores.push_back(Dot(weights, Map(dots, [](double v, size_t) { return std::max(v, 0.0); })) *
                       LayerCase::CachedIndexScale(slot, s));
    }
    return {{"scores", {scores}}};
  }

  RowOutputs Select(int id) const {
    Ints selection = LayerCase::IsDead(id) ? Ints() : Largest(ToDoubles(layer_.Scores(id)), layer_.top_k);
    selection.resize(layer_.top_k, -1);
    return {{"selection", {ToDoubles(selection)}}};
  }

  RowOutputs Attend(int id) {
    std::vector<Doubles> keys;
    for (const int s : layer_.Selection(id)) {
      keys.push_back(layer_.DecodeKey(layer_.CachedKey(LayerCase::Slot(id), s).data()));
    }
    const Doubles queries = ToDoubles(layer_.Queries(id));
    Doubles out;
    for (int h = 0; h < layer_.heads; ++h) {
      const Doubles query = Slice(queries, h * kKeyDim, kKeyDim);
      Doubles sum(kLatentDim);
      double total = 0;
      for (const Doubles& key : keys) {
        const double weight = std::exp(LayerCase::kAttentionScale * Dot(query, key));
        for (int i = 0; i < kLatentDim; ++i) sum[i] += weight * key[i];
        total += weight;
      }
      Append(out, Rounded(Apply(Weight::kValueUp, Rounded(Times(sum, keys.empty() ? 0 : 1 / total)), h)));
    }
    return {{"attention", {out}}};
  }

  Doubles Mlp(Weight gate_up, Weight down, int expert, const Doubles& x) {
    const Doubles both = Apply(gate_up, x, expert);
    const int width = static_cast<int>(both.size() / 2);
    const auto gated = [&](double gate, size_t i) { return gate / (1 + std::exp(-gate)) * both[width + i]; };
    return Apply(down, Rounded(Map(Slice(both, 0, width), gated)), expert);
  }

  RowOutputs Sparse(int id, const Doubles& x, Doubles sum) {
    const Doubles scores = RouterScores(layer_, Weights(Weight::kRouter), id);
    const Doubles biased = Plus(scores, ToDoubles(layer_.Values(Vector::kRouterBias)));
    const Ints groups = Largest(GroupScores(layer_, biased), layer_.groups_per_token);
    const Ints chosen = Largest(WithinGroups(layer_, biased, groups), layer_.experts_per_token);
    double total = 0;
    for (const int expert : chosen) total += scores[expert];
    for (const int expert : chosen) {
      const double weight = LayerCase::kRoutedScale * scores[expert] / (layer_.normalize ? total : 1);
      sum = Plus(sum, Times(Rounded(Mlp(Weight::kExpertGateUp, Weight::kExpertDown, expert, x)), weight));
    }
    if (layer_.shared_width > 0) sum = Plus(sum, Rounded(Mlp(Weight::kSharedGateUp, Weight::kSharedDown, 0, x)));
    return {{"residual", {Rounded(sum)}}, {"experts", {ToDoubles(chosen)}}};
  }

  const LayerCase& layer_;
  std::map<std::pair<Weight, int>, Floats> weights_;
};

}  // namespace

Doubles RouterScores(const LayerCase& layer, const Floats& router, int id) {
  return Map(Product(router, NormedValue(layer.Input(id))), [](double v, size_t) { return 1 / (1 + std::exp(-v)); });
}

Doubles GroupScores(const LayerCase& layer, const Doubles& biased) {
  const ptrdiff_t size = layer.experts / layer.groups;
  Doubles scores(layer.groups);
  for (int group = 0; group < layer.groups; ++group) {
    const Doubles members(biased.begin() + group * size, biased.begin() + (group + 1) * size);
    for (const int best : Largest(members, 2)) scores[group] += members[best];
  }
  return scores;
}

Doubles WithinGroups(const LayerCase& layer, Doubles biased, const Ints& groups) {
  for (int expert = 0; expert < layer.experts; ++expert) {
    if (std::ranges::count(groups, expert * layer.groups / layer.experts) == 0) biased[expert] = -HUGE_VAL;
  }
  return biased;
}

Outputs Reference(const LayerCase& layer, LayerOp op, const Ints& ids) {
  Oracle oracle(layer);
  Outputs outputs;
  for (const int id : ids) outputs.push_back(oracle.Run(op, id));
  return outputs;
}

}  // namespace winnow::test
