// Products of 16-bit weights on the matrix unit. Included for AVX-512 only.
//
// The unit multiplies bf16, so a number goes in as two: a high part, and a low one for what that
// leaves. They hold a weight exactly and an input to 17 bits. Low times low is left out.

#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cpu/amx/tiles.h"
#include "backends/cpu/stream-inl.h"
#include "backends/cpu/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pd::cpu::HWY_NAMESPACE::amx {

// A step is 32 columns of 32 rows or tokens, as four tiles. Each float here is a pair of bf16,
// from columns i and i + 16, since those are the cheapest to bring together.
//   weights: [high, low][rows][16 pairs]     inputs: [low, high][16 pairs][tokens]
constexpr int kStep = 32;
constexpr int kStepFloats = kStep * kStep;
constexpr int kHalfStep = kStepFloats / 2;
static_assert(kStep == kTileWidth && kStep == kMatrixStep);

// In each lane, the upper 16 bits of `first` and then of `second`.
HWY_INLINE Vec upper_halves(Vec first, Vec second) {
  const __m512i upper = _mm512_set4_epi32(0x0F0E, 0x0B0A, 0x0706, 0x0302);
  return Vec{_mm512_castsi512_ps(_mm512_mask_shuffle_epi8(
      _mm512_castps_si512(second.raw), 0x3333333333333333, _mm512_castps_si512(first.raw), upper))};
}

// Adds `nudge` to the bits, and clears the lower 16.
HWY_INLINE Vec cut_to_bf16(Vec x, int nudge) {
  const hn::RebindToSigned<Floats> bits;
  const auto nudged = hn::Add(hn::BitCast(bits, x), hn::Set(bits, nudge));
  return hn::BitCast(kFloats, hn::And(nudged, hn::Set(bits, -0x10000)));
}

// Rounds to the nearest. A NaN stays one.
HWY_INLINE Vec round_to_bf16(Vec x) {
  return hn::IfThenElse(hn::IsNaN(x), x, cut_to_bf16(x, 0x8000));
}

inline void pack(const float* input, int tokens, int cols, int width, float* tile) {
  float parts[kStep][kStep] = {};  // [tokens][low, high][16 pairs]
  for (int col = 0; col < cols; col += kStep, tile += kStep * width) {
    for (int t = 0; t < tokens; ++t) {
      Vec high[2];
      Vec low[2];
      HWY_UNROLL(2)
      for (int i = 0; i < 2; ++i) {
        const int from = std::min(col + i * kLanes, cols);
        const Vec x =
            load(input + static_cast<std::size_t>(t) * cols + from, std::min(kLanes, cols - from));
        high[i] = round_to_bf16(x);
        low[i] = round_to_bf16(hn::Sub(x, high[i]));
      }
      store(upper_halves(high[0], high[1]), parts[t] + kLanes);
      store(upper_halves(low[0], low[1]), parts[t]);
    }
    transpose(parts[0], kStep, width, kStep, tile, width, false);
  }
}

constexpr std::uint16_t kPairs[kStep] = {0,  16, 1,  17, 2,  18, 3,  19, 4,  20, 5,
                                         21, 6,  22, 7,  23, 8,  24, 9,  25, 10, 26,
                                         11, 27, 12, 28, 13, 29, 14, 30, 15, 31};

// Writes one row of a step from `count` weights. Missing columns are zero.
template <DType kType>
HWY_INLINE void split_row(const std::byte* from, int count, float* to) {
  if constexpr (kType == DType::kBF16) {
    const hn::ScalableTag<std::uint8_t> bytes;
    const auto* source = reinterpret_cast<const std::uint8_t*>(from);
    const hn::ScalableTag<std::uint16_t> halves;
    const auto row = hn::BitCast(halves, hn::LoadN(bytes, source, 2 * count));
    store(hn::BitCast(kFloats, hn::TableLookupLanes(row, hn::SetTableIndices(halves, kPairs))), to);
  } else {
    const int first_count = std::min(count, kLanes);
    const Vec first = widen<kType>(from, first_count);
    const Vec second = widen<kType>(from + 2 * first_count, count - first_count);
    store(upper_halves(first, second), to);
    store(upper_halves(hn::Sub(first, cut_to_bf16(first, 0)),
                       hn::Sub(second, cut_to_bf16(second, 0))),
          to + kHalfStep);
  }
}

// Writes the steps of the first 32 of `rows`. Missing rows repeat.
template <DType kType>
HWY_INLINE void split_weights(const Matrix& weight, Range rows, Range columns, float* strip) {
  for (int r = 0; r < kStep; ++r) {
    const std::byte* row = weight.row(std::min(rows.begin + r, rows.end - 1));
    float* to = strip + r * kLanes;
    for (int col = columns.begin; col < columns.end; col += kStep, to += kStepFloats) {
      split_row<kType>(row + 2 * col, std::min(kStep, columns.end - col), to);
    }
  }
}

// Asks the second cache for some runs of bytes, an equal share at each call.
class Fetcher {
 public:
  Fetcher(const void* first, std::size_t stride, int runs, int run_bytes, int calls)
      : run_(static_cast<const std::byte*>(first)),
        stride_(stride),
        runs_(run_bytes > 0 ? runs : 0),
        run_bytes_(run_bytes),
        lines_(ceil_div(runs * ceil_div(run_bytes, kLineBytes), calls)) {}

  HWY_INLINE void fetch() {
    for (int i = 0; i < lines_ && runs_ > 0; ++i) {
      prefetch_for_later(run_ + at_);
      at_ += kLineBytes;
      if (at_ < run_bytes_) continue;
      at_ = 0;
      run_ += stride_;
      --runs_;
    }
  }

 private:
  const std::byte* run_;
  std::size_t stride_;
  int runs_, run_bytes_, lines_;
  int at_ = 0;
};

// Tiles 0 to 3, [rows][tokens], get one step's product. A load must wait for the products that use
// its register, so it had better not miss too: `next` is fetched into the first cache meanwhile.
template <DType kType>
HWY_INLINE void add_step(const AmxTiles& tiles, const float* weights, const float* inputs,
                         const float* next) {
  constexpr std::size_t kWeightStride = kLanes * sizeof(float);
  constexpr std::size_t kInputStride = kStep * sizeof(float);
  constexpr int kSecondRows = kAmxRows * kLanes;
  const auto fetch_eighth = [&]() HWY_ATTR {
#pragma GCC unroll 8
    for (int line = 0; line < 8; ++line, next += kLanes) __builtin_prefetch(next);
  };
  tiles.load<4>(weights, kWeightStride);
#pragma GCC unroll 2
  for (int part = 0; part < 2; ++part, inputs += kHalfStep) {
    tiles.load<6>(inputs, kInputStride);
    tiles.add_bf16<0, 4, 6>();
    fetch_eighth();
    if (part == 0) tiles.load<5>(weights + kSecondRows, kWeightStride);
    tiles.add_bf16<2, 5, 6>();
    fetch_eighth();
    tiles.load<7>(inputs + kLanes, kInputStride);
    tiles.add_bf16<1, 4, 7>();
    fetch_eighth();
    tiles.add_bf16<3, 5, 7>();
    fetch_eighth();
  }
  if constexpr (kType == DType::kBF16) return;

  tiles.load<4>(weights + kHalfStep, kWeightStride);
  tiles.add_bf16<0, 4, 6>();
  tiles.load<5>(weights + kHalfStep + kSecondRows, kWeightStride);
  tiles.add_bf16<2, 5, 6>();
  tiles.add_bf16<1, 4, 7>();
  tiles.add_bf16<3, 5, 7>();
}

constexpr std::size_t kSumStride = kStep * sizeof(float);

HWY_INLINE void load_sums(const AmxTiles& tiles, const float* sums) {
  tiles.load<0>(sums, kSumStride);
  tiles.load<2>(sums + kHalfStep, kSumStride);
  tiles.load<1>(sums + kLanes, kSumStride);
  tiles.load<3>(sums + kHalfStep + kLanes, kSumStride);
}

HWY_INLINE void zero_sums(const AmxTiles& tiles) {
  tiles.zero<0>();
  tiles.zero<1>();
  tiles.zero<2>();
  tiles.zero<3>();
}

HWY_INLINE void store_sums(const AmxTiles& tiles, float* sums) {
  tiles.store<0>(sums, kSumStride);
  tiles.store<2>(sums + kHalfStep, kSumStride);
  tiles.store<1>(sums + kLanes, kSumStride);
  tiles.store<3>(sums + kHalfStep + kLanes, kSumStride);
}

// A strip of weights stays in the first cache while the inputs of its columns pass through, and
// those stay in the second for all of `rows`.
template <DType kType>
HWY_NOINLINE HWY_FLATTEN void multiply_rows(const AmxTiles& tiles, const Product& p, Range rows,
                                            float* scratch) {
  const int cols = p.weight.cols;
  const int token_tiles = ceil_div(p.tokens, kStep);
  const int strips = ceil_div(rows.size(), kStep);
  const std::size_t tile_floats = static_cast<std::size_t>(round_up(cols, kStep)) * kStep;
  const int depth = round_up(ceil_div(cols, ceil_div(cols, kMatrixDepth)), kStep);
  float* strip = scratch;
  float* all_sums = scratch + kStep * kMatrixDepth;  // [token tiles][rows][kStep]

  for (int col = 0; col < cols; col += depth) {
    const Range columns = {col, std::min(col + depth, cols)};
    const int steps = ceil_div(columns.size(), kStep);
    const int next_col = columns.end % cols;
    const int next_depth = std::min(depth, cols - next_col);
    Fetcher next_inputs(p.input + next_col * kStep, tile_floats * sizeof(float),
                        strips > 1 ? token_tiles : 0, next_depth * kStep * sizeof(float),
                        strips * token_tiles * steps);
    for (int row = rows.begin; row < rows.end; row += kStep) {
      split_weights<kType>(p.weight, {row, rows.end}, columns, strip);
      const bool last = row + kStep >= rows.end;
      const int next_row = last && next_col > 0 ? rows.begin : std::min(row + kStep, p.weight.rows);
      Fetcher next_weights(p.weight.row(next_row) + 2 * (last ? next_col : col),
                           p.weight.row_bytes(), std::min(kStep, p.weight.rows - next_row),
                           2 * (last ? next_depth : columns.size()), token_tiles * steps);
      for (int tile = 0; tile < token_tiles; ++tile) {
        float* sums = all_sums + (tile * strips * kStep + row - rows.begin) * kStep;
        const float* inputs = p.input + tile * tile_floats + col * kStep;
        const float* following = p.input + (tile + 1) % token_tiles * tile_floats + col * kStep;
        col == 0 ? zero_sums(tiles) : load_sums(tiles, sums);
        for (int step = 0; step < steps; ++step) {
          const float* now = inputs + step * kStepFloats;
          add_step<kType>(tiles, strip + step * kStepFloats, now,
                          step + 1 < steps ? now + kStepFloats : following);
          next_weights.fetch();
          next_inputs.fetch();
        }
        store_sums(tiles, sums);
      }
    }
  }
  for (int token = 0; token < p.tokens; token += kStep) {
    transpose(all_sums + token * strips * kStep, kStep, rows.size(),
              std::min(kStep, p.tokens - token), p.out + token * p.out_stride + rows.begin,
              p.out_stride, p.accumulate);
  }
}

// With few tokens, memory is the limit, and whole rows come sooner than pieces of many.
inline void multiply(const Product& p, float* scratch) {
  const AmxTiles tiles(2 * kStep);
  const auto run =
      p.weight.type == DType::kF16 ? multiply_rows<DType::kF16> : multiply_rows<DType::kBF16>;
  const int step = p.tokens <= 2 * kStep ? kStep : kMatrixRows;
  for (int row = p.rows.begin; row < p.rows.end; row += step) {
    run(tiles, p, {row, std::min(row + step, p.rows.end)}, scratch);
  }
}

}  // namespace pd::cpu::HWY_NAMESPACE::amx
HWY_AFTER_NAMESPACE();
