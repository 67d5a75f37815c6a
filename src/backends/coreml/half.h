#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "base/numbers.h"

namespace pd::coreml {

using Half = std::uint16_t;  // the bits of an f16

inline Half to_half(float value) {
  Half half = 0;
  convert(&value, DType::kF32, &half, DType::kF16, 1);
  return half;
}

inline float from_half(Half half) {
  float value = 0;
  convert(&half, DType::kF16, &value, DType::kF32, 1);
  return value;
}

inline std::vector<Half> to_halves(std::span<const float> values) {
  std::vector<Half> halves(values.size());
  convert(values.data(), DType::kF32, halves.data(), DType::kF16, values.size());
  return halves;
}

// Infinite or NaN if any of the values is. Without their signs, the bits sort as the numbers do.
inline float largest_magnitude(std::span<const Half> values) {
  Half largest = 0;
  for (const Half value : values) largest = std::max<Half>(largest, value & 0x7FFF);
  return from_half(largest);
}

}  // namespace pd::coreml
