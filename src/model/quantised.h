#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/numbers.h"
#include "base/types.h"

namespace pd {

// How a quantised row stands for its weights, whatever file it came from:
//
//   weight = scale * group_scale * (code - zero()) + min * group_min
//
// A code is an unsigned number of `bits` bits. `scale` and `min` belong to a block of weights.
// A block may be cut into groups, each with its own small whole-number factors; if it is not,
// those are 1. Only an affine scheme has mins. A device takes every scheme that supported() does.
struct Scheme {
  int bits = 4;
  int block = 32;
  int group = 32;
  bool affine = false;
  DType scale_type = DType::kF16;  // of the mins too

  constexpr int zero() const { return affine ? 0 : 1 << (bits - 1); }
  constexpr bool grouped() const { return group < block; }
  bool supported() const;
  std::size_t row_bytes(int cols) const;  // with nothing wasted; `block` divides `cols`
  bool operator==(const Scheme&) const = default;
};

constexpr Scheme symmetric_scheme(int bits) { return {bits}; }  // 4, 5 or 8 bits
// 2 to 6 or 8 bits, in blocks of 32, 64 or 128.
constexpr Scheme affine_scheme(int bits, int block, DType scale_type) {
  return {bits, block, block, true, scale_type};
}
// 4 or 5 bits, affine, in groups of 32; or 6 bits, symmetric, in groups of 16.
constexpr Scheme grouped_scheme(int bits) { return {bits, 256, bits == 6 ? 16 : 32, bits != 6}; }

// One row, taken apart. A part that its scheme lacks is empty.
struct CodedRow {
  CodedRow(const Scheme& row_scheme, int cols);

  Scheme scheme;
  std::vector<std::uint8_t> codes;        // [cols]
  std::vector<std::byte> scales, mins;    // [blocks] of scheme.scale_type
  std::vector<std::int8_t> group_scales;  // [groups]
  std::vector<std::int8_t> group_mins;    // [groups]

  // For each group, the exact pair in: weight = step * (code - zero()) + offset.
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
