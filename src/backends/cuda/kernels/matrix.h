#pragma once

#include <algorithm>
#include <cstddef>

#include "base/numbers.h"
#include "model/quantised.h"

// How weights lie in GPU memory.
namespace pd::cuda {

// Rows and columns of plain matrices and of activations are padded with zeros to a multiple of
// this.
inline constexpr int kPad = 8;

// A packed matrix is strips of 16 rows, each a run of patches of 256 columns, padded with zeros.
// A patch is laid out for one warp's tensor-core products. With g = lane / 4 and t = lane % 4, a
// lane has rows 2g and 2g + 1: their columns 2t, 2t + 8, 2t + 1 and 2t + 9 of every 16, in that
// order, and their factors for groups 2t and 2t + 1, of 32 columns each.
//
// First come planes of factors, of 16 bits each, as [lane][group % 2][row % 2]:
//   ungrouped: the scales, then any mins. For f32 these are the upper halves; the lower follow.
//   grouped: a group's int8 scale and min, or its two halves' scales; then f16 [row][scale, min]
//   for the whole patch. Small factors share their half's byte, with the min above. Where a group
//   has one byte in all, so has its place in the plane.
//   microscaled: likewise, but with the row's f32 scale for the whole patch.
//
// Then come the codes, a span of two groups at a time; a strip ends with its last real span. They
// are less 2^(bits - 1), as signed numbers of `width` bits, so a lane has `width` words of a span.
// The words lie in planes of [lane][4] while four are left, then of [lane][2], then of [lane].
// For group j, let quarter q be the four columns of half q / 2 in row 2g + q % 2, a byte for each.
//   8 bits: it is word 4j + q.
//   4 bits: it is the upper (q < 2) or lower nibbles of word 2j + q % 2.
//   6 bits: its upper four likewise, and the other two are bits 2q and 2q + 1 of word 4 + j.
// FP8 codes lie as 8-bit ones do, but unchanged. So do a table's, which are nibbles: quarter q is
// the lower (q < 2) or upper half of word 2j + q % 2. In a table of up to eight values, that half
// of word j has two bits of each code, from bit 2 (q % 2) of its nibble, and that of word 2 has any
// third, in bit 2j + q % 2.
inline constexpr int kStripRows = 16;
inline constexpr int kPatchCols = 256;
inline constexpr int kSpanCols = 64;
inline constexpr int kGroupCols = 32;
inline constexpr int kPatchSpans = kPatchCols / kSpanCols;
inline constexpr int kPlaneBytes = 256;

// Up to eight values take one instruction to look up, so the grouped schemes of 2 and 3 bits count
// as tables too.
enum class Packing { kWhole, kTable8, kTable16, kFp8 };

constexpr Packing packing_of(const Scheme& scheme) {
  if (scheme.code_type == CodeType::kFp8) return Packing::kFp8;
  if (scheme.grouped() && scheme.bits <= 3) return Packing::kTable8;
  return scheme.whole() ? Packing::kWhole : Packing::kTable16;
}

constexpr int code_width(const Scheme& scheme) {
  if (packing_of(scheme) == Packing::kTable8) return scheme.bits;
  return std::max(round_up(scheme.bits, 2), 4);
}
constexpr int span_bytes(int width) { return kStripRows * kSpanCols * width / 8; }
constexpr bool has_half_groups(const Scheme& scheme) { return scheme.group < kGroupCols; }
constexpr bool has_byte_groups(const Scheme& scheme) {
  return scheme.has_factors() && !scheme.affine && !has_half_groups(scheme);
}

constexpr int factor_bytes(const Scheme& scheme) {
  if (scheme.has_factors()) return kPlaneBytes / (has_byte_groups(scheme) ? 2 : 1) + kStripRows * 4;
  return (scheme.affine ? 2 : 1) * (scheme.scale_type == DType::kF32 ? 2 : 1) * kPlaneBytes;
}

// Where the parts of a packed matrix lie, in bytes.
struct PatchLayout {
  int codes = 0;  // within a patch
  int patch = 0;
  int strip = 0;

  constexpr std::size_t offset(int of_strip, int across) const {
    return static_cast<std::size_t>(of_strip) * strip + static_cast<std::size_t>(across) * patch;
  }
  constexpr int size(int across) const { return std::min(+patch, strip - across * patch); }
};

struct DeviceMatrix {
  const std::byte* data = nullptr;
  DType type = DType::kF32;  // of the plain numbers, or that a packed matrix expands to
  int rows = 0;              // memory goes on to the end of the padding
  int cols = 0;              // a multiple of kPad
  bool packed = false;
  Scheme scheme;
  // Row r gives number `first_out + r * out_step` of a product.
  int first_out = 0;
  int out_step = 1;
  // If this is the first of a layer's experts, the others follow, this many bytes apart.
  std::size_t expert_bytes = 0;
  // If set, only some experts are here: [experts], each one's place. One with a negative place
  // gives a result that means nothing.
  const int* slots = nullptr;

  constexpr const std::byte* of_expert(int expert) const {
    return data + (slots ? std::max(slots[expert], 0) : expert) * expert_bytes;
  }
  constexpr int out_of(int row) const { return first_out + row * out_step; }
  constexpr int strips() const { return ceil_div(rows, +kStripRows); }
  constexpr int patches_across() const { return ceil_div(cols, +kPatchCols); }
  constexpr int spans_across() const { return ceil_div(cols, +kSpanCols); }
  constexpr PatchLayout layout() const {
    const int factors = factor_bytes(scheme);
    const int span = span_bytes(code_width(scheme));
    return {factors, factors + kPatchSpans * span,
            patches_across() * factors + spans_across() * span};
  }
  constexpr std::size_t bytes() const {
    return packed ? layout().offset(strips(), 0) : size_of(type) * round_up(rows, +kPad) * cols;
  }
};

}  // namespace pd::cuda
