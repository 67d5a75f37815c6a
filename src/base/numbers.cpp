#include "base/numbers.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

namespace pd {
namespace {

float from_f16(std::uint16_t half) {
  const std::uint32_t sign = (half & 0x8000U) << 16;
  const std::uint32_t rest = half & 0x7FFFU;
  if (rest >= 0x7C00) return std::bit_cast<float>(sign | 0x7F800000 | rest << 13);
  const float size = rest < 0x400 ? static_cast<float>(rest) * 0x1p-24F
                                  : std::bit_cast<float>((rest << 13) + (112U << 23));
  return std::bit_cast<float>(sign | std::bit_cast<std::uint32_t>(size));
}

std::uint16_t to_f16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t sign = bits >> 16 & 0x8000;
  const std::uint32_t rest = bits & 0x7FFFFFFF;
  if (rest > 0x7F800000) return sign | 0x7E00;
  if (rest >= 0x47800000) return sign | 0x7C00;
  if (rest < 0x38800000) {
    // Floats next to 0.5 are 2^-24 apart, as f16's subnormals are, so the addition rounds.
    return sign | (std::bit_cast<std::uint32_t>(std::bit_cast<float>(rest) + 0.5F) & 0x7FF);
  }
  return sign | (rest - (112U << 23) + 0xFFF + (rest >> 13 & 1)) >> 13;
}

float from_bf16(std::uint16_t half) { return std::bit_cast<float>(std::uint32_t{half} << 16); }

std::uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return bits >> 16 | 0x40;
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

template <class From, class To, To (*kConvert)(From)>
void each(const void* from, void* to, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    From value;
    std::memcpy(&value, static_cast<const std::byte*>(from) + i * sizeof(From), sizeof(From));
    const To result = kConvert(value);
    std::memcpy(static_cast<std::byte*>(to) + i * sizeof(To), &result, sizeof(To));
  }
}

}  // namespace

void convert(const void* from, DType from_type, void* to, DType to_type, std::size_t count) {
  if (count == 0) return;
  if (from_type == to_type) {
    std::memcpy(to, from, count * size_of(to_type));
  } else if (to_type == DType::kF32) {
    (from_type == DType::kF16 ? each<std::uint16_t, float, from_f16>
                              : each<std::uint16_t, float, from_bf16>)(from, to, count);
  } else if (from_type == DType::kF32) {
    (to_type == DType::kF16 ? each<float, std::uint16_t, to_f16>
                            : each<float, std::uint16_t, to_bf16>)(from, to, count);
  } else {
    std::array<float, 256> wide;
    for (std::size_t at = 0; at < count; at += wide.size()) {
      const std::size_t n = std::min(wide.size(), count - at);
      convert(static_cast<const std::byte*>(from) + 2 * at, from_type, wide.data(), DType::kF32, n);
      convert(wide.data(), DType::kF32, static_cast<std::byte*>(to) + 2 * at, to_type, n);
    }
  }
}

}  // namespace pd
