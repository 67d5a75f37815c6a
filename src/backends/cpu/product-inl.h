// Products of plain weights with many tokens, summed in the order that stream-inl.h gives. Included
// once for each instruction set.
//
// Tokens lie along the vectors of a register tile and each weight is broadcast. The tile sums one
// lane of the order at a time, so both sides are sorted by lane: column step * kLanes + lane of a
// block goes to [lane][step]. Steps are filled up with zeros to a multiple of four.

#if defined(PD_CPU_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PD_CPU_PRODUCT_INL_H
#undef PD_CPU_PRODUCT_INL_H
#else
#define PD_CPU_PRODUCT_INL_H
#endif

#include <algorithm>
#include <cstdint>

#include "backends/cpu/kernels.h"
#include "backends/cpu/stream-inl.h"
#include "backends/cpu/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pd::cpu::HWY_NAMESPACE {

constexpr int kSquareColumns = 4 * kLanes;  // a square of weights is four steps of kQuads rows
static_assert(kProductStep % kSquareColumns == 0 && kPanelRows % kTileRows == 0);

HWY_INLINE int steps_in(int columns) { return 4 * ceil_div(columns, kSquareColumns); }

// A tile is [block][lane][step][kTileWidth].
HWY_FLATTEN inline void pack(const float* input, int tokens, int cols, float* tile) {
  const int block = block_columns(cols);
  for (int first = 0; first < cols; first += block, tile += block * kTileWidth) {
    const int steps = steps_in(std::min(block, cols - first));
    for (int step = 0; step < steps; ++step) {
      const int col = std::min(first + step * kLanes, cols);
      for (int token = 0; token < kTileWidth; token += kLanes) {
        const std::size_t row = std::min(token, tokens - 1);
        for_each_column(input + row * cols + col, cols, tokens - token, cols - col,
                        [&](int lane, Vec values) HWY_ATTR {
                          store(values, tile + (lane * steps + step) * kTileWidth + token);
                        });
      }
    }
  }
}

// A quad's worth of bytes from each of some rows.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_quads(Tag tag, const std::byte* const* rows, std::size_t offset) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    const auto* from = reinterpret_cast<const std::uint8_t*>(*rows + offset);
    return hn::BitCast(tag, hn::LoadU(hn::FixedTag<std::uint8_t, 16>(), from));
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, load_quads(half, rows + hn::MaxLanes(half) / 4, offset),
                       load_quads(half, rows, offset));
  }
}

// square[lane] = [row][step], from `count` columns of kQuads rows.
template <DType kType>
HWY_INLINE void widen_square(const std::byte* const* rows, std::size_t col, int count,
                             Vec* square) {
  if (kType == DType::kBF16 && kLanes >= 8 && count == kSquareColumns) {
    // Two lanes move as one number, and are parted last, which halves the shuffles.
    const hn::RebindToUnsigned<Floats> bits;
    HWY_UNROLL(2)
    for (int lane = 0; lane + 8 <= kLanes; lane += 8) {
      Vec pairs[4];
      HWY_UNROLL(4)
      for (int step = 0; step < 4; ++step)
        pairs[step] = load_quads(kFloats, rows, 2 * (col + step * kLanes + lane));
      transpose_in_quads(pairs);
      HWY_UNROLL(4)
      for (int i = 0; i < 4; ++i) {
        const auto pair = hn::BitCast(bits, pairs[i]);
        square[lane + 2 * i] = hn::BitCast(kFloats, hn::ShiftLeft<16>(pair));
        square[lane + 2 * i + 1] = hn::BitCast(kFloats, hn::And(pair, hn::Set(bits, 0xFFFF0000)));
      }
    }
    return;
  }
  HWY_UNROLL(16)
  for (int i = 0; i < kLanes; ++i) {
    const int skip = std::min(i % 4 * kLanes, count);
    square[i] =
        widen<kType>(rows[i / 4] + (col + skip) * size_of(kType), std::min(kLanes, count - skip));
  }
  transpose_square(square);
}

// panel[lane][row tile][step / 4][kTileRows][4] = weight[rows][columns]. Missing rows repeat.
template <DType kType>
HWY_NOINLINE HWY_FLATTEN void widen_panel(const Matrix& weight, Range rows, Range columns,
                                          float* panel, std::size_t lane_stride) {
  for (int first = rows.begin; first < rows.end; first += kTileRows) {
    const std::byte* from[kTileRows];
    for (int r = 0; r < kTileRows; ++r) from[r] = weight.row(std::min(first + r, rows.end - 1));
    const auto put = [&](std::size_t col, int count) HWY_ATTR {
      HWY_UNROLL(1)
      for (int row = 0; row < kTileRows; row += kQuads, panel += kLanes) {
        Vec square[kLanes];
        widen_square<kType>(from + row, col, count, square);
        HWY_UNROLL(16)
        for (int lane = 0; lane < kLanes; ++lane) store(square[lane], panel + lane * lane_stride);
      }
    };
    int col = columns.begin;
    for (; col + kSquareColumns <= columns.end; col += kSquareColumns) put(col, kSquareColumns);
    if (col < columns.end) put(col, columns.end - col);
  }
}

// What a register tile asks the second cache for as it goes, a little every four steps.
struct Ahead {
  const float* inputs;       // its share of the next lane's
  const std::byte* weights;  // a piece of one of the next panel's rows, and of the row after that
  std::size_t row_bytes;
  std::size_t pace;  // bytes of those rows
};

// Adds the sums of one lane of a block to those of its `quad`, and a whole quad to `totals`. Both
// are [kTileRows][kTileWidth].
template <int kVectors>
HWY_NOINLINE HWY_FLATTEN void add_lane(const float* weights, const float* inputs, int steps,
                                       int lane, float* quad, float* totals, const Ahead& ahead) {
  constexpr int kShare = 4 * kTileWidth * kTileRows / kPanelRows;
  auto [next_inputs, next_weights, row_bytes, pace] = ahead;
  TileSums<kTileRows, kVectors> sums;
  sums.clear();
  HWY_UNROLL(1)
  for (const float* end = inputs + steps * kTileWidth; inputs < end; inputs += 4 * kTileWidth) {
    HWY_UNROLL(4)
    for (int i = 0; i < kShare; i += kLineBytes / 4) prefetch_for_later(next_inputs + i);
    prefetch_for_later(next_weights);
    prefetch_for_later(next_weights + row_bytes);
    sums.template add_products<DType::kF32>(weights, 4, inputs, kTileWidth, 4);
    weights += 4 * kTileRows;
    next_inputs += kShare;
    next_weights += pace;
  }
  if (lane % 4 > 0) sums.add(quad, kTileWidth);
  if (lane % 4 == 3) sums.add(totals, kTileWidth);
  sums.write(lane % 4 == 3 ? totals : quad, kTileWidth);
}

// Adds up to kPanelRows rows to their totals, [tiles][kProductRows][kTileWidth]. One lane of a
// tile's inputs stays in the first-level cache while the weights pass through it.
inline void multiply_rows(const Product& p, Range rows, float* panel, float* totals) {
  const int cols = p.weight.cols;
  const int block = block_columns(cols);
  const int tiles = ceil_div(p.tokens, kTileWidth);
  const std::size_t tile_floats = round_up<std::size_t>(cols, kProductStep) * kTileWidth;
  const auto widen_next = p.weight.type == DType::kF32   ? widen_panel<DType::kF32>
                          : p.weight.type == DType::kF16 ? widen_panel<DType::kF16>
                                                         : widen_panel<DType::kBF16>;
  const int size = size_of(p.weight.type);
  const std::size_t row_bytes = p.weight.row_bytes();
  const int pieces = 2 * tiles * kLanes / kTileRows;  // so that a panel's calls fetch all the next
  const std::size_t pace = ceil_div(kSquareColumns * size, pieces);
  alignas(Vec) float quad[kPanelRows][kTileWidth];

  for (int col = 0; col < cols; col += block) {
    const Range columns = {col, std::min(col + block, cols)};
    const int steps = steps_in(columns.size());
    const int lane_floats = steps * kTileWidth;
    const std::size_t lane_stride = kPanelRows * steps + kLineBytes / 4;  // in different cache sets
    widen_next(p.weight, rows, columns, panel, lane_stride);

    // After the last of these rows' panels comes the first of the next rows'.
    const int next_col = columns.end % cols;
    const std::byte* next = p.weight.row(next_col > 0 ? rows.begin : rows.end) + next_col * size;
    for (int tile = 0, piece = 0; tile < tiles; ++tile) {
      const bool half = 2 * (p.tokens - tile * kTileWidth) <= kTileWidth;
      const auto add = half ? add_lane<kTileVectors / 2> : add_lane<kTileVectors>;
      const float* inputs = p.input + tile * tile_floats + col * kTileWidth;
      const float* next_tile =
          tile + 1 < tiles ? inputs + tile_floats : p.input + next_col * kTileWidth;
      for (int lane = 0; lane < kLanes; ++lane, inputs += lane_floats) {
        const float* next_lane = lane + 1 < kLanes ? inputs + lane_floats : next_tile;
        for (int row = 0; row < rows.size(); row += kTileRows) {
          const Ahead ahead = {next_lane + row * lane_floats / kPanelRows,
                               next + piece * pace * steps / 4, row_bytes, pace};
          add(panel + lane * lane_stride + row * steps, inputs, steps, lane, quad[row],
              totals + (tile * kProductRows + row) * kTileWidth, ahead);
          if (++piece < pieces) continue;
          piece = 0;
          next += 2 * row_bytes;
        }
      }
    }
  }
}

inline void multiply(const Product& p, float* scratch) {
  float* totals = scratch + kPanelFloats;
  std::fill_n(totals, round_up(p.tokens, kTileWidth) * kProductRows, 0.0F);
  for (int row = p.rows.begin; row < p.rows.end; row += kPanelRows) {
    multiply_rows(p, {row, std::min(row + kPanelRows, p.rows.end)}, scratch,
                  totals + (row - p.rows.begin) * kTileWidth);
  }
  for (int token = 0; token < p.tokens; token += kTileWidth) {
    transpose(totals + token * kProductRows, kTileWidth, p.rows.size(),
              std::min(kTileWidth, p.tokens - token), p.out + token * p.out_stride + p.rows.begin,
              p.out_stride, p.accumulate);
  }
}

}  // namespace pd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
