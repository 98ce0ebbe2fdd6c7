// Copies, events and dummy data.

#include <algorithm>

#include "base/error.h"
#include "device/layer_case.h"

namespace winnow::test {
namespace {

using Memory = DeviceTest;
WINNOW_TEST_ON_EACH_DEVICE(Memory);

TEST_P(Memory, CopiesInOrderAndLetsTheSourceBeReused) {
  const Array<uint8_t> array(device(), 1001);
  std::vector<uint8_t> source(1000, 7);
  device().Upload(array.data() + 1, source.data(), source.size());
  std::ranges::fill(source, 8);
  device().Fill(array.data() + 3, 9, 997);

  const Buffer pinned = device().AllocatePinned(1001);
  const auto start = device().CreateEvent();
  const auto end = device().CreateEvent();
  start->Record();
  device().Download(pinned.get(), array.data(), 1001);
  end->Record();
  end->Wait();
  const auto* bytes = reinterpret_cast<const uint8_t*>(pinned.get());
  EXPECT_EQ((Ints{bytes[0], bytes[1], bytes[2], bytes[3], bytes[999], bytes[1000]}), (Ints{0xFF, 7, 7, 9, 9, 7}));
  EXPECT_GE(end->MillisecondsSince(*start), 0);
}

TEST_P(Memory, ACopyStreamKeepsItsPlaceAmongTheDevicesWork) {
  constexpr size_t kBytes = size_t{32} << 20;  // A copy then takes far longer than a launch.
  const Array<uint8_t> array(device(), kBytes);
  const Buffer pinned = device().AllocatePinned(kBytes);
  std::fill_n(pinned.get(), kBytes, std::byte{2});
  const auto copies = device().CreateCopyStream();

  device().Fill(array.data(), 1, kBytes);
  copies->WaitForDevice();
  copies->Upload(array.data() + 1, pinned.get(), kBytes - 1);
  copies->MakeDeviceWait();
  device().Fill(array.data() + kBytes - 1, 3, 1);

  std::vector<uint8_t> expected(kBytes, 2);
  expected.front() = 1;
  expected.back() = 3;
  EXPECT_TRUE(array.Read() == expected);
}

// More arrays than one kernel takes.
TEST_P(Memory, PagesArePackedAndUnpacked) {
  constexpr int kPages = 4;
  std::vector<CacheArray> arrays(150);
  size_t bytes = 0;
  for (size_t i = 0; i < arrays.size(); ++i)
    bytes += kPages * (arrays[i].page_bytes = i % 50 == 0 ? 41'984 : 16 * (i + 1));
  std::vector<uint8_t> values(bytes);
  for (size_t i = 0; i < bytes; ++i) values[i] = static_cast<uint8_t>(RandomBits(0, i));
  const Array cache(device(), values);
  std::vector<uint8_t> expected = values;
  for (size_t offset = 0; CacheArray & array : arrays) {
    array.pages = reinterpret_cast<std::byte*>(cache.data()) + offset;
    for (const auto& [from, to] : {std::pair{3, 0}, {0, 2}}) {
      std::copy_n(&values[offset + from * array.page_bytes], array.page_bytes,
                  &expected[offset + to * array.page_bytes]);
    }
    offset += kPages * array.page_bytes;
  }
  const Array<std::byte> packed(device(), 2 * PackedBytes(arrays), "the packed pages");
  const Array pages(device(), Ints{3, 0, 0, 2});
  device().Run(CopyPagesOp{arrays, pages.data(), 2, packed.data()});
  device().Run(CopyPagesOp{arrays, pages.data() + 2, 2, packed.data(), /*unpacks=*/true});
  EXPECT_TRUE(cache.Read() == expected);
}

TEST_P(Memory, AlignsAllocationsAndRefusesImpossibleOnes) {
  EXPECT_THROW(device().Allocate(size_t{1} << 60), Error);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(device().Allocate(3).get()) % 256, 0);
  const DeviceMemory memory = device().Memory();
  EXPECT_GT(memory.free, 0);
  EXPECT_LE(memory.free, memory.total);
}

TEST_P(Memory, RandomArraysFollowTheirFormula) {
  const Array<Bf16> values(device(), 10'001, "the values");
  device().benchmark_support().Randomize(values.data(), 10'001, 0.3F, 5);
  int wrong = 0;
  for (uint64_t i = 0; const Bf16 value : values.Read()) {
    wrong += value.bits == ToBf16(RandomNormal(5, i++) * 0.3F).bits ? 0 : 1;
  }
  EXPECT_EQ(wrong, 0);

  const Array<IndexPage> pages(device(), 3, "the pages");
  device().benchmark_support().Randomize(pages.data(), 3, 6);
  wrong = 0;
  for (uint64_t i = 0; const IndexPage& page : pages.Read()) {
    for (const auto& key : page.keys) {
      for (const Fp8 code : key) wrong += code.bits == ToFp8(RandomNormal(6, i++) * 128).bits ? 0 : 1;
    }
    EXPECT_EQ(std::ranges::count(page.scales, 1.0F / 128), kPageTokens);
  }
  EXPECT_EQ(wrong, 0);
}

TEST_P(Memory, RandomKeysHaveDeviationOneInEveryFormat) {
  for (const CacheFormat format : {CacheFormat::kBf16, CacheFormat::kFp8}) {
    constexpr size_t kTokens = size_t{2} * kPageTokens;
    const Array<std::byte> cache(device(), kTokens * LatentKeyBytes(format), "the cache");
    device().benchmark_support().Randomize(LatentCache{cache.data(), format}, 2, 7);
    const std::vector<std::byte> bytes = cache.Read();
    double squares = 0;
    for (size_t token = 0; token < kTokens; ++token) {
      for (const double value : LayerCase{.cache = format}.DecodeKey(&bytes[token * LatentKeyBytes(format)])) {
        squares += value * value;
      }
    }
    EXPECT_NEAR(squares / kTokens / kKeyDim, 1, 0.03);
  }
}

TEST_P(Memory, GatherWithoutAnIndexCopiesRowsInOrder) {
  constexpr int kValues = 3 * 64;
  device().ReserveWorkspace(kSmallWorkload);
  std::vector<Bf16> rows(kValues);
  for (int i = 0; i < kValues; ++i) rows[i] = ToBf16(static_cast<float>(i));
  const Array source(device(), rows);
  const Array norm(device(), Floats(64, 1));
  const Array<Bf16> residual(device(), kValues);
  const Array<Bf16> values(device(), kValues);
  const Array<float> squares(device(), kValues / kNormTile);
  device().Run(
      GatherOp{3, source.data(), nullptr, {residual.data(), {values.data(), squares.data(), 64}}, norm.data()});
  EXPECT_TRUE(std::ranges::equal(residual.Read(), rows, {}, &Bf16::bits, &Bf16::bits));
}

}  // namespace
}  // namespace winnow::test
