// Transposes in registers. A quad is four lanes. Included once for each instruction set.

#if defined(PD_CPU_TRANSPOSE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PD_CPU_TRANSPOSE_INL_H
#undef PD_CPU_TRANSPOSE_INL_H
#else
#define PD_CPU_TRANSPOSE_INL_H
#endif

#include <algorithm>

#include "backends/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pd::cpu::HWY_NAMESPACE {

constexpr int kQuads = kLanes / 4;

// Within each quad, number i of vector j changes places with number j of vector i.
HWY_INLINE void transpose_in_quads(Vec* four) {
  const Vec even_low = hn::InterleaveLower(kFloats, four[0], four[2]);
  const Vec even_high = hn::InterleaveUpper(kFloats, four[0], four[2]);
  const Vec odd_low = hn::InterleaveLower(kFloats, four[1], four[3]);
  const Vec odd_high = hn::InterleaveUpper(kFloats, four[1], four[3]);
  four[0] = hn::InterleaveLower(kFloats, even_low, odd_low);
  four[1] = hn::InterleaveUpper(kFloats, even_low, odd_low);
  four[2] = hn::InterleaveLower(kFloats, even_high, odd_high);
  four[3] = hn::InterleaveUpper(kFloats, even_high, odd_high);
}

// Quad i of vector j changes places with quad j of vector i. The vectors are `stride` apart.
template <class Tag>
HWY_INLINE void transpose_quads(Tag tag, [[maybe_unused]] Vec* vectors,
                                [[maybe_unused]] int stride) {
  if constexpr (hn::MaxLanes(tag) > 4) {
    HWY_UNROLL(2)
    for (int apart = kQuads / 2; apart > 0; apart /= 2) {
      HWY_UNROLL(4)
      for (int i = 0; i < kQuads; ++i) {
        if (i & apart) continue;
        const Vec a = vectors[i * stride];
        const Vec b = vectors[(i + apart) * stride];
        vectors[i * stride] =
            apart == 2 ? hn::ConcatLowerLower(tag, b, a) : hn::InterleaveEvenBlocks(tag, a, b);
        vectors[(i + apart) * stride] =
            apart == 2 ? hn::ConcatUpperUpper(tag, b, a) : hn::InterleaveOddBlocks(tag, a, b);
      }
    }
  }
}

HWY_INLINE void transpose_square(Vec* square) {
  HWY_UNROLL(4)
  for (int row = 0; row < kLanes; row += 4) transpose_in_quads(square + row);
  HWY_UNROLL(4)
  for (int i = 0; i < 4; ++i) transpose_quads(kFloats, square + i, 4);
}

// Calls put(col, vector) for the square at `from`. Beyond `rows` and `cols` are zeros.
HWY_INLINE void for_each_column(const float* from, std::size_t stride, int rows, int cols,
                                const auto& put) {
  Vec square[kLanes];
  if (rows >= kLanes && cols >= kLanes) {
    HWY_UNROLL(16)
    for (int row = 0; row < kLanes; ++row) square[row] = load(from + row * stride);
  } else {
    HWY_UNROLL(16)
    for (int row = 0; row < kLanes; ++row)
      square[row] = row < rows ? load(from + row * stride, std::min(cols, kLanes)) : splat(0);
  }
  transpose_square(square);
  HWY_UNROLL(16)
  for (int col = 0; col < kLanes; ++col) put(col, square[col]);
}

// to[col][row] = (or +=) from[row][col]
HWY_NOINLINE HWY_FLATTEN inline void transpose(const float* from, std::size_t from_stride, int rows,
                                               int cols, float* to, std::size_t to_stride,
                                               bool accumulate) {
  for (int col = 0; col < cols; col += kLanes) {
    for (int row = 0; row < rows; row += kLanes) {
      const int count = std::min(kLanes, rows - row);
      for_each_column(from + row * from_stride + col, from_stride, count, cols - col,
                      [&](int i, Vec values) HWY_ATTR {
                        if (col + i >= cols) return;
                        float* out = to + (col + i) * to_stride + row;
                        store(accumulate ? hn::Add(values, load(out, count)) : values, out, count);
                      });
    }
  }
}

}  // namespace pd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
