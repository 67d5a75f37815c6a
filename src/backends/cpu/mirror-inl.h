// Products of 7- and 8-bit values with many tokens, where bytes' products come summed in pairs that
// saturate. Included once for each instruction set.
//
// PairSums avoids that by splitting each value, which takes four operations for a vector. This
// takes three: the inputs' magnitudes cannot saturate a pair, and the first one's sign is applied
// as the pair is widened. If the second has the other sign, its weight is mirrored, to -1 - w. A
// lane has two pairs, so each vector of weights is laid out in four ways, and each token picks one.
// The sums are the same whole numbers, so the results equal those of int8-inl.h in every bit.

#if defined(PD_CPU_MIRROR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PD_CPU_MIRROR_INL_H
#undef PD_CPU_MIRROR_INL_H
#else
#define PD_CPU_MIRROR_INL_H
#endif

#include <algorithm>
#include <cstdint>

#include "backends/cpu/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pd::cpu::HWY_NAMESPACE::mirror {

#if HWY_TARGET == HWY_AVX2  // the only one that this is tuned for

constexpr int kLeastTokens = 8;  // that pay for laying the weights out
constexpr int kPanels = 6;       // that are multiplied at once
// Each input is prepared once for so many panels, and each weight for so many tokens.
constexpr int kGroupPanels = kProductRows / kLanes;
constexpr int kGroupTokens = 4 * kInt8Tile;
static_assert(kGroupPanels % kPanels == 0);

// Stands in for a way of summing, so that a reader leaves its values whole.
struct WholeBytes {
  static constexpr int kTokensTogether = 1;
  static constexpr int code_vectors(int /*bits*/) { return 8; }
  static HWY_INLINE void prepare_bytes(Bytes* /*codes*/) {}
};

// One chunk of kPanels panels.
template <class Chunk>
struct Ways {
  SignedBytes values[8][4][kPanels];  // [vector][the mirrored pairs, as bits][panel]
  typename Chunk::Factors factors[kPanels];

  HWY_INLINE void set(int panel, const Chunk& chunk) {
    HWY_UNROLL(32)
    for (int i = 0; i < 32; ++i) {
      const auto mask = static_cast<int>((i & 1 ? 0xFF00U : 0) | (i & 2 ? 0xFF000000U : 0));
      const Bytes centred = hn::Sub(chunk.codes[i / 4], hn::Set(kBytes, Chunk::kCentre));
      values[i / 4][i % 4][panel] = hn::Xor(hn::BitCast(kSignedBytes, centred),
                                            hn::BitCast(kSignedBytes, hn::Set(kInts, mask)));
    }
    factors[panel] = chunk.factors;
  }
};

// One token's chunk.
template <class Chunk>
struct Input {
  // For each four columns:
  alignas(Ints) std::int32_t magnitudes[8];
  std::int32_t signs[8];                // of each pair's first, as 1 or -1 in 16 bits
  std::int32_t ways[8];                 // the offset in bytes of the way that they need
  std::int32_t starts[Chunk::kHalves];  // these make up for the -1 in mirrored weights
  float scale, sum;
  std::size_t token;

  HWY_INLINE void set(const Int8Chunk& input, int index) {
    constexpr int kWayBytes = kPanels * sizeof(Bytes);
    const SignedBytes values = hn::LoadU(kSignedBytes, input.values);
    const Shorts second = hn::BitCast(kShorts, values);
    const Shorts first = hn::ShiftLeft<8>(second);
    const Shorts mirrored = hn::BroadcastSignBit(hn::Xor(first, second));
    const Shorts steps =
        hn::OddEven(hn::Set(kShorts, -2 * kWayBytes), hn::Set(kShorts, -kWayBytes));
    hn::Store(hn::BitCast(kInts, hn::Abs(values)), kInts, magnitudes);
    hn::Store(hn::BitCast(kInts, hn::Or(hn::BroadcastSignBit(first), hn::Set(kShorts, 1))), kInts,
              signs);
    hn::Store(hn::WidenMulPairwiseAdd(kInts, mirrored, steps), kInts, ways);

    Ints sums = hn::WidenMulPairwiseAdd(kInts, mirrored, hn::ShiftRight<8>(second));
    sums = hn::Add(sums, hn::Shuffle1032(sums));
    sums = hn::Add(sums, hn::Shuffle2301(sums));
    const auto lower = hn::LowerHalf(sums);
    const auto upper = hn::UpperHalf(hn::Half<decltype(kInts)>(), sums);
    starts[Chunk::kHalves - 1] = hn::GetLane(upper);
    starts[0] = hn::GetLane(Chunk::kHalves == 1 ? hn::Add(lower, upper) : lower);
    scale = input.scale;
    sum = input.sum;
    token = index;
  }
};

// Adds a chunk of each panel, times one input, to that panel's sum.
template <class Chunk>
HWY_INLINE void add(const Ways<Chunk>& weights, const Input<Chunk>& input, Vec* sums) {
  Vec stepped[kPanels];
  HWY_UNROLL(2)
  for (int half = 0; half < Chunk::kHalves; ++half) {
    Ints partial[kPanels];
    HWY_UNROLL(6)
    for (Ints& sum : partial) sum = hn::Set(kInts, input.starts[half]);
    HWY_UNROLL(8)
    for (int j = half * 4; j < (half + 1) * 8 / Chunk::kHalves; ++j) {
      const auto* way = reinterpret_cast<const SignedBytes*>(
          reinterpret_cast<const std::byte*>(weights.values[j]) +
          static_cast<unsigned>(input.ways[j]));
      const Bytes magnitudes = hn::BitCast(kBytes, hn::Set(kInts, input.magnitudes[j]));
      const Shorts signs = hn::BitCast(kShorts, hn::Set(kInts, input.signs[j]));
      HWY_UNROLL(6)
      for (int s = 0; s < kPanels; ++s) {
        const Shorts pairs = hn::SatWidenMulPairwiseAdd(kShorts, magnitudes, way[s]);
        partial[s] = hn::Add(partial[s], hn::WidenMulPairwiseAdd(kInts, pairs, signs));
        hold(partial[s]);
      }
    }
    HWY_UNROLL(6)
    for (int s = 0; s < kPanels; ++s) {
      const Vec total = hn::ConvertTo(kFloats, partial[s]);
      const Vec step = weights.factors[s].steps[half];
      stepped[s] = half == 0 ? hn::Mul(total, step) : hn::MulAdd(total, step, stepped[s]);
    }
  }
  const Int8Chunk numbers = {.scale = input.scale, .sum = input.sum};
  HWY_UNROLL(6)
  for (int s = 0; s < kPanels; ++s) sums[s] = weights.factors[s].add(stepped[s], numbers, sums[s]);
}

// Up to kGroupPanels panels, times up to kGroupTokens tokens.
template <class Reader>
HWY_NOINLINE HWY_FLATTEN void multiply_group(const Int8Product& p, Range panels, Range tokens) {
  using Chunk = Reader::Chunk;
  const Scheme scheme = p.scheme;
  const int chunks = p.cols / kChunk;
  const std::size_t rest_offset = p.tokens * static_cast<std::size_t>(chunks);
  const int sets = panels.size() / kPanels;
  const int set_sums = tokens.size() * kPanels;
  Reader readers[kGroupPanels];
  for (int s = 0; s < panels.size(); ++s) readers[s].open(p, panels.begin + s);
  Vec sums[kGroupPanels * kGroupTokens];  // [set][token][kPanels]
  std::fill_n(sums, sets * set_sums, splat(0));
  for (int i = 0; i < chunks; ++i) {
    Input<Chunk> inputs[2 * kGroupTokens];  // each token's first chunk, then any second
    Input<Chunk>* end = inputs;
    for (int tile = tokens.begin; tile < tokens.end; tile += kInt8Tile) {
      const int count = std::min(kInt8Tile, tokens.end - tile);
      const Int8Chunk* input = p.input + static_cast<std::size_t>(tile) * chunks + i * count;
      for (int t = 0; t < count; ++t) {
        const int token = tile - tokens.begin + t;
        prefetch_for_later(input + count + t);
        end++->set(input[t], token);
        if (HWY_UNLIKELY(input[t].has_rest())) end++->set(input[t + rest_offset], token);
      }
    }
    for (int set = 0; set < sets; ++set) {
      Ways<Chunk> weights;
      HWY_UNROLL(1)
      for (int s = 0; s < kPanels; ++s) {
        Chunk chunk;
        readers[set * kPanels + s].next(scheme, i, chunk, ahead_bytes(kGroupPanels));
        weights.set(s, chunk);
      }
      for (const Input<Chunk>* input = inputs; input < end; ++input) {
        add(weights, *input, sums + set * set_sums + input->token * kPanels);
      }
    }
  }
  for (int t = 0; t < tokens.size(); ++t) {
    for (int s = 0; s < panels.size(); ++s) {
      store_panel(p, panels.begin + s, tokens.begin + t,
                  sums[s / kPanels * set_sums + t * kPanels + s % kPanels]);
    }
  }
}

// Takes whole sets of kPanels, if there are enough tokens, and returns the panels that are left.
template <class Reader>
Range multiply(const Int8Product& p, Range all) {
  if (p.tokens < kLeastTokens) return all;
  const Range panels = {all.begin, all.end - all.size() % kPanels};
  for (int token = 0; token < p.tokens; token += kGroupTokens) {
    for (int first = panels.begin; first < panels.end; first += kGroupPanels) {
      multiply_group<typename Reader::template With<WholeBytes>>(
          p, {first, std::min(first + kGroupPanels, panels.end)},
          {token, std::min(token + kGroupTokens, p.tokens)});
    }
  }
  return {panels.end, all.end};
}

#endif

}  // namespace pd::cpu::HWY_NAMESPACE::mirror
HWY_AFTER_NAMESPACE();

#endif
