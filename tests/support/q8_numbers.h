#pragma once

#include <cmath>
#include <vector>

#include "base/numbers.h"
#include "base/random.h"
#include "device/kv_q8.h"

// For holding a device's 8-bit KV to the host's.
namespace pd::test {

// `numbers` are heads of `dim`.
inline std::vector<float> rounded_to_q8(std::vector<float> numbers, int dim) {
  std::vector<std::uint16_t> halves(dim);
  std::vector<std::int8_t> codes(dim);
  std::vector<std::uint8_t> scales(q8::blocks_in(dim));
  for (std::size_t at = 0; at < numbers.size(); at += dim) {
    convert(&numbers[at], DType::kF32, halves.data(), DType::kF16, dim);
    q8::encode(halves.data(), dim, codes.data(), scales.data());
    q8::decode(codes.data(), scales.data(), dim, halves.data());
    convert(halves.data(), DType::kF16, &numbers[at], DType::kF32, dim);
  }
  return numbers;
}

// Runs that are each of some size, from below f16's range to its top, and a few that do not fit it.
inline std::vector<float> numbers_of_every_size(int count) {
  constexpr int kRun = 48;
  std::vector<float> numbers(count);
  for (int i = 0; i < count; ++i) {
    const int halvings = i / kRun % 44;
    const float size = std::ldexp(q8::kLargestHalf, -halvings);
    numbers[i] =
        size * (2 * random_unit(1, i) - 1) * (halvings > 0 ? 1 + random_unit(2, i / kRun) : 1);
  }
  numbers.at(1) = q8::kLargestHalf;
  numbers.at(700) = NAN;
  numbers.at(801) = -INFINITY;
  numbers.at(902) = 65520;
  return numbers;
}

// Here a NaN equals a NaN.
inline int count_unequal(const std::vector<float>& found, const std::vector<float>& expected) {
  int count = 0;
  for (std::size_t i = 0; i < expected.size(); ++i)
    count += std::isnan(expected[i]) ? !std::isnan(found.at(i)) : found.at(i) != expected[i];
  return count;
}

}  // namespace pd::test
