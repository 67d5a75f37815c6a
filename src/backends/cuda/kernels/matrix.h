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
// lane has rows g and g + 8: their columns 8t to 8t + 7 of each group of 32, and their factors for
// groups 2t and 2t + 1.
//
// First come the codes, less 2^(bits - 1), as signed numbers of `width` bits. A lane's word i is at
// [i / 4][lane][i % 4], and has four adjacent columns in its four bytes. For group j, let quarter q
// be row g + q % 2 * 8, from column 8t + q / 2 * 4.
//   8 bits: it is word 4j + q.
//   4 bits: it is the upper (q < 2) or lower nibbles of word 2j + q % 2.
//   6 bits: its upper four likewise, and the other two are bits 2q and 2q + 1 of word 16 + j.
// FP8 codes lie as 8-bit ones do, but unchanged. So do a table's, which are nibbles: quarter q is
// the lower (q < 2) or upper half of word 2j + q % 2. In a table of up to eight values, that half
// of word j has two bits of each code, from bit 2 (q % 2) of its nibble, and that of word 8 + j / 2
// has any third, in bit 2 (j % 2) + q % 2.
//
// Then come planes of factors, of 16 bits each, as [lane][group % 2][row / 8]:
//   ungrouped: the scales, then any mins. For f32 these are the upper halves; the lower follow.
//   grouped: a group's int8 scale and min, or its two halves' scales; then f16 [g][row / 8][scale,
//   min] for the whole patch. Small factors share their half's byte, with the min above.
//   microscaled: likewise, but with the row's f32 scale for the whole patch.
inline constexpr int kStripRows = 16;
inline constexpr int kPatchCols = 256;
inline constexpr int kGroupCols = 32;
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
constexpr int code_bytes(int width) { return kStripRows * kPatchCols * width / 8; }
constexpr bool has_half_groups(const Scheme& scheme) { return scheme.group < kGroupCols; }

constexpr int patch_bytes(const Scheme& scheme) {
  const int planes = (scheme.affine ? 2 : 1) * (scheme.scale_type == DType::kF32 ? 2 : 1);
  return code_bytes(code_width(scheme)) +
         (scheme.has_factors() ? kPlaneBytes + kStripRows * 4 : planes * kPlaneBytes);
}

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

  constexpr int out_of(int row) const { return first_out + row * out_step; }
  constexpr int strips() const { return ceil_div(rows, +kStripRows); }
  constexpr int patches_across() const { return ceil_div(cols, +kPatchCols); }
  constexpr std::size_t patch_offset(int strip, int across) const {
    return (static_cast<std::size_t>(strip) * patches_across() + across) * patch_bytes(scheme);
  }
  constexpr std::size_t bytes() const {
    return packed ? patch_offset(strips(), 0) : size_of(type) * round_up(rows, +kPad) * cols;
  }
};

}  // namespace pd::cuda
