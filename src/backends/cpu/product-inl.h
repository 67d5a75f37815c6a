// Products with weights, read where the file put them. Included once for each instruction set.

#if defined(PD_CPU_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PD_CPU_PRODUCT_INL_H
#undef PD_CPU_PRODUCT_INL_H
#else
#define PD_CPU_PRODUCT_INL_H
#endif

#include <algorithm>
#include <array>

#include "backends/cpu/kernels.h"
#include "backends/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pd::cpu::HWY_NAMESPACE {

constexpr int kLineBytes = 64;

// With AVX-512's registers, streaming beats a tile until that is nearly full.
constexpr bool kStreamsGroups = HWY_TARGET == HWY_AVX3;
constexpr int kStreamTokens = kStreamsGroups ? 24 : kTileWidth / 4;

// One row of each stream, times kTokens inputs. Calls fetch(row, line) as it reaches each line.
template <DType kType, int kCount, int kTokens>
HWY_INLINE void stream_rows(const Product& p, const std::array<int, kCount>& rows, int token,
                            const auto& fetch) {
  const int cols = p.weight.cols;
  const float* input = p.input + static_cast<std::size_t>(token) * cols;
  const std::byte* weights[kCount];
  Vec sums[kCount][kTokens];
  HWY_UNROLL(8)
  for (int s = 0; s < kCount; ++s) {
    weights[s] = p.weight.row(rows[s]);
    HWY_UNROLL(6)
    for (int t = 0; t < kTokens; ++t) sums[s][t] = splat(0);
  }
  const auto add = [&](int col, int count) HWY_ATTR {
    HWY_UNROLL(8)
    for (int s = 0; s < kCount; ++s) {
      const Vec w = widen<kType>(weights[s] + col * size_of(kType), count);
      HWY_UNROLL(6)
      for (int t = 0; t < kTokens; ++t) {
        sums[s][t] = hn::MulAdd(w, load(input + t * cols + col, count), sums[s][t]);
      }
    }
  };

  constexpr int kLine = kLineBytes / size_of(kType);
  int col = 0;
  for (std::size_t line = 0; col + kLine <= cols; col += kLine, ++line) {
    HWY_UNROLL(8)
    for (const std::byte* row : weights) fetch(row, line);
    HWY_UNROLL(4)
    for (int i = 0; i < kLine; i += kLanes) add(col + i, kLanes);
  }
  for (; col < cols; col += kLanes) add(col, std::min(kLanes, cols - col));

  HWY_UNROLL(8)
  for (int s = 0; s < kCount; ++s) {
    if (s > 0 && rows[s] == rows[s - 1]) break;
    HWY_UNROLL(6)
    for (int t = 0; t < kTokens; ++t) {
      float& out = p.out[(token + t) * p.out_stride + rows[s]];
      out = hn::ReduceSum(kFloats, sums[s][t]) + (p.accumulate ? out : 0);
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

// Three to six tokens share each widened weight. The first pass over a row cannot wait for memory,
// so every pass fetches its share of the next row.
template <DType kType>
HWY_FLATTEN HWY_NOINLINE void stream_in_groups(const Product& p) {
  const int passes = ceil_div(p.tokens, 6);
  const std::size_t row_bytes = p.weight.row_bytes();
  const std::size_t pace = ceil_div(kLineBytes, passes);
  for (int step = 0; step < ceil_div(p.rows.size(), kStreams); ++step) {
    const auto rows = rows_at<kStreams>(p.rows, step);
    for (int pass = 0, token = 0; pass < passes; ++pass) {
      const std::size_t share = row_bytes + pass * row_bytes / passes;
      const auto fetch = [&](const std::byte* row, std::size_t line)
                             HWY_ATTR { prefetch_for_later(row + share + line * pace); };
      const int group = ceil_div(p.tokens - token, passes - pass);
      if (group == 3) stream_rows<kType, kStreams, 3>(p, rows, token, fetch);
      if (group == 4) stream_rows<kType, kStreams, 4>(p, rows, token, fetch);
      if (group == 5) stream_rows<kType, kStreams, 5>(p, rows, token, fetch);
      if (group == 6) stream_rows<kType, kStreams, 6>(p, rows, token, fetch);
      token += group;
    }
  }
}

template <DType kType, int kCount = kMostStreams>
HWY_FLATTEN void stream_as(const Product& p) {
  if constexpr (kStreamsGroups) {
    if (p.tokens >= 3) return stream_in_groups<kType>(p);
  }
  if constexpr (kCount > kStreams) {
    if (streams() < kCount) return stream_as<kType, kStreams>(p);
  }
  const auto fetch = [](const std::byte* row, std::size_t line)
                         HWY_ATTR { prefetch(row + line * kLineBytes + ahead_bytes(kCount)); };
  for (int step = 0; step < ceil_div(p.rows.size(), kCount); ++step) {
    const auto rows = rows_at<kCount>(p.rows, step);
    int token = 0;
    for (; token + 2 <= p.tokens; token += 2) stream_rows<kType, kCount, 2>(p, rows, token, fetch);
    if (token < p.tokens) stream_rows<kType, kCount, 1>(p, rows, token, fetch);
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

// to[col][row] = (or +=) from[row][col], in blocks of four by four.
HWY_INLINE void transpose(const float* from, std::size_t from_stride, int rows, int cols, float* to,
                          std::size_t to_stride, bool accumulate) {
  const hn::FixedTag<float, 4> four;
  const auto put = [&](auto values, float* at) HWY_ATTR {
    hn::StoreU(accumulate ? hn::Add(values, hn::LoadU(four, at)) : values, four, at);
  };
  for (int row = 0; row + 4 <= rows; row += 4) {
    for (int col = 0; col + 4 <= cols; col += 4) {
      const float* in = from + row * from_stride + col;
      const auto a = hn::LoadU(four, in);
      const auto b = hn::LoadU(four, in + from_stride);
      const auto c = hn::LoadU(four, in + 2 * from_stride);
      const auto d = hn::LoadU(four, in + 3 * from_stride);
      const auto ac_low = hn::InterleaveLower(four, a, c);
      const auto ac_high = hn::InterleaveUpper(four, a, c);
      const auto bd_low = hn::InterleaveLower(four, b, d);
      const auto bd_high = hn::InterleaveUpper(four, b, d);
      float* out = to + col * to_stride + row;
      put(hn::InterleaveLower(four, ac_low, bd_low), out);
      put(hn::InterleaveUpper(four, ac_low, bd_low), out + to_stride);
      put(hn::InterleaveLower(four, ac_high, bd_high), out + 2 * to_stride);
      put(hn::InterleaveUpper(four, ac_high, bd_high), out + 3 * to_stride);
    }
  }
  for (int row = 0; row < rows; ++row) {
    for (int col = row < rows / 4 * 4 ? cols / 4 * 4 : 0; col < cols; ++col) {
      float& out = to[col * to_stride + row];
      out = from[row * from_stride + col] + (accumulate ? out : 0);
    }
  }
}

inline void pack(const float* input, int tokens, int cols, float* tile) {
  if (tokens < kTileWidth) std::fill_n(tile, static_cast<std::size_t>(cols) * kTileWidth, 0.0F);
  constexpr int kBlock = 128;  // keeps what is being written in the first-level cache
  for (int col = 0; col < cols; col += kBlock) {
    transpose(input + col, cols, tokens, std::min(kBlock, cols - col),
              tile + static_cast<std::size_t>(col) * kTileWidth, kTileWidth, false);
  }
}

// panel[rows, rounded up to whole tiles][kProductDepth] = weight[rows][columns]
template <DType kType>
void widen_panel(const Product& p, Range columns, float* panel) {
  for (int row = p.rows.begin; row < p.rows.end; ++row, panel += kProductDepth) {
    const std::byte* from = p.weight.row(row) + columns.begin * size_of(kType);
    const int whole = columns.size() / kLanes * kLanes;
    HWY_UNROLL(4)
    for (int i = 0; i < whole; i += kLanes)
      store(widen<kType>(from + i * size_of(kType)), panel + i);
    if (whole < columns.size())
      store(widen<kType>(from + whole * size_of(kType), columns.size() - whole), panel + whole);
  }
  std::fill_n(panel, (round_up(p.rows.size(), kTileRows) - p.rows.size()) * kProductDepth, 0.0F);
}

// Tokens lie along the vectors and each weight is broadcast, so weights need widening but no
// reordering, and can stay in the mapped file.
inline void multiply_rows(const Product& p, float* scratch) {
  // One tile's inputs must stay in the first-level cache while the weights pass through it.
  constexpr int kDepth = std::min(kProductDepth, 4096 / kTileWidth);
  const int cols = p.weight.cols;
  const int tiles = ceil_div(p.tokens, kTileWidth);
  const int depth = round_up(ceil_div(cols, ceil_div(cols, kDepth)), kLanes);
  const auto widen_next = p.weight.type == DType::kF32   ? widen_panel<DType::kF32>
                          : p.weight.type == DType::kF16 ? widen_panel<DType::kF16>
                                                         : widen_panel<DType::kBF16>;
  float* panel = scratch;
  float* sums = scratch + kProductRows * kProductDepth;  // [tiles][kProductRows][kTileWidth]

  for (int col = 0; col < cols; col += depth) {
    const Range columns = {col, std::min(col + depth, cols)};
    widen_next(p, columns, panel);

    // The next panel is fetched from memory a few rows at a time, behind the arithmetic. After the
    // last of these rows' comes the first of the next rows'.
    const bool last = columns.end == cols;
    const std::size_t ahead =
        last ? p.rows.size() * p.weight.row_bytes() : columns.end * size_of(p.weight.type);
    const std::size_t row_ahead_bytes =
        (last ? depth : std::min(depth, cols - columns.end)) * size_of(p.weight.type);
    int ahead_row = p.rows.begin;
    const int ahead_rows = ceil_div(kTileRows, tiles);

    for (int tile = 0; tile < tiles; ++tile) {
      const float* inputs = p.input + (static_cast<std::size_t>(tile) * cols + col) * kTileWidth;
      for (int row = 0; row < p.rows.size(); row += kTileRows) {
        for (int i = 0; i < ahead_rows && ahead_row < p.rows.end; ++i, ++ahead_row) {
          for (std::size_t at = 0; at < row_ahead_bytes; at += kLineBytes) {
            prefetch(p.weight.row(ahead_row) + ahead + at);
          }
        }
        const Tile part = {panel + row * kProductDepth,
                           kProductDepth,
                           inputs,
                           kTileWidth,
                           sums + (tile * kProductRows + row) * kTileWidth,
                           kTileWidth,
                           columns.size(),
                           col > 0};
        if (2 * (p.tokens - tile * kTileWidth) <= kTileWidth) {
          multiply_tile<kTileRows, DType::kF32, kTileVectors / 2>(part);
        } else {
          multiply_tile<kTileRows, DType::kF32>(part);
        }
      }
    }
  }
  for (int token = 0; token < p.tokens; token += kTileWidth) {
    transpose(sums + token * kProductRows, kTileWidth, p.rows.size(),
              std::min(kTileWidth, p.tokens - token), p.out + token * p.out_stride + p.rows.begin,
              p.out_stride, p.accumulate);
  }
}

// With few tokens, memory is the limit, and it gives a few long runs far sooner than many short
// ones.
inline void multiply(const Product& p, float* scratch) {
  const int step = p.tokens <= 2 * kTileWidth ? kTileRows : kProductRows;
  Product part = p;
  for (int row = p.rows.begin; row < p.rows.end; row += step) {
    part.rows = {row, std::min(row + step, p.rows.end)};
    multiply_rows(part, scratch);
  }
}

}  // namespace pd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
