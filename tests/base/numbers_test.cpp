#include "base/numbers.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>

namespace pd {
namespace {

float widen(std::uint16_t bits, DType type) {
  float value = 0;
  convert(&bits, type, &value, DType::kF32, 1);
  return value;
}

std::uint16_t narrow(float value, DType type) {
  std::uint16_t bits = 0;
  convert(&value, DType::kF32, &bits, type, 1);
  return bits;
}

TEST(Numbers, KnownValues) {
  EXPECT_EQ(widen(0x3C00, DType::kF16), 1.0F);
  EXPECT_EQ(widen(0xFBFF, DType::kF16), -65504.0F);
  EXPECT_EQ(widen(0x0001, DType::kF16), 0x1p-24F);
  EXPECT_EQ(widen(0xC040, DType::kBF16), -3.0F);
  EXPECT_EQ(narrow(65520.0F, DType::kF16), 0x7C00);
  EXPECT_TRUE(std::isnan(widen(narrow(NAN, DType::kF16), DType::kF16)));
  EXPECT_TRUE(std::isnan(widen(narrow(NAN, DType::kBF16), DType::kBF16)));
}

TEST(Numbers, EveryValueRoundTripsAndTiesGoToEven) {
  for (const DType type : {DType::kF16, DType::kBF16}) {
    for (std::uint16_t bits = 0; std::isfinite(widen(bits + 1, type)); ++bits) {
      const float low = widen(bits, type);
      const float middle = low + (widen(bits + 1, type) - low) / 2;
      ASSERT_EQ(narrow(low, type), bits);
      ASSERT_EQ(narrow(middle, type), bits + bits % 2);
      ASSERT_EQ(narrow(std::nextafter(middle, INFINITY), type), bits + 1);
    }
  }
}

}  // namespace
}  // namespace pd
