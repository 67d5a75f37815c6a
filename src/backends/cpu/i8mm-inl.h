// Quantised products of several tokens through Arm's i8mm, whose one instruction multiplies two
// tokens by two rows over eight columns. The sums are those of the dot product, in every bit.
// Included for NEON alone.

#if defined(PD_CPU_I8MM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PD_CPU_I8MM_INL_H
#undef PD_CPU_I8MM_INL_H
#else
#define PD_CPU_I8MM_INL_H
#endif

#include "backends/cpu/int8-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pd::cpu::HWY_NAMESPACE::i8mm {

// sums[token][row] += the products of inputs[token] and codes[row]. As assembly, so that the rest
// of the file still runs on processors without it.
HWY_INLINE void add_products(Ints& sums, Ints inputs, Bytes codes) {
#ifdef __clang__
  asm(".arch_extension i8mm\n\tsmmla %0.4s, %1.16b, %2.16b"
#else
  asm(".arch armv8.2-a+dotprod+crypto+i8mm\n\tsmmla %0.4s, %1.16b, %2.16b"
#endif
      : "+w"(sums.raw)
      : "w"(inputs.raw), "w"(codes.raw));
}

// Each pair of code vectors has eight columns: of rows 0 and 1, and then of rows 2 and 3.
template <class Plain>
struct PairedChunk : Plain {
  static constexpr int kTokensTogether = 2;

  template <int kCount, int kTokens = 1>
  static HWY_INLINE void add(const PairedChunk* chunks, const Int8Chunk* input,
                             std::size_t rest_offset, Vec* sums) {
    add_part<kCount, kTokens>(chunks, input, sums);
    for (int t = 0; t < kTokens; ++t) {
      if (HWY_LIKELY(!input[t].has_rest())) continue;
      add_part<kCount, 1>(chunks, input + t + rest_offset, sums + t * kCount);
    }
  }

  // A lone token is paired with itself.
  template <int kCount, int kTokens>
  static HWY_INLINE void add_part(const PairedChunk* chunks, const Int8Chunk* input, Vec* sums) {
    const Int8Chunk& second = input[kTokens - 1];
    const auto eight = [](const Int8Chunk& one, int step) HWY_ATTR {
      return hn::ResizeBitCast(kInts, hn::LoadU(hn::Full64<std::int8_t>(), one.values + 8 * step));
    };
    Ints inputs[4];
    HWY_UNROLL(4)
    for (int step = 0; step < 4; ++step)
      inputs[step] = hn::ConcatLowerLower(kInts, eight(second, step), eight(*input, step));

    HWY_UNROLL(2)
    for (int s = 0; s < kCount; ++s) {
      Vec stepped[kTokens];
      HWY_UNROLL(2)
      for (int half = 0; half < Plain::kHalves; ++half) {
        Ints low = hn::ConcatLowerLower(kInts, hn::Set(kInts, Plain::start(second, half)),
                                        hn::Set(kInts, Plain::start(*input, half)));
        Ints high = low;
        HWY_UNROLL(4)
        for (int step = half * 2; step < (half + 1) * 4 / Plain::kHalves; ++step) {
          add_products(low, inputs[step], chunks[s].codes[2 * step]);
          add_products(high, inputs[step], chunks[s].codes[2 * step + 1]);
        }
        HWY_UNROLL(2)
        for (int t = 0; t < kTokens; ++t) {
          const Ints own = t == 0 ? hn::ConcatLowerLower(kInts, high, low)
                                  : hn::ConcatUpperUpper(kInts, high, low);
          const Vec total = hn::Sub(hn::BitCast(kFloats, own), splat(QuadSums::kBias));
          const Vec step = chunks[s].factors.steps[half];
          stepped[t] = half == 0 ? hn::Mul(total, step) : hn::MulAdd(total, step, stepped[t]);
        }
      }
      HWY_UNROLL(2)
      for (int t = 0; t < kTokens; ++t)
        sums[t * kCount + s] = chunks[s].factors.add(stepped[t], input[t], sums[t * kCount + s]);
    }
  }
};

// Wraps a reader of QuadSums, which still serves a product of one token.
template <class Plain>
struct PairedReader : Plain {
  using Chunk = PairedChunk<typename Plain::Chunk>;

  HWY_INLINE void next(const Scheme& scheme, int index, Chunk& chunk, int ahead) {
    Plain::next(scheme, index, chunk, ahead);
    HWY_UNROLL(4)
    for (int j = 0; j < 8; j += 2) {
      const Ints left = hn::BitCast(kInts, chunk.codes[j]);
      const Ints right = hn::BitCast(kInts, chunk.codes[j + 1]);
      chunk.codes[j] = hn::BitCast(kBytes, hn::InterleaveLower(kInts, left, right));
      chunk.codes[j + 1] = hn::BitCast(kBytes, hn::InterleaveUpper(kInts, left, right));
    }
  }
};

inline void multiply(const Int8Product& p) {
  if (p.tokens == 1 || p.scheme.code_type == CodeType::kFp8) return multiply_int8<QuadSums>(p);
  const auto paired = [&]<class Reader>(std::type_identity<Reader>) {
    multiply_tiles<PairedReader<Reader>>(p, {p.rows.begin / kLanes, ceil_div(p.rows.end, kLanes)});
  };
  if (p.scheme.whole()) return with_reader<QuadSums>(p.scheme, paired);
  with_table_reader<QuadSums>(p.scheme, paired);
}

}  // namespace pd::cpu::HWY_NAMESPACE::i8mm
HWY_AFTER_NAMESPACE();

#endif
