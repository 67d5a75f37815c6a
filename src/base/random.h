#pragma once

#include <cstdint>

namespace pd {

inline constexpr std::uint64_t kSplitMixStep = 0x9E3779B97F4A7C15;
inline constexpr std::uint64_t kSplitMixFirst = 0xBF58476D1CE4E5B9;
inline constexpr std::uint64_t kSplitMixSecond = 0x94D049BB133111EB;

// The `index`th output of the SplitMix64 generator that starts from `key`. Having no state, it
// gives the same number in any order and on any device.
constexpr std::uint64_t random_bits(std::uint64_t key, std::uint64_t index) {
  std::uint64_t z = key + (index + 1) * kSplitMixStep;
  z = (z ^ z >> 30) * kSplitMixFirst;
  z = (z ^ z >> 27) * kSplitMixSecond;
  return z ^ z >> 31;
}

// Strictly between 0 and 1.
constexpr float random_unit(std::uint64_t key, std::uint64_t index) {
  return (static_cast<float>(static_cast<std::int32_t>(random_bits(key, index) >> 41)) + 0.5F) *
         0x1p-23F;
}

}  // namespace pd
