#pragma once

#include <array>
#include <cstdint>

#include "backends/cuda/kernels/matrix.h"

// How a lane's codes become its words of a span, as matrix.h lays them out. Both the host and the
// device pack weights.
namespace pd::cuda {

inline constexpr std::uint32_t kEachByte = 0x01010101;

// `stored` has a code of `bits` in each byte. Words are of 32 bits, or vectors of those.
template <int kWidth, bool kWhole, class Words>
constexpr void add_quarter(Words stored, int bits, int j, int quarter,
                           std::array<Words, kWidth>& words) {
  const std::uint32_t widening = (kEachByte << (kWidth - 1)) - (kEachByte << (bits - 1));
  const Words codes = kWhole ? (stored + widening) ^ (kEachByte << (kWidth - 1)) : stored;
  if constexpr (kWidth == 8) {
    words[4 * j + quarter] = codes;
  } else if constexpr (kWhole) {
    words[2 * j + quarter % 2] |= (codes >> (kWidth - 4) & 15 * kEachByte) << (quarter < 2 ? 4 : 0);
    if constexpr (kWidth == 6) words[4 + j] |= (codes & 3 * kEachByte) << 2 * quarter;
  } else {
    const Words pairs = (codes | codes >> 4) & 0x00FF00FF;
    const Words nibbles = ((pairs | pairs >> 8) & 0xFFFF) << quarter / 2 * 16;
    if constexpr (kWidth == 4) words[2 * j + quarter % 2] |= nibbles;
    if constexpr (kWidth < 4) words[j] |= (nibbles & 0x33333333) << quarter % 2 * 2;
    if constexpr (kWidth == 3) words[2] |= (nibbles >> 2 & 0x11111111) << (2 * j + quarter % 2);
  }
}

// Returns use<kWidth, kWhole>() for the scheme.
template <class Use>
auto with_packing(const Scheme& scheme, const Use& use) {
  const int width = code_width(scheme);
  if (packing_of(scheme) == Packing::kWhole) {
    if (width == 4) return use.template operator()<4, true>();
    return width == 6 ? use.template operator()<6, true>() : use.template operator()<8, true>();
  }
  if (width == 2) return use.template operator()<2, false>();
  if (width == 3) return use.template operator()<3, false>();
  return width == 4 ? use.template operator()<4, false>() : use.template operator()<8, false>();
}

}  // namespace pd::cuda
