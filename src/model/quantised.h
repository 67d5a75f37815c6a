#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/numbers.h"
#include "base/types.h"

namespace pd {

// What a code stands for: itself less zero(), an entry of a codebook, or an E4M3 float.
enum class CodeType { kWhole, kTable, kFp8 };
// What the byte of a group's factor is: a signed number, 2^(byte - 127), or an E4M3 float.
enum class FactorType { kWhole, kE8M0, kE4M3 };

// Code c stands for values[c] * unit. The unit is a power of two.
struct Codebook {
  alignas(4) std::array<std::int8_t, 16> values = {};
  float unit = 1;

  bool operator==(const Codebook&) const = default;
};

// How a quantised row stands for its weights, whatever file it came from:
//
//   weight = scale * group_scale * value(code) + min * group_min
//
// A code is an unsigned number of `bits` bits. `scale` and `min` belong to a block of weights.
// A block may be cut into groups, each with its own one-byte factors; if it is not, those are 1.
// Only an affine scheme has mins. A microscaled one has floats for factors, and one scale for the
// whole row. A device takes every scheme that supported() does.
struct Scheme {
  int bits = 4;
  int block = 32;
  int group = 32;
  bool affine = false;
  DType scale_type = DType::kF16;  // of the mins too; if microscaled, one that holds every factor
  CodeType code_type = CodeType::kWhole;
  FactorType factor_type = FactorType::kWhole;
  Codebook book = {};

  constexpr bool whole() const { return code_type == CodeType::kWhole; }
  constexpr int zero() const { return affine || !whole() ? 0 : 1 << (bits - 1); }
  constexpr bool grouped() const { return group < block; }
  constexpr bool microscaled() const { return factor_type != FactorType::kWhole; }
  constexpr bool has_factors() const { return grouped() || microscaled(); }
  // Whether a group's two factors are from 0 to 15, and so share a byte.
  constexpr bool has_small_factors() const { return grouped() && bits == 2; }

  float value(int code) const;  // without the codebook's unit, which counts with the scale
  bool supported() const;
  std::size_t block_bytes() const;
  std::size_t row_bytes(int cols) const;  // with nothing wasted; `block` divides `cols`
  bool operator==(const Scheme&) const = default;
};

constexpr Scheme symmetric_scheme(int bits) { return {bits}; }  // 4, 5 or 8 bits
// 2 to 6 or 8 bits, in blocks of 32, 64 or 128.
constexpr Scheme affine_scheme(int bits, int block, DType scale_type) {
  return {bits, block, block, true, scale_type};
}
// 2, 4 or 5 bits, affine; or 3 or 6 bits, symmetric. Groups are of 32 at 4 and 5 bits, else of 16.
constexpr Scheme grouped_scheme(int bits) {
  return {bits, 256, bits == 4 || bits == 5 ? 32 : 16, bits % 3 != 0};
}
// 4 bits in blocks of 32, or in blocks of 256 with groups of 32; or 3 bits in blocks of 256 with
// groups of 16, and values from -64 to 63.
constexpr Scheme table_scheme(int bits, int block, const Codebook& book) {
  return {bits, block, bits == 3 ? 16 : 32, false, DType::kF16, CodeType::kTable, {}, book};
}
// E2M1 floats: MXFP4 with E8M0 factors, or NVFP4 with E4M3 ones.
constexpr Scheme fp4_scheme(FactorType factors) {
  constexpr Codebook kE2M1 = {{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, 0.5F};
  const int group = factors == FactorType::kE4M3 ? 16 : 32;
  return {4, 32, group, false, DType::kBF16, CodeType::kTable, factors, kE2M1};
}
// In blocks of 32, 64 or 128.
constexpr Scheme fp8_scheme(int block) {
  return {8, block, block, false, DType::kF32, CodeType::kFp8};
}
constexpr Scheme mxfp8_scheme() {
  return {8, 32, 32, false, DType::kBF16, CodeType::kFp8, FactorType::kE8M0};
}

inline constexpr int kE8M0Bias = 127;  // the byte that stands for 1

float from_e4m3(std::uint8_t byte);

// One row, taken apart. A part that its scheme lacks is empty.
struct CodedRow {
  CodedRow(const Scheme& row_scheme, int cols);

  Scheme scheme;
  std::vector<std::uint8_t> codes;  // [cols]
  // [blocks] of scheme.scale_type. If microscaled, `scales` has what set_row_scale was given.
  std::vector<std::byte> scales, mins;
  std::vector<std::int8_t> group_scales;  // [groups]
  std::vector<std::int8_t> group_mins;    // [groups]

  // For a microscaled row, once its codes and factors are in place. Some formats divide.
  void set_row_scale(float times, float over = 1);
  float row_scale() const;
  // For a row in fp8_scheme, likewise.
  void set_block_scale(int block, float scale);

  // For each group, the exact pair in: weight = step * value(code) + offset.
  void factors(float* steps, float* offsets) const;
  void expand(float* weights) const;  // [cols]
};

// The rows of a quantised matrix. A file type is one subclass, and each device packs what it
// decodes into a layout of its own. Any number of threads may call it at once.
class Quantised {
 public:
  Quantised(const Scheme& scheme, std::string name) : scheme_(scheme), name_(std::move(name)) {}
  virtual ~Quantised() = default;

  const Scheme& scheme() const { return scheme_; }
  const std::string& name() const { return name_; }  // as users know it, such as "q4_k"

  // `out` was made for this scheme and width. Never throws.
  virtual void decode(int row, CodedRow& out) const = 0;
  // Where decode reads most of a row from, for a caller to prefetch; may be empty.
  virtual std::span<const std::byte> stored(int /*row*/) const { return {}; }
  // A hint that the caller has its own copy of these rows. They can still be decoded.
  virtual void release(Range /*rows*/) const {}

 private:
  Scheme scheme_;
  std::string name_;
};

}  // namespace pd
