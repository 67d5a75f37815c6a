#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "device/panels.h"

// Packs weights into panels, and says how inputs are rounded to meet them.
namespace pd::cpu {

// Writes the panels of `rows`, which start at a multiple of `lanes`, to `panels`.
// The matrix's last panel is filled up with zero weights.
void pack_panels(const Matrix& matrix, Range rows, int lanes, std::byte* panels);

// 32 inputs of one token, rounded to 8 bits.
struct alignas(16) Int8Chunk {
  std::int8_t values[kChunk];
  float scale;  // negative if a second chunk holds what this one's rounding left
  float sum;    // of the rounded inputs, for the mins
  // What the sum of products starts from, so that it counts the codes from their centre; for each
  // half of the chunk if in_halves, else just one. With a centre of 0, each half's `sum` instead.
  std::int32_t starts[2];

  bool has_rest() const { return std::bit_cast<std::int32_t>(scale) < 0; }
};

// Tokens are laid out [first or second][tile][chunk][token]; the last tile is only as wide as it
// needs to be.
inline constexpr int kInt8Tile = 32;

// Where one token's chunks lie among `all`, which has room for 2 * tokens * cols / kChunk.
struct Int8Slots {
  Int8Slots(Int8Chunk* all, int tokens, std::size_t cols, int token)
      : first(all + token / kInt8Tile * kInt8Tile * cols / kChunk + token % kInt8Tile),
        stride(std::min(kInt8Tile, tokens - token / kInt8Tile * kInt8Tile)),
        rest_offset(tokens * cols / kChunk) {}

  Int8Chunk* first;
  int stride;
  std::size_t rest_offset;  // from a chunk to its second
};

// Sums of products count codes from this number, which halves their range. Matrices that have the
// same centre share their Int8Chunks.
constexpr int centre_of(int bits, bool affine) { return affine && bits <= 4 ? 0 : 1 << (bits - 1); }

// The width of the whole numbers that a codebook's codes are looked up as.
constexpr int looked_up_bits(int bits, FactorType factors) {
  return factors == FactorType::kE8M0 ? 5 : factors == FactorType::kE4M3 ? 6 : bits == 3 ? 7 : 8;
}

// FP8 needs no centre, and takes that of the 8-bit codes that it is often mixed with.
constexpr int centre_of(const Scheme& scheme) {
  const bool table = scheme.code_type == CodeType::kTable;
  return centre_of(table ? looked_up_bits(scheme.bits, scheme.factor_type) : scheme.bits,
                   scheme.affine);
}

// Whether each half of a chunk is summed by itself: at 3, 6 and 7 bits.
constexpr bool in_halves(int centre) { return centre == 4 || centre == 32 || centre == 64; }

}  // namespace pd::cpu
