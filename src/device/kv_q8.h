#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>

#include "base/numbers.h"

// KvType::kQ8. A head, or a latent row, is rounded to f16 and cut into blocks from its start. A
// block has a code from -127 to 127 for each number, and one byte for the step between codes.
//
// That byte is a float with five bits of exponent and three of fraction. So code * step is exact
// in f16, and coding those numbers again gives the same ones: slabs stay f16, and lose nothing.
namespace pd::q8 {

inline constexpr int kBlock = 16;
inline constexpr int kMostCode = 127;
inline constexpr float kLargestHalf = 65504;

// A scale is a step's byte. Shifted left by 7, it is the f16 for kHalfFactor * step.
inline constexpr unsigned kLeastScale = 8;   // 2^-20
inline constexpr unsigned kMostScale = 240;  // 512
inline constexpr unsigned kNotFinite = 255;  // makes the whole block NaN
inline constexpr float kHalfFactor = 64;
inline constexpr unsigned kFloatBias = (127 - 21) << 3;  // from a scale to the top of an f32
inline constexpr int kFloatShift = 20;
// A hair under 1 / kMostCode, so that no rounding lifts an exact step to the next.
inline constexpr float kStepShare = 1 / 127.001F;

constexpr int blocks_in(int numbers) { return (numbers + kBlock - 1) / kBlock; }
constexpr int bytes_for(int numbers) { return numbers + blocks_in(numbers); }

constexpr float step_of(unsigned scale) {
  return scale == kNotFinite ? std::numeric_limits<float>::quiet_NaN()
                             : std::bit_cast<float>((scale + kFloatBias) << kFloatShift);
}

// The nearest, with ties to even.
constexpr int code_of(float number, float step) {
  constexpr float kDropsFraction = 0x1.8p23F;
  const float code = number / step + kDropsFraction - kDropsFraction;
  return static_cast<int>(code > -kMostCode ? (code < kMostCode ? code : kMostCode) : -kMostCode);
}

// For a block whose largest magnitude is `largest`, an f16 number: the least step that reaches it.
// If it would round to a number that the step below reaches, it takes that one from the start.
constexpr unsigned scale_for(float largest) {
  if (!(largest <= kLargestHalf)) return kNotFinite;
  const float wanted = std::clamp(largest * kStepShare, step_of(kLeastScale), step_of(kMostScale));
  const unsigned scale = ((std::bit_cast<unsigned>(wanted) - 1) >> kFloatShift) + 1 - kFloatBias;
  const float rounded = static_cast<float>(code_of(largest, step_of(scale))) * step_of(scale);
  return scale > kLeastScale && rounded <= kMostCode * step_of(scale - 1) ? scale - 1 : scale;
}

inline constexpr int kAtOnce = 8 * kBlock;  // numbers that the host converts

// Codes `count` f16 numbers. Returns false if one is not finite.
inline bool encode(const std::uint16_t* halves, int count, std::int8_t* codes,
                   std::uint8_t* scales) {
  bool finite = true;
  for (int first = 0; first < count; first += kAtOnce) {
    const int size = std::min(count - first, kAtOnce);
    std::array<float, kAtOnce> numbers = {};
    std::array<std::int8_t, kAtOnce> coded;
    convert(halves + first, DType::kF16, numbers.data(), DType::kF32, size);
    for (int at = 0; at < size; at += kBlock) {
      // Without its sign, a NaN has higher bits than any number.
      int largest = 0;
      for (int i = 0; i < kBlock; ++i)
        largest = std::max(largest, std::bit_cast<int>(numbers[at + i]) & 0x7FFFFFFF);
      const unsigned scale = scale_for(std::bit_cast<float>(largest));
      const float step = step_of(scale);
      for (int i = 0; i < kBlock; ++i)
        coded[at + i] = static_cast<std::int8_t>(code_of(numbers[at + i], step));
      *scales++ = static_cast<std::uint8_t>(scale);
      finite &= scale != kNotFinite;
    }
    std::copy_n(coded.data(), size, codes + first);
  }
  return finite;
}

inline void decode(const std::int8_t* codes, const std::uint8_t* scales, int count,
                   std::uint16_t* halves) {
  std::array<float, kAtOnce> numbers;
  for (int first = 0; first < count; first += kAtOnce) {
    const int size = std::min(count - first, kAtOnce);
    for (int at = 0; at < size; at += kBlock) {
      const float step = step_of(*scales++);
      for (int i = at; i < std::min(at + kBlock, size); ++i)
        numbers[i] = static_cast<float>(codes[first + i]) * step;
    }
    convert(numbers.data(), DType::kF32, halves + first, DType::kF16, size);
  }
}

}  // namespace pd::q8
