// Attention, a page at a time with a running softmax. Included once for each instruction set.
//
// Pages start at fixed positions, and keys that a row may not see add exactly zero. So a row's
// result is the same in every bit whichever rows go with it. In q8, codes become the
// same floats in registers as their f16 numbers would.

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

enum class Operand { kHalves, kKeyCodes, kValueCodes };

// c[rows][kTileWidth] = (or +=) a[rows][depth] * b[depth][kTileWidth]. Strides count numbers.
struct Tile {
  const float* a;
  std::size_t a_stride;
  const void* b;  // an Operand
  std::size_t b_stride;
  float* c;
  std::size_t c_stride;
  int depth;
  bool accumulate;
  // With codes. The keys' blocks lie along the depth, and the values' across it.
  const float* steps = nullptr;
};

HWY_INLINE Vec load_codes(const std::int8_t* codes) {
  const auto bytes = hn::LoadU(hn::Rebind<std::int8_t, Floats>(), codes);
  return hn::ConvertTo(kFloats, hn::PromoteTo(hn::RebindToSigned<Floats>(), bytes));
}

// As q8::step_of, for a multiple of kPageTokens. KV that was not finite is refused when stored.
HWY_INLINE void widen_scales(const std::int8_t* scales, int count, float* steps) {
  const hn::RebindToUnsigned<Floats> bits;
  for (int i = 0; i < count; i += kLanes) {
    const auto bytes = hn::LoadU(hn::Rebind<std::uint8_t, Floats>(),
                                 reinterpret_cast<const std::uint8_t*>(scales + i));
    const auto top = hn::Add(hn::PromoteTo(bits, bytes), hn::Set(bits, q8::kFloatBias));
    store(hn::BitCast(kFloats, hn::ShiftLeft<q8::kFloatShift>(top)), steps + i);
  }
}

template <Operand kOperand, int kRows>
HWY_INLINE void multiply_tile(const Tile& tile) {
  TileSums<kRows> sums;
  tile.accumulate ? sums.read(tile.c, tile.c_stride) : sums.clear();
  if constexpr (kOperand == Operand::kHalves) {
    sums.template add_products<DType::kF16>(tile.a, tile.a_stride, tile.b, tile.b_stride,
                                            tile.depth);
  } else {
    constexpr bool kKeys = kOperand == Operand::kKeyCodes;
    constexpr int kRun = kKeys ? q8::kBlock : kPageTokens;
    const auto* codes = static_cast<const std::int8_t*>(tile.b);
    const float* steps = tile.steps;
    for (int first = 0; first < tile.depth; first += kRun) {
      const int end = std::min(first + kRun, tile.depth);
      HWY_UNROLL(2)
      for (int k = first; k < end; ++k, codes += tile.b_stride) {
        Vec columns[kTileVectors];
        HWY_UNROLL(4)
        for (int v = 0; v < kTileVectors; ++v) {
          const Vec step = kKeys ? load(steps + v * kLanes) : splat(steps[v * kLanes / q8::kBlock]);
          columns[v] = hn::Mul(load_codes(codes + v * kLanes), step);
        }
        sums.add_row(tile.a, tile.a_stride, k, columns);
        if (!kKeys) steps += tile.b_stride / q8::kBlock;
      }
      if (kKeys) steps += kPageTokens;
    }
  }
  sums.write(tile.c, tile.c_stride);
}

// The same for any number of rows.
template <Operand kOperand>
HWY_NOINLINE HWY_FLATTEN void multiply_rows(Tile tile, int rows) {
  while (rows > 0) {
    // An even cut keeps more sums going than a full tile and a scrap.
    constexpr int kMiddle = kTileRows > 8 ? 8 : 4;
    const int take = rows >= kTileRows && rows != 2 * kMiddle ? kTileRows
                     : rows >= kMiddle                        ? kMiddle
                                                              : std::min(rows, 4);
    if (take == kTileRows) multiply_tile<kOperand, kTileRows>(tile);
    if (kMiddle > 4 && take == kMiddle) multiply_tile<kOperand, kMiddle>(tile);
    if (take == 4) multiply_tile<kOperand, 4>(tile);
    if (take == 3) multiply_tile<kOperand, 3>(tile);
    if (take == 2) multiply_tile<kOperand, 2>(tile);
    if (take == 1) multiply_tile<kOperand, 1>(tile);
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

// `count` codes, in whole blocks, as f16.
HWY_NOINLINE HWY_FLATTEN inline void decode_rows(const std::int8_t* codes, const float* steps,
                                                 std::size_t count, std::uint16_t* rows) {
  const hn::Rebind<hwy::float16_t, Floats> halves;
  const hn::Rebind<std::uint16_t, Floats> bits;
  for (std::size_t i = 0; i < count; i += kLanes) {
    const Vec numbers = hn::Mul(load_codes(codes + i), splat(steps[i / q8::kBlock]));
    hn::StoreU(hn::BitCast(bits, hn::DemoteTo(halves, numbers)), bits, rows + i);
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
  std::uint16_t* latent_rows = latent_keys + kTileWidth * width;
  static_assert(2 * kTileWidth <= kPageTokens);
  // [blocks][kPageTokens], and [kPageTokens][blocks]
  float* key_steps = scores + rows * kPageTokens + width * kPageTokens / 2;
  const int blocks = a.value_stride / q8::kBlock;
  float* value_steps = key_steps + kPageTokens * blocks;
  const std::size_t number_bytes = a.coded ? 1 : 2;
  const int key_bytes = kPageTokens * (a.coded ? q8::bytes_for(a.head_dim) : 2 * a.head_dim);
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
    const auto* keys = reinterpret_cast<const std::int8_t*>(page + a.keys_offset);
    const auto* all_values = reinterpret_cast<const std::int8_t*>(page + a.values_offset);
    const std::int8_t* values = all_values + used.begin * width * number_bytes;
    const std::int8_t* value_scales = all_values + kPageTokens * width;
    for (std::size_t i = 0; i < used.size() * width * number_bytes; i += 64) prefetch(values + i);
    if (a.coded && a.latent > 0) {
      widen_scales(value_scales, kPageTokens * blocks, value_steps);
    } else if (a.coded) {
      for (int i = 0; i < kPageTokens * blocks; i += 64) prefetch(value_scales + i);
      widen_scales(keys + kPageTokens * a.head_dim, kPageTokens * q8::blocks_in(a.head_dim),
                   key_steps);
    }

    for (int t = used.begin / kTileWidth * kTileWidth; t < used.end; t += kTileWidth) {
      Tile tile = {queries,     width,      keys + t * number_bytes,
                   kPageTokens, scores + t, kPageTokens,
                   a.head_dim,  false,      key_steps + t};
      if (a.latent > 0) {
        if (a.coded) {
          decode_rows(all_values + t * width, value_steps + t * blocks,
                      std::min(used.end - t, kTileWidth) * width, latent_rows);
        }
        keys_of_rows(a.coded ? latent_rows : page + a.values_offset + t * width, width,
                     used.end - t, a.head_dim, latent_keys);
        tile.b = latent_keys;
        tile.b_stride = kTileWidth;
      }
      a.coded&& a.latent == 0 ? multiply_rows<Operand::kKeyCodes>(tile, rows)
                              : multiply_rows<Operand::kHalves>(tile, rows);
    }
    if (base + kPageTokens < a.positions.end) {
      const std::byte* next = (*a.pages)[base / kPageTokens + 1].get() + 2 * a.keys_offset;
      for (int i = 0; i < key_bytes; i += 64) prefetch(next + i);
    }
    for (int row = 0; row < rows; ++row) {
      const int position = a.positions.begin + row / a.heads;
      const Range visible = {std::max(first_visible(position) - base, 0),
                             std::min(position + 1 - base, kPageTokens)};
      softmax[row].add(scores + row * kPageTokens, visible, sums + row * width, a.value_stride);
    }
    if (a.coded && a.latent == 0) widen_scales(value_scales, kPageTokens * blocks, value_steps);
    for (int i = 0; i < value_dim; i += kTileWidth) {
      const Tile tile = {scores + used.begin,
                         kPageTokens,
                         values + i * number_bytes,
                         width,
                         sums + i,
                         width,
                         used.size(),
                         true,
                         value_steps + used.begin * blocks + i / q8::kBlock};
      a.coded ? multiply_rows<Operand::kValueCodes>(tile, rows)
              : multiply_rows<Operand::kHalves>(tile, rows);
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
