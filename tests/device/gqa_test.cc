// GQA against double precision, and against itself in other batches.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <span>

#include "base/random.h"
#include "device/comparison.h"
#include "device/harness.h"
#include "device/test_matrix.h"

namespace winnow::test {
namespace {

struct Shape {
  int heads;
  int kv_heads;
  int head_dim;
  CacheFormat format;
  bool biased;

  int QueryWidth() const { return heads * head_dim; }
  int KvWidth() const { return kv_heads * head_dim; }
};

// SmolLM2's heads, groups as in MiMo and in Qwen2.5-7B, no grouping, and a group wider than any block or task.
constexpr Shape kShapes[] = {{9, 3, 64, CacheFormat::kBf16, false},
                             {8, 2, 128, CacheFormat::kBf16, true},
                             {7, 1, 128, CacheFormat::kFp8, true},
                             {2, 2, 64, CacheFormat::kFp8, false},
                             {67, 1, 64, CacheFormat::kBf16, true}};

constexpr int kHidden = 128;
constexpr float kEpsilon = 1e-5F;
constexpr int kLengths[] = {2200, 130, 1, 64};  // The first has more pages than the GPU has splits.
constexpr int kSlots = std::size(kLengths);
constexpr int kStride = CeilDiv(kLengths[0], kPageTokens);

struct Token {
  int slot = -1;
  int position = -1;

  uint64_t Key(uint64_t part) const { return DeriveKey(DeriveKey(part, slot), position); }
  bool operator==(const Token&) const = default;
};
using Batch = std::vector<Token>;

Batch Join(std::initializer_list<Batch> parts) {
  Batch batch;
  for (const Batch& part : parts) batch.insert(batch.end(), part.begin(), part.end());
  return batch;
}

Batch Span(int slot, int first, int end) {
  Batch batch;
  for (int position = first; position < end; ++position) batch.push_back({slot, position});
  return batch;
}

// Chains that cross a page's end or stop at one, a first token, and dead rows. Then the same among a whole prompt.
Batch FewRows() { return Join({Span(0, 2173, 2178), Batch(1), Span(1, 126, 130), Span(2, 0, 1), Span(3, 62, 64)}); }
Batch ManyRows(int rows = 1138) {
  return Join({Span(0, 2173, 2178), Span(2, 0, 1), Batch(rows - 138), Span(1, 0, 130), Span(3, 62, 64)});
}

std::vector<Bf16> RandomBf16(uint64_t key, int count, float deviation) {
  std::vector<Bf16> values(count);
  for (int i = 0; i < count; ++i) values[i] = ToBf16(RandomNormal(key, i) * deviation);
  return values;
}

Doubles Widened(std::span<const Bf16> values) {
  Doubles wide(values.size());
  std::ranges::transform(values, wide.begin(), [](Bf16 value) { return ToFloat(value); });
  return wide;
}

// A cache on the host, all poison until it is written. The sequences' pages are interleaved and in reverse.
class HostCache {
 public:
  explicit HostCache(const Shape& shape)
      : view_{.format = shape.format, .heads = shape.kv_heads, .head_dim = shape.head_dim},
        page_ids_(size_t{kSlots} * kStride, -1) {
    int pages = 0;
    for (int page = kStride - 1; page >= 0; --page) {
      for (int slot = 0; slot < kSlots; ++slot) {
        if (page * kPageTokens < kLengths[slot]) page_ids_[slot * kStride + page] = pages++;
      }
    }
    bytes = Poisoned<std::byte>(pages * view_.PageBytes());
  }

  std::vector<std::byte> bytes;

  const Ints& page_ids() const { return page_ids_; }
  Precision precision() const { return IsFp8() ? Precision::kFp8 : Precision::kBf16; }

  KvCache At(std::byte* pages) const {
    KvCache cache = view_;
    cache.pages = pages;
    return cache;
  }

  // A token's keys or values, [kv_heads, head_dim].
  Doubles Read(Token token, bool values) {
    Doubles out;
    Visit(token, values, [&](auto& code, float scale) { out.push_back(double{ToFloat(code)} * scale); });
    return out;
  }

  void Randomize(Token token, bool values) {
    for (int head = 0; IsFp8() && head < view_.heads; ++head) {
      Scale(token, values, head) =
          ToBf16(std::ldexp(1.0F, -4 - static_cast<int>(RandomBits(token.Key(9), head + values) % 3)));
    }
    int index = 0;
    Visit(token, values, [&, key = token.Key(values ? 1 : 2)](auto& code, float scale) {
      Store(RandomNormal(key, index++) / scale, code);
    });
  }

  void Poison(Token token, bool values) {
    Visit(token, values, [](auto& code, float /*scale*/) { code.bits = -1; });
    for (int head = 0; IsFp8() && head < view_.heads; ++head) Scale(token, values, head).bits = -1;
  }

 private:
  bool IsFp8() const { return view_.format == CacheFormat::kFp8; }
  static void Store(float value, Bf16& code) { code = ToBf16(value); }
  static void Store(float value, Fp8& code) { code = ToFp8(value); }

  int Page(Token token) const { return page_ids_[token.slot * kStride + token.position / kPageTokens]; }

  Bf16& Scale(Token token, bool values, int head) {
    KvScales& scales = *At(bytes.data()).Scales(Page(token), head);
    return (values ? scales.values : scales.keys)[token.position % kPageTokens];
  }

  template <typename Use>
  void Visit(Token token, bool values, Use use) {
    const KvCache cache = At(bytes.data());
    const int page = Page(token);
    const int offset = token.position % kPageTokens;
    for (int head = 0; head < cache.heads; ++head) {
      const float scale = IsFp8() ? ToFloat(Scale(token, values, head)) : 1;
      for (int dim = 0; dim < cache.head_dim; ++dim) {
        const int at = values ? cache.ValueIndex(offset, dim) : KvCache::KeyIndex(offset, dim);
        IsFp8() ? use(cache.Head<Fp8>(page, head)[at], scale) : use(cache.Head<Bf16>(page, head)[at], scale);
      }
    }
  }

  KvCache view_;
  Ints page_ids_;
};

// One layer, whose inputs follow from each row's token. Dead rows' inputs are poison.
class GqaLayer {
 public:
  GqaLayer(Device& device, const Shape& shape)
      : cache(shape), device_(device), shape_(shape), page_ids_(device, cache.page_ids()) {
    Workload workload = kSmallWorkload;
    workload.rows = static_cast<int>(ManyRows().size());
    workload.hidden = kHidden;
    workload.gqa = {shape.heads, shape.kv_heads, shape.head_dim};
    device.ReserveWorkspace(workload);
    for (int i = 0; i < shape.head_dim / 2; ++i) frequencies_.push_back(std::pow(1e4, -2.0 * i / shape.head_dim));
  }

  HostCache cache;
  std::optional<Token> broken;  // Its input to Prepare is poison too.

  void FillCache() {
    for (int slot = 0; slot < kSlots; ++slot) {
      for (const Token token : Span(slot, 0, kLengths[slot])) {
        for (const bool values : {false, true}) cache.Randomize(token, values);
      }
    }
  }

  Outputs Prepare(const Batch& batch, bool makes_queries = true, bool writes_cache = true) {
    const RowArrays rows = Upload(batch);
    const Array<Bf16> x(device_, Lines(batch, kHidden, [&](Token token) { return Input(token); }));
    Floats squares;
    for (const Token token : batch) squares.resize(squares.size() + kHidden / kNormTile, TileSquares(token));
    const Array<float> squares_array(device_, squares);
    const LoadedMatrix q(device_, Weights(0));
    const LoadedMatrix k(device_, Weights(1));
    const LoadedMatrix v(device_, Weights(2));
    const Array<float> biases[] = {{device_, Bias(0)}, {device_, Bias(1)}, {device_, Bias(2)}};
    const auto bias = [&](int part) { return shape_.biased ? biases[part].data() : nullptr; };
    const Array<double> frequencies(device_, frequencies_);
    const Array<std::byte> pages(device_, cache.bytes, "the cache");
    const Array<Bf16> queries(device_, batch.size() * shape_.QueryWidth(), "the queries");

    device_.Run(PrepareGqaOp{.rows = rows.view(),
                             .x = {x.data(), squares_array.data(), kHidden, kEpsilon},
                             .weights = {{q.view(), bias(0)}, {k.view(), bias(1)}, {v.view(), bias(2)}},
                             .frequencies = frequencies.data(),
                             .page_table = {page_ids_.data(), kStride},
                             .cache = cache.At(pages.data()),
                             .writes_cache = writes_cache,
                             .queries = makes_queries ? queries.data() : nullptr});
    cache.bytes = pages.Read();
    const std::vector<Bf16> all_queries = queries.Read();
    return ForLiveRows(batch, [&](Token token, size_t row) {
      RowOutputs outputs;
      if (makes_queries) outputs["queries"] = {Line(all_queries, row), Precision::kBf16};
      if (writes_cache) outputs["keys"] = {cache.Read(token, false), cache.precision()};
      if (writes_cache) outputs["values"] = {cache.Read(token, true), cache.precision()};
      return outputs;
    });
  }

  Outputs ExpectedPrepare(const Batch& batch) const {
    const Floats weights[] = {Weights(0).Values(0), Weights(1).Values(0), Weights(2).Values(0)};
    return ForLiveRows(batch, [&](Token token, size_t /*row*/) {
      const auto project = [&](int part) {
        Doubles out = Product(weights[part], Widened(Input(token)));
        const Floats bias = Bias(part);
        const double rms = std::sqrt(double{TileSquares(token)} / kNormTile + kEpsilon);
        for (size_t i = 0; i < out.size(); ++i) out[i] = out[i] / rms + (shape_.biased ? bias[i] : 0);
        return out;
      };
      return RowOutputs{{"queries", {Rotated(project(0), token.position)}},
                        {"keys", {Rotated(project(1), token.position)}},
                        {"values", {project(2)}}};
    });
  }

  Outputs Attend(const Batch& batch, bool graph = false) {
    const RowArrays rows = Upload(batch);
    const Array<Bf16> queries(device_, Lines(batch, shape_.QueryWidth(), [&](Token token) { return Query(token); }));
    const Array<std::byte> pages(device_, cache.bytes, "the cache");
    const Array<Bf16> out(device_, batch.size() * shape_.QueryWidth(), "the output");
    const auto run = [&] {
      device_.Run(GqaOp{.rows = rows.view(),
                        .queries = queries.data(),
                        .heads = shape_.heads,
                        .cache = cache.At(pages.data()),
                        .page_table = {page_ids_.data(), kStride},
                        .scale = Scale(),
                        .out = out.data()});
    };
    const std::unique_ptr<Graph> recorded = graph ? device_.Record(run) : nullptr;
    recorded ? recorded->Launch() : run();
    const std::vector<Bf16> all = out.Read();
    return ForLiveRows(batch, [&](Token /*token*/, size_t row) {
      return RowOutputs{{"attended", {Line(all, row), Precision::kBf16, /*roundings_before=*/1}}};
    });
  }

  Outputs ExpectedAttend(const Batch& batch) {
    std::vector<Doubles> keys[kSlots];
    std::vector<Doubles> values[kSlots];
    for (int slot = 0; slot < kSlots; ++slot) {
      for (const Token token : Span(slot, 0, kLengths[slot])) {
        keys[slot].push_back(cache.Read(token, false));
        values[slot].push_back(cache.Read(token, true));
      }
    }
    const ptrdiff_t dims = shape_.head_dim;
    return ForLiveRows(batch, [&](Token token, size_t /*row*/) {
      const Doubles queries = Widened(Query(token));
      Doubles out(queries.size());
      for (int head = 0; head < shape_.heads; ++head) {
        const double* query = &queries[head * dims];
        const ptrdiff_t shared = head * shape_.kv_heads / shape_.heads * dims;
        double total = 0;
        for (int s = 0; s <= token.position; ++s) {
          const double weight =
              std::exp(Scale() * std::inner_product(query, query + dims, &keys[token.slot][s][shared], 0.0));
          total += weight;
          for (int dim = 0; dim < dims; ++dim) out[head * dims + dim] += weight * values[token.slot][s][shared + dim];
        }
        for (int dim = 0; dim < dims; ++dim) out[head * dims + dim] /= total;
      }
      return RowOutputs{{"attended", {out}}};
    });
  }

 private:
  float Scale() const { return 1 / std::sqrt(static_cast<float>(shape_.head_dim)); }
  std::vector<Bf16> Query(Token token) const { return RandomBf16(token.Key(3), shape_.QueryWidth(), 2); }
  std::vector<Bf16> Input(Token token) const { return RandomBf16(token.Key(4), kHidden, token == broken ? NAN : 2); }
  static float TileSquares(Token token) { return static_cast<float>(kNormTile * (4 + token.position % 3)); }

  // Parts 0, 1 and 2 make the queries, keys and values.
  TestMatrix Weights(int part) const {
    return {{.rows = part == 0 ? shape_.QueryWidth() : shape_.KvWidth(), .cols = kHidden}, DeriveKey(5, part)};
  }

  Floats Bias(int part) const {
    Floats bias(Weights(part).shape.rows);
    for (size_t i = 0; i < bias.size(); ++i) bias[i] = RandomNormal(DeriveKey(6, part), i) / 2;
    return bias;
  }

  Doubles Rotated(Doubles x, int position) const {
    const size_t pairs = frequencies_.size();
    for (size_t i = 0; i < x.size(); ++i) {
      if (i % (2 * pairs) >= pairs) continue;
      const double angle = position * frequencies_[i % pairs];
      const double u = x[i];
      x[i] = u * std::cos(angle) - x[i + pairs] * std::sin(angle);
      x[i + pairs] = x[i + pairs] * std::cos(angle) + u * std::sin(angle);
    }
    return x;
  }

  Doubles Line(const std::vector<Bf16>& all, size_t row) const {
    return Widened(std::span(all).subspan(row * shape_.QueryWidth(), shape_.QueryWidth()));
  }

  RowArrays Upload(const Batch& batch) const {
    Ints slots;
    Ints positions;
    for (const Token token : batch) {
      slots.push_back(token.slot);
      positions.push_back(token.position);
    }
    return {device_, slots, positions};
  }

  template <typename Make>
  static std::vector<Bf16> Lines(const Batch& batch, size_t width, const Make& make) {
    std::vector<Bf16> all = Poisoned<Bf16>(batch.size() * width);
    for (size_t row = 0; row < batch.size(); ++row) {
      if (batch[row].slot >= 0) std::ranges::copy(make(batch[row]), &all[row * width]);
    }
    return all;
  }

  template <typename Make>
  static Outputs ForLiveRows(const Batch& batch, const Make& make) {
    Outputs outputs(batch.size());
    for (size_t row = 0; row < batch.size(); ++row) {
      if (batch[row].slot >= 0) outputs[row] = make(batch[row], row);
    }
    return outputs;
  }

  Device& device_;
  Shape shape_;
  Array<int32_t> page_ids_;
  Doubles frequencies_;
};

// What the rows of `part` gave within `whole`.
Outputs Pick(const Outputs& outputs, const Batch& whole, const Batch& part) {
  Outputs picked;
  for (const Token token : part) picked.push_back(outputs.at(std::ranges::find(whole, token) - whole.begin()));
  return picked;
}

class GqaTest : public DeviceTest {};
WINNOW_TEST_ON_EACH_DEVICE(GqaTest);

TEST_P(GqaTest, PrepareMatchesTheReferenceAndWritesOnlyItsRows) {
  const Batch few = FewRows();
  for (const Shape& shape : kShapes) {
    SCOPED_TRACE(testing::Message() << shape.heads << " heads");
    GqaLayer layer(device(), shape);
    const Outputs queries_alone = layer.Prepare(few, /*makes_queries=*/true, /*writes_cache=*/false);
    EXPECT_TRUE(IsPoison(layer.cache.bytes.data(), layer.cache.bytes.size()));
    const Outputs cache_alone = layer.Prepare(few, /*makes_queries=*/false, /*writes_cache=*/true);

    const Outputs outputs = layer.Prepare(few);
    EXPECT_EQ(DifferencesBeyondRounding(outputs, layer.ExpectedPrepare(few)), "");
    EXPECT_EQ(DifferencesInBits(outputs, queries_alone), "");
    EXPECT_EQ(DifferencesInBits(outputs, cache_alone), "");
    for (const Token token : few) {
      if (token.slot < 0) continue;
      for (const bool values : {false, true}) layer.cache.Poison(token, values);
    }
    EXPECT_TRUE(IsPoison(layer.cache.bytes.data(), layer.cache.bytes.size()));
  }
}

TEST_P(GqaTest, PreparedRowsAreTheSameInAnyBatch) {
  GqaLayer layer(device(), kShapes[1]);
  const Outputs few = layer.Prepare(FewRows());
  EXPECT_EQ(DifferencesInBits(Pick(layer.Prepare(ManyRows(kMaxExactRows)), ManyRows(kMaxExactRows), FewRows()), few),
            "");
}

TEST_P(GqaTest, AttentionMatchesTheReferenceAndIsTheSameInAnyBatch) {
  const Batch few = FewRows();
  const Batch many = ManyRows();
  for (const Shape& shape : kShapes) {
    SCOPED_TRACE(testing::Message() << shape.heads << " heads");
    GqaLayer layer(device(), shape);
    layer.FillCache();
    const Outputs outputs = layer.Attend(many);
    EXPECT_EQ(DifferencesBeyondRounding(outputs, layer.ExpectedAttend(many)), "");
    for (const Batch& batch : {few, Span(0, 2174, 2175), Span(1, 40, 90)}) {
      EXPECT_EQ(DifferencesInBits(layer.Attend(batch, /*graph=*/true), Pick(outputs, many, batch)), "") << batch.size();
    }
  }
}

// As when a draft that will be rejected has a broken embedding.
TEST_P(GqaTest, ARowThatIsNotFiniteSpoilsOnlyThoseAfterIt) {
  for (const Shape& shape : {kShapes[0], kShapes[2]}) {
    GqaLayer layer(device(), shape);
    const Batch chain = Span(1, 0, 5);
    layer.Prepare(chain);
    Outputs clean = layer.Attend(chain);
    layer.broken = chain[3];
    layer.Prepare(chain);
    const Outputs spoiled = layer.Attend(chain);
    EXPECT_TRUE(std::isnan(spoiled[4].at("attended").values[0]));
    clean.resize(3);
    EXPECT_EQ(DifferencesInBits(spoiled, clean), "");
  }
}

}  // namespace
}  // namespace winnow::test
