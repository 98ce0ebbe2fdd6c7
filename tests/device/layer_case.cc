#include "device/layer_case.h"

#include <algorithm>
#include <cmath>

#include "base/random.h"

namespace winnow::test {
namespace {

enum class Stream : uint8_t { kVector, kEmbedding, kInput, kQueries, kWeights, kPosition, kScores, kKey, kScale };

uint64_t Key(Stream stream, int64_t index) { return DeriveKey(DeriveKey(99, static_cast<uint64_t>(stream)), index); }

template <typename Convert>
auto Normals(uint64_t key, int count, const Convert& convert) {
  std::vector<decltype(convert(0.0F))> values(count);
  for (int i = 0; i < count; ++i) values[i] = convert(RandomNormal(key, i));
  return values;
}

std::vector<Bf16> Bf16Normals(uint64_t key, int count, float deviation = 1) {
  return Normals(key, count, [&](float normal) { return ToBf16(normal * deviation); });
}

std::vector<Fp8> Fp8Normals(uint64_t key, int count) {
  return Normals(key, count, [](float normal) { return ToFp8(normal * 128); });
}

}  // namespace

Workload LayerCase::WorkloadFor(int rows) const {
  return {.rows = rows,
          .logit_rows = rows,
          .vocabulary = vocabulary,
          .hidden = hidden,
          .heads = heads,
          .q_rank = q_rank,
          .nope_dim = nope_dim,
          .index_heads = index_heads,
          .index_top_k = top_k,
          .dense_width = dense_width,
          .expert_width = std::max(expert_width, shared_width),
          .experts = experts,
          .experts_per_token = experts_per_token,
          .project_cols = heads * value_dim,
          .fp8_activations = quantized_inputs && format.format == WeightFormat::kFp8,
          .fp4_activations = quantized_inputs && format == kNvfp4};
}

TestMatrix LayerCase::Weights(Weight weight) const {
  const std::map<Weight, MatrixShape> shapes = {
      {Weight::kProjection, {format, hidden, heads * value_dim}},
      {Weight::kQueryA, {format, q_rank, hidden}},
      {Weight::kQueryB, {format, heads * (nope_dim + kRopeDim), q_rank}},
      {Weight::kKeyValueA, {format, kKeyDim, hidden}},
      {Weight::kKeyUp, {format, kLatentDim, nope_dim, heads, /*gated=*/false, /*transposed=*/true}},
      {Weight::kValueUp, {format, value_dim, kLatentDim, heads}},
      {Weight::kIndexQuery, {format, index_heads * kIndexDim, q_rank}},
      {Weight::kIndexKey, {format, kIndexDim, hidden}},
      {Weight::kIndexWeights, {kBf16, index_heads, hidden}},
      {Weight::kDenseGateUp, {format, 2 * dense_width, hidden, 1, true}},
      {Weight::kDenseDown, {format, hidden, dense_width}},
      {Weight::kSharedGateUp, {shared_format, 2 * shared_width, hidden, 1, true}},
      {Weight::kSharedDown, {shared_format, hidden, shared_width}},
      {Weight::kExpertGateUp, {format, 2 * expert_width, hidden, experts, true}},
      {Weight::kExpertDown, {format, hidden, expert_width, experts}},
      {Weight::kRouter, {kBf16, experts, hidden}},
      {Weight::kHead, {head_format, vocabulary, hidden}},
  };
  using Source = TestMatrix::Source;
  MatrixShape shape = shapes.at(weight);
  shape.quantized_inputs = quantized_inputs;
  return {shape, DeriveKey(7, static_cast<uint64_t>(weight)), randomize ? Source::kRandomize : Source::kWindows};
}

Floats LayerCase::Values(Vector vector) const {
  const auto around = [&](float mean, float deviation, int count) {
    return Normals(Key(Stream::kVector, static_cast<int>(vector)), count,
                   [&](float normal) { return mean + deviation * normal; });
  };
  switch (vector) {
    case Vector::kQueryNorm:
      return around(1, 0.2F, q_rank);
    case Vector::kKeyNorm:
      return around(1, 0.2F, kLatentDim);
    case Vector::kIndexNorm:
      return around(1, 0.2F, kIndexDim);
    case Vector::kIndexBias:
      return around(0, 0.3F, kIndexDim);
    case Vector::kRouterBias:
      return around(router_bias, 0.04F, experts);
    default:
      return around(1, 0.2F, hidden);
  }
}

Doubles LayerCase::Frequencies(bool indexer) {
  Doubles frequencies(kRopeDim / 2);
  for (int i = 0; i < kRopeDim / 2; ++i) frequencies[i] = std::pow(indexer ? 1e4 : 8e6, -2.0 * i / kRopeDim);
  return frequencies;
}

int LayerCase::WritePosition(int id) {
  constexpr int kFirst[kSlots] = {999'997, 0, 61};
  return kFirst[Slot(id)] + id / kSlots * (Slot(id) == 2 ? 3 : 1);
}

int LayerCase::ReadPosition(int id) const {
  const uint32_t draw = RandomBits(Key(Stream::kPosition, 0), id);
  switch (id % 10) {
    case 0:
      return context - 1;
    case 2:
      return top_k;  // The shortest row that must choose.
    case 4:
      return static_cast<int>(draw % top_k);
    case 6:
      return top_k - 1;
    case 8:
      return id % 3;
    default:
      return context - 1 - static_cast<int>(draw % (context / 4));
  }
}

std::vector<Bf16> LayerCase::Embedding(int token) const {
  return Bf16Normals(Key(Stream::kEmbedding, token), hidden, 0.2F);
}

// The residual is small, so that it does not hide errors in what is added to it.
NormedRow LayerCase::Input(int id) const {
  NormedRow row{.residual = Bf16Normals(Key(Stream::kInput, id), hidden, 0.1F * static_cast<float>(1 + id % 4)),
                .squares = Floats(hidden / kNormTile)};
  const Floats norm = Values(Vector::kOtherNorm);
  for (int i = 0; i < hidden; ++i) {
    const float x = ToFloat(row.residual[i]);
    row.values.push_back(ToBf16(x * norm[i]));
    row.squares[i / kNormTile] += x * x;
  }
  return row;
}

std::vector<Bf16> LayerCase::ProjectionInput(int id) const {
  return Bf16Normals(Key(Stream::kQueries, id), heads * value_dim);
}

// Attention is nearly flat for some rows and peaked for others.
std::vector<Bf16> LayerCase::Queries(int id) const {
  constexpr float kDeviations[] = {1, 0.2F, 4, 2};
  return Bf16Normals(Key(Stream::kQueries, id), heads * kKeyDim, kDeviations[id % 4]);
}

std::vector<Fp8> LayerCase::IndexQueryCodes(int id) const {
  return Fp8Normals(Key(Stream::kQueries, id), index_heads * kIndexDim);
}

Floats LayerCase::IndexQueryWeights(int id) const {
  return Normals(Key(Stream::kWeights, id), index_heads, [](float normal) { return normal * 1e-4F; });
}

Floats LayerCase::Scores(int id) const {
  return Normals(Key(Stream::kScores, id), ReadPosition(id) + 1, [](float normal) { return std::round(normal * 20); });
}

// Knuth's selection sampling.
Ints LayerCase::Selection(int id) const {
  Ints selection;
  if (id % 13 == 11) return selection;
  const int count = ReadPosition(id) + 1;
  const uint64_t key = Key(Stream::kScores, id);
  for (int s = 0; s < count; ++s) {
    if (RandomBits(key, s) % (count - s) < top_k - selection.size()) selection.push_back(s);
  }
  return selection;
}

std::vector<std::byte> LayerCase::CachedKey(int slot, int position) const {
  return EncodeKey(ToDoubles(Bf16Normals(Key(Stream::kKey, position * kSlots + slot), kKeyDim)));
}

// The offsets are spelt out, as vLLM and FlashMLA have them.
std::vector<std::byte> LayerCase::EncodeKey(const Doubles& key) const {
  std::vector<std::byte> bytes;
  const auto append = [&](auto value) {
    bytes.resize(bytes.size() + sizeof value);
    std::memcpy(&bytes[bytes.size() - sizeof value], &value, sizeof value);
  };
  const int fp8_values = cache == CacheFormat::kFp8 ? 512 : 0;
  Floats scales(fp8_values / 128);
  for (int i = 0; i < fp8_values; ++i) scales[i / 128] = std::max<float>(scales[i / 128], std::abs(key[i]) / 448);
  for (float& scale : scales) scale = std::exp2(std::ceil(std::log2(scale)));
  for (int i = 0; i < fp8_values; ++i) append(ToFp8(static_cast<float>(key[i] / scales[i / 128])));
  std::ranges::for_each(scales, append);
  for (int i = fp8_values; i < 576; ++i) append(ToBf16(static_cast<float>(key[i])));
  return bytes;
}

Doubles LayerCase::DecodeKey(const std::byte* bytes) const {
  const auto at = [&]<typename T>(T value, int offset) {
    std::memcpy(&value, bytes + offset, sizeof value);
    return value;
  };
  Doubles key(576);
  for (int i = 0; i < 576; ++i) {
    if (cache == CacheFormat::kBf16) {
      key[i] = ToFloat(at(Bf16{}, 2 * i));
    } else if (i >= 512) {
      key[i] = ToFloat(at(Bf16{}, 528 + 2 * (i - 512)));
    } else {
      const float scale = at(0.0F, 512 + i / 128 * 4);
      key[i] = ToFloat(ToBf16(ToFloat(at(Fp8{}, i)) * scale));
    }
  }
  return key;
}

std::vector<Fp8> LayerCase::CachedIndexKey(int slot, int position) {
  return Fp8Normals(Key(Stream::kKey, position * kSlots + slot), kIndexDim);
}

float LayerCase::CachedIndexScale(int slot, int position) {
  return std::ldexp(1.0F, -6 - static_cast<int>(RandomBits(Key(Stream::kScale, slot), position) % 3));
}

}  // namespace winnow::test
