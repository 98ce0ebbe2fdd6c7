#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <string>

#include "base/error.h"
#include "base/file.h"
#include "base/numeric.h"
#include "base/random.h"
#include "support/files.h"

namespace winnow {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

float Fp8Value(int code) { return ToFloat(Fp8{static_cast<uint8_t>(code)}); }
float Bf16Value(int code) { return ToFloat(Bf16{static_cast<uint16_t>(code)}); }

TEST(Fp8, DecodesEveryCode) {
  for (int code = 0; code < 256; ++code) {
    const int exponent = code >> 3 & 15;
    const int mantissa = code & 7;
    if (exponent == 15 && mantissa == 7) {
      EXPECT_TRUE(std::isnan(Fp8Value(code)));
      continue;
    }
    const double magnitude =
        exponent == 0 ? std::ldexp(mantissa / 8.0, -6) : std::ldexp(1 + mantissa / 8.0, exponent - 7);
    EXPECT_EQ(std::abs(Fp8Value(code)), magnitude) << code;
    EXPECT_EQ(std::signbit(Fp8Value(code)), code >= 128) << code;
    EXPECT_EQ(ToFp8(Fp8Value(code)).bits, code);
  }
}

// Checks the middle between each code and the next, and the floats on either side of it.
template <typename Decode, typename Encode>
void ExpectNearestEven(int last_code, int sign_bit, const Decode& decode, const Encode& encode) {
  for (const int sign : {0, sign_bit}) {
    for (int code = sign; code < sign + last_code; ++code) {
      const float middle = decode(code) + (decode(code + 1) - decode(code)) / 2;
      ASSERT_EQ(encode(middle).bits, code + code % 2);
      ASSERT_EQ(encode(std::nextafter(middle, decode(code))).bits, code);
      ASSERT_EQ(encode(std::nextafter(middle, decode(code + 1))).bits, code + 1);
    }
  }
}

TEST(Fp8, RoundsToNearestEven) { ExpectNearestEven(0x7E, 0x80, Fp8Value, ToFp8); }

TEST(Fp8, ClampsAndKeepsNan) {
  for (const float large : {449.0F, 480.0F, 1e30F, kInfinity}) {
    EXPECT_EQ(ToFloat(ToFp8(large)), 448);
    EXPECT_EQ(ToFloat(ToFp8(-large)), -448);
  }
  EXPECT_TRUE(std::isnan(ToFloat(ToFp8(std::nanf("")))));
}

TEST(Bf16, RoundsToNearestEven) { ExpectNearestEven(0x7F7F, 0x8000, Bf16Value, ToBf16); }

TEST(Bf16, OverflowsAndKeepsNan) {
  EXPECT_EQ(ToBf16(1.5F).bits, 0x3FC0);
  EXPECT_EQ(ToFloat(ToBf16(std::numeric_limits<float>::max())), kInfinity);
  EXPECT_EQ(ToFloat(ToBf16(-kInfinity)), -kInfinity);
  for (const uint32_t nan : {0x7F800001U, 0x7FFFFFFFU, 0xFFFFFFFFU}) {
    EXPECT_TRUE(std::isnan(ToFloat(ToBf16(std::bit_cast<float>(nan)))));
  }
}

TEST(OrderedKey, OrdersAsFloatsDo) {
  const float values[] = {-kInfinity, -3e38F, -1.0000001F, -1, -1e-45F, -0.0F, 0.0F, 1e-45F, 1, 1.0000001F, kInfinity};
  for (const float a : values) {
    for (const float b : values) EXPECT_EQ(OrderedKey(a) < OrderedKey(b), a < b) << a << " and " << b;
  }
}

TEST(RandomNormal, HasUnitVarianceAndIndependentStreams) {
  constexpr int kCount = 100'000;
  double sum = 0;
  double squares = 0;
  double with_next_key = 0;
  double with_far_index = 0;
  for (uint64_t i = 0; i < kCount; ++i) {
    const double value = RandomNormal(DeriveKey(0, 0), i);
    sum += value;
    squares += value * value;
    with_next_key += value * RandomNormal(DeriveKey(0, 1), i);
    with_far_index += value * RandomNormal(DeriveKey(0, 0), i + (uint64_t{1} << 32));
  }
  const double limit = 4 / std::sqrt(kCount);  // Four deviations of a mean.
  EXPECT_NEAR(sum / kCount, 0, limit);
  EXPECT_NEAR(squares / kCount, 1, limit * std::sqrt(2));
  EXPECT_NEAR(with_next_key / kCount, 0, limit);
  EXPECT_NEAR(with_far_index / kCount, 0, limit);
}

std::string ErrorFromReading(const std::filesystem::path& path) {
  try {
    return "read " + ReadTextFile(path);
  } catch (const Error& error) {
    return error.what();
  }
}

TEST(ReadTextFile, DropsOnlyALeadingByteOrderMark) {
  const TempFolder folder;
  const std::string text("a\r\n\0\xEF\xBB\xBF", 7);
  EXPECT_EQ(ReadTextFile(folder.Write("plain", text)), text);
  EXPECT_EQ(ReadTextFile(folder.Write("with mark", "\xEF\xBB\xBF" + text)), text);
  EXPECT_EQ(ReadTextFile(folder.Write("empty", "")), "");
}

TEST(ReadTextFile, NamesTheFileAndTheCause) {
  const TempFolder folder;
  const std::string path = folder.path();
  EXPECT_EQ(ErrorFromReading(path + "/absent"), "cannot read " + path + "/absent: No such file or directory");
  EXPECT_EQ(ErrorFromReading(path), "cannot read " + path + ": it is a folder");
}

}  // namespace
}  // namespace winnow
