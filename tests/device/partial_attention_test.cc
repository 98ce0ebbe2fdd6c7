// Attention over a part of a row's keys, as under -dcp, against the same in double precision.

#include <cmath>
#include <numbers>
#include <numeric>

#include "base/random.h"
#include "device/harness.h"

namespace winnow::test {
namespace {

class PartialAttention : public DeviceTest {
 protected:
  static constexpr int kTopK = 2048;
  static constexpr float kScale = 0.3F;

  static std::vector<Bf16> Random(size_t count, uint64_t key) {
    std::vector<Bf16> values(count);
    for (size_t i = 0; i < count; ++i) values[i] = ToBf16(RandomNormal(key, i));
    return values;
  }

  // Rows repeat the key counts, and all have the same queries. Returns the log totals and the sums.
  static std::pair<Floats, std::vector<Bf16>> Attend(int rows, int heads, int context_ranks, const Ints& counts) {
    Workload workload = kSmallWorkload;
    workload.rows = rows;
    workload.heads = heads / context_ranks;
    workload.context_ranks = context_ranks;
    workload.index_top_k = kTopK;
    device().ReserveWorkspace(workload);

    Ints selection;
    std::vector<Bf16> queries;
    const std::vector<Bf16> row_queries = Random(size_t{kKeyDim} * heads, 2);
    for (int row = 0; row < rows; ++row) {
      for (int i = 0; i < kTopK; ++i) selection.push_back(i < counts[row % counts.size()] ? i : -1);
      queries.insert(queries.end(), row_queries.begin(), row_queries.end());
    }
    Ints pages(kTopK / kPageTokens);
    std::iota(pages.begin(), pages.end(), 0);
    const RowArrays row_arrays(device(), Ints(rows, 0), Ints(rows, kTopK * context_ranks));
    const Array cache(device(), Keys());
    const Array selection_array(device(), selection);
    const Array query_array(device(), queries);
    const Array table(device(), pages);
    const Array<Bf16> sums(device(), size_t{kLatentDim} * rows * heads, "the sums");
    const Array<float> log_totals(device(), size_t{1} * rows * heads, "the log totals");
    device().Run(MlaOp{.rows = row_arrays.view(),
                       .heads = heads,
                       .queries = query_array.data(),
                       .selection = selection_array.data(),
                       .top_k = kTopK,
                       .cache = {reinterpret_cast<std::byte*>(cache.data())},
                       .page_table = {table.data(), static_cast<int>(pages.size())},
                       .scale = kScale,
                       .out = sums.data(),
                       .log_totals = log_totals.data(),
                       .context_ranks = context_ranks});
    return {log_totals.Read(), sums.Read()};
  }

  static const std::vector<Bf16>& Keys() {
    static const std::vector<Bf16> kKeys = Random(size_t{kTopK} * kKeyDim, 1);
    return kKeys;
  }

  static double LogTotal(const Bf16* query, int count) {
    double total = 0;
    for (int key = 0; key < count; ++key) {
      double dot = 0;
      for (int i = 0; i < kKeyDim; ++i) dot += double{ToFloat(query[i])} * ToFloat(Keys()[key * kKeyDim + i]);
      total += std::exp(kScale * dot);
    }
    return std::log2(total);
  }
};
WINNOW_TEST_ON_EACH_DEVICE(PartialAttention);

TEST_P(PartialAttention, GivesItsDenominatorsWhateverTheOtherRows) {
  const Ints counts = {270, 0, 1, kTopK, 600};
  const auto few = static_cast<int>(counts.size());
  for (const auto& [heads, context_ranks] : {std::pair{16, 2}, {64, 2}, {64, 8}}) {
    SCOPED_TRACE(testing::Message() << heads << " heads of " << context_ranks << " ranks");
    const auto [log_totals, sums] = Attend(few, heads, context_ranks, counts);
    const std::vector<Bf16> queries = Random(size_t{kKeyDim} * heads, 2);
    for (int query = 0; query < few * heads; query += 7) {
      const double expected = LogTotal(&queries[size_t{kKeyDim} * (query % heads)], counts[query / heads]);
      // Each probability may be rounded to BF16, which is 2^-8 of it.
      EXPECT_TRUE(log_totals[query] == expected ||
                  std::abs(log_totals[query] - expected) < 0x1p-8 * std::numbers::log2e)
          << log_totals[query] << " for " << expected;
    }
    EXPECT_EQ(sums[size_t{kLatentDim} * heads].bits, 0) << "for the row without keys";

    for (const int rows : {1, 12, GetParam() == DeviceKind::kCpu ? 20 : kMaxExactRows}) {
      const auto [other_totals, other_sums] = Attend(rows, heads, context_ranks, counts);
      const size_t common = size_t{1} * std::min(rows, few) * heads;
      EXPECT_EQ(std::memcmp(other_totals.data(), log_totals.data(), common * sizeof(float)), 0) << rows << " rows";
      EXPECT_EQ(std::memcmp(other_sums.data(), sums.data(), common * kLatentDim * sizeof(Bf16)), 0) << rows << " rows";
    }
  }
}

}  // namespace
}  // namespace winnow::test
