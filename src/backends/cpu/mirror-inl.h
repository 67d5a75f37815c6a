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

#if HWY_TARGET == HWY_AVX2  // the only one that this is tuned for
HWY_BEFORE_NAMESPACE();
namespace pd::cpu::HWY_NAMESPACE::mirror {

constexpr int kLeastTokens = 8;              // that pay for laying the weights out
constexpr int kGroupTokens = 8 * kInt8Tile;  // the most that share that work

// Stands in for a way of summing, so that a reader leaves its values whole.
struct WholeBytes {
  static constexpr int kTokensTogether = 1;
  static constexpr int code_vectors(int /*bits*/) { return 8; }
  static HWY_INLINE void prepare_bytes(Bytes* /*codes*/) {}
};

// One token's chunk.
struct Input {
  // For each four columns:
  alignas(Ints) std::int32_t magnitudes[8];
  std::int32_t signs[8];  // of each pair's first, as 1 or -1 in 16 bits
  std::int32_t ways[8];   // the offset of the way that they need
  // Throughout each half, what makes up for the -1 in its mirrored weights.
  std::int32_t starts[8];

  template <int kHalves>
  HWY_INLINE void set(const Int8Chunk& input, std::int16_t way_bytes) {
    const auto put = [](auto vector, std::int32_t* to)
                         HWY_ATTR { hn::Store(hn::BitCast(kInts, vector), kInts, to); };
    const SignedBytes values = hn::LoadU(kSignedBytes, input.values);
    const Shorts second = hn::BitCast(kShorts, values);  // each in the high byte
    const Shorts first = hn::ShiftLeft<8>(second);
    const Shorts mirrored = hn::BroadcastSignBit(hn::Xor(first, second));
    const Shorts step = hn::Neg(hn::Set(kShorts, way_bytes));
    put(hn::Abs(values), magnitudes);
    put(hn::Or(hn::BroadcastSignBit(first), hn::Set(kShorts, 1)), signs);
    put(hn::WidenMulPairwiseAdd(kInts, mirrored, hn::OddEven(hn::Add(step, step), step)), ways);

    Ints sums = hn::WidenMulPairwiseAdd(kInts, mirrored, hn::ShiftRight<8>(second));
    sums = hn::Add(sums, hn::Shuffle1032(sums));
    sums = hn::Add(sums, hn::Shuffle2301(sums));
    put(kHalves == 1 ? hn::Add(sums, hn::SwapAdjacentBlocks(sums)) : sums, starts);
  }
};

// One chunk of kPanels panels.
template <class Chunk, int kPanels>
class Ways {
 public:
  static constexpr std::int16_t kWayBytes = kPanels * sizeof(Bytes);

  HWY_INLINE void set(int panel, const Chunk& chunk) {
    HWY_UNROLL(32)
    for (int i = 0; i < 32; ++i) {
      const auto mask = static_cast<int>((i & 1 ? 0xFF00U : 0) | (i & 2 ? 0xFF000000U : 0));
      const Bytes centred = hn::Sub(chunk.codes[i / 4], hn::Set(kBytes, Chunk::kCentre));
      values_[i / 4][i % 4][panel] =
          hn::BitCast(kSignedBytes, hn::Xor(hn::BitCast(kInts, centred), hn::Set(kInts, mask)));
    }
    factors_[panel] = chunk.factors;
  }

  // Adds each panel's chunk, times `input`, to that panel's sum. `ready` was set from `input`.
  HWY_INLINE void add(const Int8Chunk& input, const Input& ready, Vec* sums) const {
    Vec stepped[kPanels];
    HWY_UNROLL(2)
    for (int half = 0; half < Chunk::kHalves; ++half) {
      Ints partial[kPanels];
      HWY_UNROLL(12)
      for (Ints& sum : partial) sum = hn::Set(kInts, ready.starts[4 * half]);
      HWY_UNROLL(8)
      for (int j = half * 4; j < (half + 1) * 8 / Chunk::kHalves; ++j) {
        const auto* way = reinterpret_cast<const SignedBytes*>(
            reinterpret_cast<const std::byte*>(values_[j]) + ready.ways[j]);
        const Bytes magnitudes = hn::BitCast(kBytes, hn::Set(kInts, ready.magnitudes[j]));
        const Shorts signs = hn::BitCast(kShorts, hn::Set(kInts, ready.signs[j]));
        HWY_UNROLL(12)
        for (int s = 0; s < kPanels; ++s) {
          const Shorts pairs = hn::SatWidenMulPairwiseAdd(kShorts, magnitudes, way[s]);
          partial[s] = hn::Add(partial[s], hn::WidenMulPairwiseAdd(kInts, pairs, signs));
          hold(partial[s]);
        }
      }
      HWY_UNROLL(12)
      for (int s = 0; s < kPanels; ++s) {
        const Vec total = hn::ConvertTo(kFloats, partial[s]);
        const Vec step = factors_[s].steps[half];
        stepped[s] = half == 0 ? hn::Mul(total, step) : hn::MulAdd(total, step, stepped[s]);
      }
    }
    const Int8Chunk kept = {.scale = input.scale, .sum = input.sum};  // across the stores
    HWY_UNROLL(12)
    for (int s = 0; s < kPanels; ++s) sums[s] = factors_[s].add(stepped[s], kept, sums[s]);
  }

 private:
  SignedBytes values_[8][4][kPanels];  // [vector][the mirrored pairs, as bits][panel]
  typename Chunk::Factors factors_[kPanels];
};

// kPanels panels, times up to kGroupTokens tokens.
template <class Reader, int kPanels>
HWY_NOINLINE HWY_FLATTEN void multiply_group(const Int8Product& p, int first, Range tokens) {
  using Chunk = Reader::Chunk;
  struct Term {
    const Int8Chunk* input;
    Vec* sums;
  };
  const Scheme scheme = p.scheme;
  const int chunks = p.cols / kChunk;
  const std::size_t rest_offset = p.tokens * static_cast<std::size_t>(chunks);
  Reader readers[kPanels];
  for (int s = 0; s < kPanels; ++s) readers[s].open(p, first + s);
  Vec sums[kGroupTokens * kPanels];
  std::fill_n(sums, tokens.size() * kPanels, splat(0));

  for (int i = 0; i < chunks; ++i) {
    Ways<Chunk, kPanels> weights;
    HWY_UNROLL(1)
    for (int s = 0; s < kPanels; ++s) {
      Chunk chunk;
      readers[s].next(scheme, i, chunk, ahead_bytes(kPanels));
      weights.set(s, chunk);
    }

    Term terms[2 * kGroupTokens + 1];  // each token's first chunk, then any second
    int count = 0;
    for (int tile = tokens.begin; tile < tokens.end; tile += kInt8Tile) {
      const int width = std::min(kInt8Tile, tokens.end - tile);
      const Int8Chunk* input = p.input + static_cast<std::size_t>(tile) * chunks + i * width;
      for (int t = 0; t < width; ++t) {
        Vec* own = sums + (tile - tokens.begin + t) * kPanels;
        terms[count++] = {input + t, own};
        if (HWY_UNLIKELY(input[t].has_rest())) terms[count++] = {input + t + rest_offset, own};
      }
    }
    terms[count] = terms[0];

    // The next input is set meanwhile, by the units that the products leave idle.
    Input ready[2];
    ready[0].set<Chunk::kHalves>(*terms[0].input, weights.kWayBytes);
    for (int at = 0; at < count; ++at) {
      prefetch_for_later(terms[at].input + kInt8Tile);
      ready[~at & 1].set<Chunk::kHalves>(*terms[at + 1].input, weights.kWayBytes);
      weights.add(*terms[at].input, ready[at & 1], terms[at].sums);
    }
  }
  for (int t = 0; t < tokens.size(); ++t) {
    for (int s = 0; s < kPanels; ++s)
      store_panel(p, first + s, tokens.begin + t, sums[t * kPanels + s]);
  }
}

// Takes whole sets of kPanels, and returns the panels that are left.
template <class Reader, int kPanels>
Range multiply_sets(const Int8Product& p, Range panels) {
  for (; panels.size() >= kPanels; panels.begin += kPanels) {
    for (int token = 0; token < p.tokens; token += kGroupTokens) {
      multiply_group<typename Reader::template With<WholeBytes>, kPanels>(
          p, panels.begin, {token, std::min(token + kGroupTokens, p.tokens)});
    }
  }
  return panels;
}

// Likewise. A task's rows are most often one large set.
template <class Reader>
Range multiply(const Int8Product& p, Range panels) {
  return multiply_sets<Reader, 4>(p, multiply_sets<Reader, kProductRows / kLanes>(p, panels));
}

}  // namespace pd::cpu::HWY_NAMESPACE::mirror
HWY_AFTER_NAMESPACE();
#endif

#endif
