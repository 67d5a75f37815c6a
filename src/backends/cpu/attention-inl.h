// Attention, a page at a time with a running softmax. Included once for each instruction set.
//
// Pages start at fixed positions, and keys that a row may not see add exactly zero. So a row's
// result is the same in every bit whichever rows go with it.

#if defined(PD_CPU_ATTENTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PD_CPU_ATTENTION_INL_H
#undef PD_CPU_ATTENTION_INL_H
#else
#define PD_CPU_ATTENTION_INL_H
#endif

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cpu/kernels.h"
#include "backends/cpu/transpose-inl.h"
#include "backends/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pd::cpu::HWY_NAMESPACE {

// c[rows][kTileWidth] = (or +=) a[rows][depth] * b[depth][kTileWidth]. Strides count numbers.
struct Tile {
  const float* a;
  std::size_t a_stride;
  const std::uint16_t* b;  // f16 keys or values
  std::size_t b_stride;
  float* c;
  std::size_t c_stride;
  int depth;
  bool accumulate;
};

template <int kRows>
HWY_INLINE void multiply_tile(const Tile& tile) {
  TileSums<kRows> sums;
  tile.accumulate ? sums.read(tile.c, tile.c_stride) : sums.clear();
  sums.template add_products<DType::kF16>(tile.a, tile.a_stride, tile.b, tile.b_stride, tile.depth);
  sums.write(tile.c, tile.c_stride);
}

// The same for any number of rows.
HWY_NOINLINE HWY_FLATTEN inline void multiply_rows(Tile tile, int rows) {
  while (rows > 0) {
    // An even cut keeps more sums going than a full tile and a scrap.
    constexpr int kMiddle = kTileRows > 8 ? 8 : 4;
    const int take = rows >= kTileRows && rows != 2 * kMiddle ? kTileRows
                     : rows >= kMiddle                        ? kMiddle
                                                              : std::min(rows, 4);
    if (take == kTileRows) multiply_tile<kTileRows>(tile);
    if (kMiddle > 4 && take == kMiddle) multiply_tile<kMiddle>(tile);
    if (take == 4) multiply_tile<4>(tile);
    if (take == 3) multiply_tile<3>(tile);
    if (take == 2) multiply_tile<2>(tile);
    if (take == 1) multiply_tile<1>(tile);
    tile.a += take * tile.a_stride;
    tile.c += take * tile.c_stride;
    rows -= take;
  }
}

// keys[dim][kTileWidth] = rows[count][stride], in f16. Two numbers move as one, and are parted
// last.
HWY_NOINLINE HWY_FLATTEN inline void keys_of_rows(const std::uint16_t* rows, std::size_t stride,
                                                  int count, int dim, std::uint16_t* keys) {
  const hn::Rebind<std::uint16_t, Floats> halves;
  for (int i = 0; i < dim; i += 2 * kLanes) {
    for (int t = 0; t < kTileWidth; t += kLanes) {
      for_each_column(reinterpret_cast<const float*>(rows + t * stride + i), stride / 2, count - t,
                      kLanes, [&](int pair, Vec column) HWY_ATTR {
                        const auto bits = hn::BitCast(hn::RebindToUnsigned<Floats>(), column);
                        std::uint16_t* to = keys + (i + 2 * pair) * kTileWidth + t;
                        hn::StoreU(hn::TruncateTo(halves, bits), halves, to);
                        hn::StoreU(hn::TruncateTo(halves, hn::ShiftRight<16>(bits)), halves,
                                   to + kTileWidth);
                      });
    }
  }
}

struct RunningSoftmax {
  float largest = -0x1p127F;  // finite, so that a row with nothing visible yet stays clear of NaN
  float total = 0;

  // Turns a page's scores into weights, 0 outside `visible`, and rescales the sums so far to match.
  HWY_INLINE void add(float* scores, Range visible, float* sums, int width) {
    if (visible.size() < kPageTokens) {
      std::fill(scores, scores + std::clamp(visible.begin, 0, kPageTokens), -INFINITY);
      std::fill(scores + std::clamp(visible.end, 0, kPageTokens), scores + kPageTokens, -INFINITY);
    }
    Vec peak = splat(largest);
    for (int t = 0; t < kPageTokens; t += kLanes) peak = hn::Max(peak, load(scores + t));
    const float page_peak = hn::ReduceMax(kFloats, peak);
    if (page_peak > largest) {
      const Vec shrink = exp(splat(largest - page_peak));
      for (int i = 0; i < width; i += kLanes) store(hn::Mul(load(sums + i), shrink), sums + i);
      total *= hn::GetLane(shrink);
      largest = page_peak;
    }
    Vec page_total = splat(0);
    for (int t = 0; t < kPageTokens; t += kLanes) {
      const Vec weights = exp(hn::Sub(load(scores + t), splat(largest)));
      store(weights, scores + t);
      page_total = hn::Add(page_total, weights);
    }
    total += hn::ReduceSum(kFloats, page_total);
  }
};

// The query heads of all the tokens form one small matrix, so each key and value is read once.
inline void attend(const Attention& a, float* scratch) {
  const int rows = a.positions.size() * a.heads;
  const std::size_t width = a.value_stride;
  float* queries = scratch;                    // [rows][width]
  float* sums = scratch + rows * width;        // [rows][width]
  float* scores = scratch + 2 * width * rows;  // [rows][kPageTokens]
  auto* latent_keys = reinterpret_cast<std::uint16_t*>(scores + rows * kPageTokens);
  const int value_dim = a.latent > 0 ? a.latent : a.head_dim;
  const auto offset_of = [&](int row) {
    return row / a.heads * a.stride + row % a.heads * a.head_dim;
  };
  const auto first_visible = [&](int position) {
    return a.window > 0 ? std::max(position - a.window + 1, 0) : 0;
  };

  for (int row = 0; row < rows; ++row) {
    const float* query = a.queries + offset_of(row);
    for (int i = 0; i < a.head_dim; i += kLanes) {
      store(hn::Mul(load(query + i, std::min(kLanes, a.head_dim - i)), splat(a.scale)),
            queries + row * width + i);
    }
  }
  std::fill_n(sums, rows * width, 0.0F);
  std::array<RunningSoftmax, kAttentionRows> softmax;
  // A sink is a first score, with no value.
  for (int row = 0; a.sinks && row < rows; ++row) {
    softmax[row] = {std::max(a.sinks[row % a.heads], softmax[row].largest), 1};
  }

  const int first = first_visible(a.positions.begin);
  for (int base = first / kPageTokens * kPageTokens; base < a.positions.end; base += kPageTokens) {
    const auto* page = reinterpret_cast<const std::uint16_t*>((*a.pages)[base / kPageTokens].get());
    const Range used = {std::max(first - base, 0), std::min(a.positions.end - base, kPageTokens)};
    const std::uint16_t* values = page + a.values_offset + used.begin * width;
    for (std::size_t i = 0; i < used.size() * width; i += 32) prefetch(values + i);

    for (int t = used.begin / kTileWidth * kTileWidth; t < used.end; t += kTileWidth) {
      Tile tile = {queries,     width,      page + a.keys_offset + t,
                   kPageTokens, scores + t, kPageTokens,
                   a.head_dim,  false};
      if (a.latent > 0) {
        keys_of_rows(page + a.values_offset + t * width, width, used.end - t, a.head_dim,
                     latent_keys);
        tile.b = latent_keys;
        tile.b_stride = kTileWidth;
      }
      multiply_rows(tile, rows);
    }
    if (base + kPageTokens < a.positions.end) {
      const std::byte* next = (*a.pages)[base / kPageTokens + 1].get() + 2 * a.keys_offset;
      for (int i = 0; i < 2 * kPageTokens * a.head_dim; i += 64) prefetch(next + i);
    }
    for (int row = 0; row < rows; ++row) {
      const int position = a.positions.begin + row / a.heads;
      const Range visible = {std::max(first_visible(position) - base, 0),
                             std::min(position + 1 - base, kPageTokens)};
      softmax[row].add(scores + row * kPageTokens, visible, sums + row * width, a.value_stride);
    }
    for (int i = 0; i < value_dim; i += kTileWidth) {
      multiply_rows(
          {scores + used.begin, kPageTokens, values + i, width, sums + i, width, used.size(), true},
          rows);
    }
  }

  for (int row = 0; row < rows; ++row) {
    const Vec share = splat(1 / softmax[row].total);
    for (int i = 0; i < value_dim; i += kLanes) {
      store(hn::Mul(load(sums + row * width + i), share), a.out + offset_of(row) + i,
            std::min(kLanes, value_dim - i));
    }
  }
}

}  // namespace pd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
