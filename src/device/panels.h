#pragma once

#include <cstddef>

#include "model/matrix.h"

// The one layout that the CPU's kernels read quantised weights in. A GPU reads it too, when it
// borrows weights that lie on the host.
//
// A panel interleaves as many rows as a vector has 32-bit lanes, so that each lane sums one output
// and nothing is ever added across lanes. It is one run of bytes, no larger than its rows' bits:
//
//   if microscaled:  f32 row_scales[lanes], times the codebook's unit
//   for each block:  scales[lanes], mins[lanes]
//     for each chunk of 32 columns:  group_scales[groups][lanes], group_mins[lanes], planes
//
// A part that the scheme lacks is left out. A chunk's codes are eight vectors, of four columns in
// each lane. Their low bits form one plane and any others a second. A plane that is `w` bits wide
// takes `w` vectors, and keeps vector j in its vector j % w, from bit j / w * w of each byte.
// Small factors share a byte, with the min above. FP8 codes are not in planes but [column][lanes].
namespace pd {

inline constexpr int kChunk = 32;
inline constexpr int kMostLanes = 16;

constexpr int low_plane_bits(int bits) { return bits >= 8 ? 8 : bits >= 4 ? 4 : 2; }

inline std::size_t panel_bytes(const Matrix& matrix, int lanes) {
  return lanes * matrix.row_bytes();
}

// What a matrix takes among others: its panels, or else its plain numbers.
inline std::size_t host_bytes(const Matrix& matrix, int lanes) {
  const int rows = matrix.quantised ? round_up(matrix.rows, lanes) : matrix.rows;
  return round_up<std::size_t>(rows * matrix.row_bytes(), 64);
}

}  // namespace pd
