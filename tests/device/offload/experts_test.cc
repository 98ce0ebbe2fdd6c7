// Offloaded experts on a GPU: against a reference, and against themselves with the work divided in other ways.

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <future>
#include <numeric>
#include <optional>
#include <random>

#include "base/error.h"
#include "base/random.h"
#include "device/comparison.h"
#include "device/offload/numa_pool.h"
#include "device/test_matrix.h"

namespace winnow::test {
namespace {

using Bits = std::vector<uint16_t>;

struct Sizes {
  Encoding encoding = kInt4;
  int hidden = 640;  // Its panels make five slices, and its columns leave some of a panel's splits empty.
  int width = 128;
  int experts = 6;
  int per_token = 2;
  int rows = 64;
  bool quantized_inputs = false;

  ExpertShapes Shapes(int count) const {
    return {{encoding, 2 * width, hidden, count, /*gated=*/true, false, quantized_inputs},
            {encoding, hidden, width, count, false, false, quantized_inputs}};
  }
};

// A layer's experts on a GPU of its own. Row i has the same input and the same experts in every pass.
class Experts {
 public:
  struct Setup {
    std::optional<double> cached = 0;  // The share that fits in the cache. Without one, nothing is offloaded.
    double bus_share = 0;
    int threads = 2;
    std::optional<std::chrono::duration<double>> timeout = std::chrono::minutes(20);
  };

  Experts(const Sizes& sizes, const Setup& setup)
      : sizes_(sizes),
        device_(Open(setup)),
        shared_gate_up_(*device_, {sizes.Shapes(1).gate_up, 3}),
        shared_down_(*device_, {sizes.Shapes(1).down, 4}) {
    device_->ReserveWorkspace({.rows = sizes.rows,
                               .hidden = sizes.hidden,
                               .expert_width = sizes.width,
                               .experts = sizes.experts,
                               .experts_per_token = sizes.per_token,
                               .fp8_activations = sizes.quantized_inputs});
    if (!setup.cached) {
      routed_ = {resident_.emplace_back(*device_, gate_up_).view(), resident_.emplace_back(*device_, down_).view()};
      return;
    }
    const auto cache_bytes = static_cast<size_t>(*setup.cached * static_cast<double>(Bytes()));
    device_->ReserveOffload({{sizes.Shapes(sizes.experts)}, sizes.rows, sizes.per_token, cache_bytes});
    routed_ = {{.shape = gate_up_.shape, .offloaded = 0}, {.shape = down_.shape, .offloaded = 1}};
    gate_up_.Write(*device_, routed_.gate_up);
    down_.Write(*device_, routed_.down);
    offload().SetBusShare(setup.bus_share);
  }

  ExpertOffload& offload() { return *device_->offload(); }
  int64_t Bytes() const { return static_cast<int64_t>(HostBytes(sizes_.Shapes(sizes_.experts))); }

  // The outputs of rows `first` to `first` + `count` - 1, each with the shared expert's last. Every eleventh is dead.
  Bits Run(int first, int count, bool from_graph = false) {
    std::vector<Bf16> values;
    Floats squares;
    Ints chosen;
    for (int row = first; row < first + count; ++row) {
      const Doubles x = Input(row);
      for (size_t i = 0; i < x.size(); ++i) {
        values.push_back(ToBf16(IsDead(row) ? NAN : static_cast<float>(x[i])));
        if (i % kNormTile == 0) squares.push_back(0);
        squares.back() += static_cast<float>(x[i] * x[i]);
      }
      for (const int expert : Chosen(row)) chosen.push_back(IsDead(row) ? -1 : expert);
    }
    const size_t row_values = static_cast<size_t>(sizes_.per_token + 1) * sizes_.hidden;
    const Array x(*device_, values);
    const Array tiles(*device_, squares);
    const Array choices(*device_, chosen);
    const Array<uint16_t> outputs(*device_, count * row_values);
    const ExpertsOp op{.rows = {count},
                       .x = {x.data(), tiles.data(), sizes_.hidden},
                       .routed = routed_,
                       .shared = {shared_gate_up_.view(), shared_down_.view()},
                       .moe = {sizes_.per_token, choices.data(), nullptr, reinterpret_cast<Bf16*>(outputs.data())}};
    const std::unique_ptr<Graph> graph = from_graph ? device_->Record([&] { device_->Run(op); }) : nullptr;
    from_graph ? graph->Launch() : device_->Run(op);
    Bits bits = outputs.Read();
    for (int row = 0; row < count; ++row) {
      if (IsDead(first + row)) std::fill_n(&bits[row * row_values], row_values, 0);
    }
    return bits;
  }

  // Of the worst output, from double precision.
  double WorstError(const Bits& bits) const {
    std::vector<std::pair<Floats, Floats>> weights;
    weights.reserve(sizes_.experts + 1);
    for (int i = 0; i < sizes_.experts; ++i) weights.emplace_back(gate_up_.Values(i), down_.Values(i));
    const ExpertShapes shared = sizes_.Shapes(1);
    weights.emplace_back(TestMatrix{shared.gate_up, 3}.Values(0), TestMatrix{shared.down, 4}.Values(0));

    double worst = 0;
    auto next = bits.begin();
    for (int row = 0; next != bits.end(); ++row) {
      Doubles x = Input(row);
      const double rms = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / sizes_.hidden);
      for (double& value : x) value /= rms;
      Ints experts = Chosen(row);
      experts.push_back(sizes_.experts);
      for (const int expert : experts) {
        Doubles actual(sizes_.hidden);
        for (double& value : actual) value = ToFloat(Bf16{*next++});
        if (IsDead(row)) continue;
        const Doubles sums = Product(weights[expert].first, x);
        Doubles inner(sizes_.width);
        for (int i = 0; i < sizes_.width; ++i) inner[i] = sums[i] / (1 + std::exp(-sums[i])) * sums[sizes_.width + i];
        const double error = RelativeError(actual, Product(weights[expert].second, inner));
        worst = std::isnan(error) ? HUGE_VAL : std::max(worst, error);
      }
    }
    return worst;
  }

 private:
  static std::unique_ptr<Device> Open(const Setup& setup) {
    DeviceOptions options = TestOptions(DeviceKind::kCuda);
    options.expert_threads = setup.threads;
    options.wait_timeout = setup.timeout;
    return OpenDevice(options);
  }

  static bool IsDead(int row) { return row % 11 == 1; }

  // Rows differ in size by up to 2^40, and each has outliers.
  Doubles Input(int row) const {
    Doubles x(sizes_.hidden);
    for (int i = 0; i < sizes_.hidden; ++i) {
      const float value = RandomNormal(row, i) * (RandomBits(row + 1, i) % 100 == 0 ? 300.0F : 1.0F);
      x[i] = ToFloat(ToBf16(std::ldexp(value, row % 5 * 10 - 20)));
    }
    return x;
  }

  Ints Chosen(int row) const {
    Ints experts(sizes_.experts);
    std::iota(experts.begin(), experts.end(), 0);
    std::ranges::shuffle(experts, std::mt19937(row));
    experts.resize(sizes_.per_token);
    return experts;
  }

  Sizes sizes_;
  std::unique_ptr<Device> device_;
  TestMatrix gate_up_{sizes_.Shapes(sizes_.experts).gate_up, 1};
  TestMatrix down_{sizes_.Shapes(sizes_.experts).down, 2};
  LoadedMatrix shared_gate_up_;
  LoadedMatrix shared_down_;
  std::deque<LoadedMatrix> resident_;
  MlpWeights routed_;
};

// The inner values and the outputs are each rounded to BF16, by up to 2^-8.
constexpr double kRoundingLimit = 2 * 0x1p-8;

class CudaOffload : public testing::Test {
 protected:
  void SetUp() override { SkipWithoutGpu(); }

  // Returns the bits.
  static Bits ExpectBothSidesRight(const Sizes& sizes, int rows) {
    SCOPED_TRACE(Describe(sizes.encoding));
    Experts experts(sizes, {});
    Bits on_cpu = experts.Run(0, rows);
    EXPECT_EQ(experts.offload().Traffic().fetched, 0);
    EXPECT_LT(experts.WorstError(on_cpu), kRoundingLimit);

    const int64_t cpu_bytes = experts.offload().Traffic().cpu;
    experts.offload().SetBusShare(1);
    EXPECT_TRUE(experts.Run(0, rows) == on_cpu);
    EXPECT_EQ(experts.offload().Traffic().cpu, cpu_bytes);
    EXPECT_EQ(experts.offload().Traffic().fetched, cpu_bytes);
    return on_cpu;
  }

  static void ExpectStreamingAsResident(const Sizes& sizes) {
    SCOPED_TRACE(Describe(sizes.encoding));
    Experts streamed(sizes, {.cached = 0.5});
    const Bits resident = Experts(sizes, {.cached = std::nullopt}).Run(0, sizes.rows);
    EXPECT_TRUE(streamed.Run(0, sizes.rows) == resident);
    EXPECT_EQ(streamed.offload().Traffic().FromHost(), streamed.Bytes());
    EXPECT_EQ(streamed.offload().Traffic().streamed, streamed.Bytes());
  }
};

TEST_F(CudaOffload, TheCpuAndTheGpuGiveTheSameRightBitsInEveryEncoding) {
  for (const Encoding& encoding : kEncodings) ExpectBothSidesRight({.encoding = encoding}, 6);
  ExpectBothSidesRight({.encoding = {WeightFormat::kFp4, ScaleType::kFp8, 1, 8}}, 3);
  ExpectBothSidesRight({.encoding = {WeightFormat::kFp8, ScaleType::kF32, 1, 8}}, 3);
}

TEST_F(CudaOffload, AnExpertMayHaveMoreRowsThanTheCpuTakesAtOnce) {
  ExpectBothSidesRight({.hidden = 128, .width = 64, .experts = 2, .rows = kMaxExactRows}, kMaxExactRows);
}

TEST_F(CudaOffload, NoCacheNorShareNorThreadNorOtherRowChangesABit) {
  constexpr int kRows = 12;
  const Sizes sizes;
  const Bits expected = Experts(sizes, {.threads = 1}).Run(0, kRows);
  for (const double cached : {0.0, 0.4, 1.0}) {
    SCOPED_TRACE(cached);
    Experts experts(sizes, {.cached = cached, .bus_share = 0.5, .threads = 3});
    for (const int rows : {1, 3, 1}) {
      Bits bits;
      for (int first = 0; first < kRows; first += rows) {
        std::ranges::copy(experts.Run(first, rows, /*from_graph=*/first % 2 == 0), std::back_inserter(bits));
      }
      EXPECT_TRUE(bits == expected);
    }
    const ExpertTraffic traffic = experts.offload().Traffic();
    EXPECT_GT(traffic.cpu, 0);
    EXPECT_EQ(traffic.cache > 0, cached > 0);
    EXPECT_EQ(traffic.fetched > experts.Bytes(), cached < 1) << "only a cache that holds all fetches nothing twice";
  }
}

TEST_F(CudaOffload, CalibrationChangesNoBit) {
  Experts experts({}, {.cached = 0.5});
  const Bits expected = experts.Run(0, 8);
  const HostRates rates = experts.offload().Calibrate();
  EXPECT_GT(std::min(rates.cpu, rates.bus), 0);
  EXPECT_TRUE(experts.Run(0, 8) == expected);
}

// Seven experts make four batches, of which the last is short.
TEST_F(CudaOffload, ALargePassGivesTheBitsOfExpertsThatStayOnTheGpu) {
  for (const Encoding& encoding : kEncodings) {
    ExpectStreamingAsResident({encoding, /*hidden=*/128, /*width=*/64, /*experts=*/7, /*per_token=*/1, /*rows=*/260});
  }
}

TEST_F(CudaOffload, LargeAndSmallPassesMayAlternate) {
  Experts experts({.hidden = 128, .width = 64, .experts = 7, .rows = 260}, {.bus_share = 0.5});
  const Bits large = experts.Run(0, 260);
  EXPECT_LT(experts.WorstError(large), kRoundingLimit * 2);  // The weights may be rounded too.
  const Bits small = experts.Run(0, 4);
  EXPECT_TRUE(experts.Run(0, 260) == large);
  EXPECT_TRUE(experts.Run(0, 4) == small);
}

TEST_F(CudaOffload, TheGpuGivesUpOnACpuThatNeverAnswers) {
  auto experts = std::make_unique<Experts>(Sizes{.hidden = 128, .width = 64},
                                           Experts::Setup{.threads = 1, .timeout = std::chrono::seconds(4)});
  offload::NumaPool::Client hog(offload::NumaPool::Shared(1), [] {});
  std::promise<void> entered;
  std::promise<void> released;
  const auto hold = [&](int /*node*/, int /*task*/) {
    entered.set_value();
    released.get_future().wait();
  };
  const auto held = std::async(std::launch::async, [&] { hog.Run(std::array{1}, hold); });
  entered.get_future().wait();
  const auto run = [&] {
    const std::unique_ptr<Experts> failing =
        std::move(experts);  // Its memory can no longer be checked when it is freed.
    const std::unique_ptr<std::promise<void>, void (*)(std::promise<void>*)> release(
        &released, [](auto* its) { its->set_value(); });
    failing->Run(0, 1);
  };
  EXPECT_THAT(run, testing::ThrowsMessage<Error>(testing::HasSubstr("waiting for the CPU")));
  held.wait();
}

class CudaOffloadRealShapes : public CudaOffload {};

TEST_F(CudaOffloadRealShapes, BothSidesAgreeAndLargePassesMatch) {
  for (const Encoding& encoding : {kInt4, kNvfp4, kFp8}) {
    const Sizes sizes = {
        encoding, 6144, 2048, /*experts=*/2, /*per_token=*/1, /*rows=*/1000, /*quantized_inputs=*/true};
    ExpectBothSidesRight(sizes, 5);
    ExpectStreamingAsResident(sizes);
  }
}

}  // namespace
}  // namespace winnow::test
