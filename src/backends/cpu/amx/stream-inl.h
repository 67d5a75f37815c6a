// Products of 16-bit weights with a few tokens on the matrix unit. Included for AVX-512 only.
//
// Each output meets the same products in the same order as in product-inl.h, so it is the same in
// every bit. Here the tiles are only as wide as the tokens need, and memory sets the pace.

#pragma once

#include <array>

#include "backends/cpu/amx/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pd::cpu::HWY_NAMESPACE::amx {

// The unit can load only what has reached the cache, so it works some steps behind the splitting.
constexpr int kLag = 2;
constexpr int kRing = 4;  // steps of split weights

// Leaves in tile 0 the products of one row of each stream. The unit's work on one step is spread
// among the splitting of a later one, so that the requests to memory never pause.
template <DType kType>
HWY_INLINE void stream_rows(const AmxTiles& tiles, const Product& p,
                            const std::array<int, kAmxRows>& rows, int width, float* ring) {
  constexpr std::size_t kWeightStride = kLanes * sizeof(float);
  const std::size_t input_stride = width * sizeof(float);
  const int cols = p.weight.cols;
  const std::byte* from[kAmxRows];
  for (int r = 0; r < kAmxRows; ++r) from[r] = p.weight.row(rows[r]);

  // Splits `count` columns of this step, if any.
  const auto advance = [&](std::size_t step, int count) HWY_ATTR {
    const auto split = [&](int first, int end) HWY_ATTR {
      if (count <= 0) return;
#pragma GCC unroll 8
      for (int r = first; r < end; ++r) {
        const std::byte* line = from[r] + step * kLineBytes;
        __builtin_prefetch(line + ahead_bytes(kAmxRows));
        split_row<kType>(line, count, ring + step % kRing * kStepFloats + r * kLanes);
      }
    };
    if (step < kLag) return split(0, kAmxRows);
    const float* weights = ring + (step - kLag) % kRing * kStepFloats;
    const float* inputs = p.input + (step - kLag) * kStep * width;
    tiles.load<4>(weights, kWeightStride);
    split(0, 3);
    tiles.load<6>(inputs, input_stride);
    tiles.add_bf16<0, 4, 6>();
    split(3, 7);
    tiles.load<7>(inputs + kLanes * width, input_stride);
    tiles.add_bf16<0, 4, 7>();
    split(7, 11);
    if constexpr (kType == DType::kF16) {
      tiles.load<5>(weights + kHalfStep, kWeightStride);
      tiles.add_bf16<0, 5, 7>();
    }
    split(11, kAmxRows);
  };
  tiles.zero<0>();
  int step = 0;
  for (; step < cols / kStep; ++step) advance(step, kStep);
  for (; step < ceil_div(cols, kStep) + kLag; ++step) advance(step, cols - step * kStep);
}

template <DType kType>
HWY_NOINLINE HWY_FLATTEN void stream_as(const Product& p, float* scratch) {
  const int width = MatrixKernels::tile_width(p.tokens);
  const AmxTiles tiles(2 * kStep, width);
  float* sums = scratch + kRing * kStepFloats;  // [rows][width]
  for (int turn = 0; turn < ceil_div(p.rows.size(), kAmxRows); ++turn) {
    const auto rows = rows_at<kAmxRows>(p.rows, turn);
    stream_rows<kType>(tiles, p, rows, width, scratch);
    tiles.store<0>(sums, width * sizeof(float));
    for (int r = 0; r < kAmxRows && (r == 0 || rows[r] != rows[r - 1]); ++r) {
      for (int t = 0; t < p.tokens; ++t) {
        float& out = p.out[t * p.out_stride + rows[r]];
        out = p.accumulate ? sums[r * width + t] + out : sums[r * width + t];
      }
    }
  }
}

inline void stream(const Product& p, float* scratch) {
  (p.weight.type == DType::kF16 ? stream_as<DType::kF16> : stream_as<DType::kBF16>)(p, scratch);
}

}  // namespace pd::cpu::HWY_NAMESPACE::amx
HWY_AFTER_NAMESPACE();
