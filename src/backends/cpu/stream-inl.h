// Products of plain weights with a few tokens. Included once for each instruction set.
//
// Here columns lie along the vectors, and in product-inl.h tokens do. Both add up an output in one
// order, so that a token's result is the same in every bit whatever batch it is in:
//
//   total = 0
//   for each block of columns:
//     lane i = the sum, from 0, of the products of the block's columns i, i + kLanes, and so on
//     for each quad of lanes:  total += ((lane 0 + lane 1) + lane 2) + lane 3

#if defined(PD_CPU_STREAM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PD_CPU_STREAM_INL_H
#undef PD_CPU_STREAM_INL_H
#else
#define PD_CPU_STREAM_INL_H
#endif

#include <algorithm>
#include <array>

#include "backends/cpu/kernels.h"
#include "backends/cpu/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pd::cpu::HWY_NAMESPACE {

constexpr int kLineBytes = 64;

// With AVX2 or AVX-512, groups of tokens share each widened weight, and four such groups still beat
// a tile.
constexpr int kStreamGroup = HWY_TARGET == HWY_AVX3 ? 6 : HWY_TARGET == HWY_AVX2 ? 3 : 0;
constexpr int kStreamTokens = kStreamGroup > 0 ? 4 * kStreamGroup : kTileWidth / 4;

// The columns in each block but the last, as even as they can be.
HWY_INLINE int block_columns(int cols) {
  return round_up(ceil_div(cols, ceil_div(cols, kProductDepth)), kProductStep);
}

// Adds the lanes of four outputs' sums to their totals.
HWY_INLINE void add_lanes(Vec* four, float* totals) {
  transpose_in_quads(four);
  alignas(Vec) float quads[kLanes];
  store(hn::Add(hn::Add(hn::Add(four[0], four[1]), four[2]), four[3]), quads);
  asm("" : "+m"(quads));  // or the compiler shuffles for each quad, where a load costs less
  const hn::FixedTag<float, 4> quad;
  auto total = hn::Load(quad, totals);
  HWY_UNROLL(4)
  for (int i = 0; i < kLanes; i += 4) total = hn::Add(total, hn::Load(quad, quads + i));
  hn::Store(total, quad, totals);
}

// One row of each stream, times kTokens inputs. Calls fetch(row, line) as it reaches each line.
template <DType kType, int kCount, int kTokens>
HWY_INLINE void stream_rows(const Product& p, const std::array<int, kCount>& rows, int token,
                            int block, const auto& fetch) {
  const int cols = p.weight.cols;
  const float* input = p.input + static_cast<std::size_t>(token) * cols;
  const std::byte* weights[kCount];
  HWY_UNROLL(8)
  for (int s = 0; s < kCount; ++s) weights[s] = p.weight.row(rows[s]);
  alignas(16) float totals[kTokens][kCount] = {};

  for (int col = 0; col < cols;) {
    Vec sums[kTokens][kCount];
    HWY_UNROLL(24)
    for (int i = 0; i < kTokens * kCount; ++i) sums[i / kCount][i % kCount] = splat(0);
    const auto add = [&](int first, int count) HWY_ATTR {
      HWY_UNROLL(8)
      for (int s = 0; s < kCount; ++s) {
        const Vec w = widen<kType>(weights[s] + first * size_of(kType), count);
        HWY_UNROLL(6)
        for (int t = 0; t < kTokens; ++t) {
          add_product(w, load(input + t * cols + first, count), sums[t][s]);
        }
      }
    };

    constexpr int kLine = kLineBytes / size_of(kType);
    const int end = std::min(col + block, cols);
    for (std::size_t line = col / kLine; col + kLine <= end; col += kLine, ++line) {
      HWY_UNROLL(8)
      for (const std::byte* row : weights) fetch(row, line);
      HWY_UNROLL(4)
      for (int i = 0; i < kLine; i += kLanes) add(col + i, kLanes);
    }
    for (; HWY_UNLIKELY(col < end); col += kLanes) add(col, std::min(kLanes, end - col));

    HWY_UNROLL(6)
    for (int i = 0; i < kTokens * kCount; i += 4)
      add_lanes(&sums[i / kCount][i % kCount], &totals[i / kCount][i % kCount]);
  }

  HWY_UNROLL(8)
  for (int s = 0; s < kCount; ++s) {
    if (s > 0 && rows[s] == rows[s - 1]) break;
    HWY_UNROLL(6)
    for (int t = 0; t < kTokens; ++t) {
      float& out = p.out[(token + t) * p.out_stride + rows[s]];
      out = p.accumulate ? totals[t][s] + out : totals[t][s];
    }
  }
}

// The row that each stream has reached. One that has run out repeats its neighbour's, and is not
// stored.
template <int kCount>
HWY_INLINE std::array<int, kCount> rows_at(Range all, int step) {
  const int each = ceil_div(all.size(), kCount);
  std::array<int, kCount> rows = {all.begin + step};
  for (int s = 1; s < kCount; ++s) {
    rows[s] = rows[0] + s * each < all.end ? rows[0] + s * each : rows[s - 1];
  }
  return rows;
}

// Several tokens share each widened weight. The first pass over a row cannot wait for memory,
// so every pass fetches its share of the next row.
template <DType kType>
HWY_FLATTEN HWY_NOINLINE void stream_in_groups(const Product& p) {
  const int block = block_columns(p.weight.cols);
  const int passes = ceil_div(p.tokens, kStreamGroup);
  const std::size_t row_bytes = p.weight.row_bytes();
  const std::size_t pace = ceil_div(kLineBytes, passes);
  for (int step = 0; step < ceil_div(p.rows.size(), kStreams); ++step) {
    const auto rows = rows_at<kStreams>(p.rows, step);
    for (int pass = 0, token = 0; pass < passes; ++pass) {
      const std::size_t share = row_bytes + pass * row_bytes / passes;
      const auto fetch = [&](const std::byte* row, std::size_t line)
                             HWY_ATTR { prefetch_for_later(row + share + line * pace); };
      const int group = ceil_div(p.tokens - token, passes - pass);
      if (group == 3) stream_rows<kType, kStreams, 3>(p, rows, token, block, fetch);
      if constexpr (kStreamGroup == 3) {
        if (group == 2) stream_rows<kType, kStreams, 2>(p, rows, token, block, fetch);
      } else {
        if (group == 4) stream_rows<kType, kStreams, 4>(p, rows, token, block, fetch);
        if (group == 5) stream_rows<kType, kStreams, 5>(p, rows, token, block, fetch);
        if (group == 6) stream_rows<kType, kStreams, 6>(p, rows, token, block, fetch);
      }
      token += group;
    }
  }
}

template <DType kType, int kCount = kMostStreams>
HWY_FLATTEN void stream_as(const Product& p) {
  if constexpr (kStreamGroup > 0) {
    if (p.tokens >= 3) return stream_in_groups<kType>(p);
  }
  if constexpr (kCount > kStreams) {
    if (streams() < kCount) return stream_as<kType, kStreams>(p);
  }
  const int block = block_columns(p.weight.cols);
  const auto fetch = [](const std::byte* row, std::size_t line)
                         HWY_ATTR { prefetch(row + line * kLineBytes + ahead_bytes(kCount)); };
  for (int step = 0; step < ceil_div(p.rows.size(), kCount); ++step) {
    const auto rows = rows_at<kCount>(p.rows, step);
    int token = 0;
    for (; token + 2 <= p.tokens; token += 2)
      stream_rows<kType, kCount, 2>(p, rows, token, block, fetch);
    if (token < p.tokens) stream_rows<kType, kCount, 1>(p, rows, token, block, fetch);
  }
}

inline void stream(const Product& p) {
  switch (p.weight.type) {
    case DType::kF32:
      return stream_as<DType::kF32>(p);
    case DType::kF16:
      return stream_as<DType::kF16>(p);
    case DType::kBF16:
      return stream_as<DType::kBF16>(p);
  }
}

}  // namespace pd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
