// Reads panels whose codes are not whole numbers: a codebook's, and FP8. The readers work as
// PanelReader does. Included once for each instruction set.

#if defined(PD_CPU_CODEBOOK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PD_CPU_CODEBOOK_INL_H
#undef PD_CPU_CODEBOOK_INL_H
#else
#define PD_CPU_CODEBOOK_INL_H
#endif

#include "backends/cpu/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pd::cpu::HWY_NAMESPACE {

// An E4M3 float's bits, under a zero, are those of an f16 that is this many times smaller.
constexpr float kE4M3Gain = 256;

HWY_INLINE Vec next_small_e4m3(PanelCursor& cursor) {
  const hn::Rebind<std::int16_t, Floats> shorts;
  const auto moved = hn::ShiftLeft<7>(hn::PromoteTo(shorts, cursor.bytes()));
  const auto half = hn::AndNot(hn::Set(shorts, 0x4000), moved);
  return hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), half));
}

// The least one, 2^-127, reads as 0.
HWY_INLINE Vec next_e8m0(PanelCursor& cursor) {
  const auto exponents = hn::BitCast(hn::Rebind<std::uint8_t, Floats>(), cursor.bytes());
  return hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::PromoteTo(kInts, exponents)));
}

#if HWY_TARGET == HWY_SSE2
HWY_NOINLINE inline  // it has no such instruction, and many copies of the stand-in take long to
                     // compile
#else
HWY_INLINE
#endif
    Bytes look_up(Bytes table, Bytes codes) {
  return hn::TableLookupBytes(table, codes);
}

// Sums that split each value in two need more registers than there are. One token uses a value only
// once, so these look it up just then. The codes are followed by the two halves' tables.
template <class Sums>
struct LateSums : Sums {
  static constexpr int code_vectors(int /*bits*/) { return 10; }

  template <int kBits, int kTokens>
  static HWY_INLINE void add(const Bytes* codes, const SignedBytes* inputs, int j, LateSums* sums) {
    static_assert(kTokens == 1);
    Bytes code = codes[j];
#if HWY_ARCH_X86_64
    asm("" : "+v"(code.raw) : "v"(inputs->raw));  // or GCC looks them all up first after all
#endif
    Bytes halves[16];
    halves[j] = look_up(codes[8], code);
    halves[8 + j] = look_up(codes[9], code);
    Sums::template add<kBits, 1>(halves, inputs, j, sums);
  }
};

// Looks codes of kCodeBits up as wider whole numbers, which are then multiplied like any others.
template <class Sums, int kCodeBits, FactorType kFactors>
class TableReader {
 public:
  static constexpr int kBits = looked_up_bits(kCodeBits, kFactors);
  using Chunk = PanelChunk<Sums, kBits, false>;
  static constexpr int kVectors = Sums::code_vectors(kBits);
  template <class Other>
  using With = TableReader<Other, kCodeBits, kFactors>;
  using ForOneToken = With<std::conditional_t<Chunk::kSplit, LateSums<Sums>, Sums>>;

  HWY_INLINE void open(const Int8Product& p, int panel) {
    cursor_.open(p, panel);
    scale_ = kFactors == FactorType::kWhole ? splat(0) : cursor_.scales(DType::kF32);
    if constexpr (kFactors == FactorType::kE4M3) scale_ = hn::Mul(scale_, splat(kE4M3Gain));
  }

  HWY_INLINE void next(const Scheme& scheme, int index, Chunk& chunk, int ahead) {
    const bool grouped = kCodeBits == 3 || scheme.grouped();
    if (kFactors == FactorType::kWhole && (!grouped || index % 8 == 0)) {
      scale_ = hn::Mul(cursor_.scales(DType::kF16), splat(scheme.book.unit));
    }
    cursor_.look_ahead<kCodeBits>(ahead);
    HWY_UNROLL(2)
    for (Vec& step : chunk.factors.steps) {
      if constexpr (kFactors == FactorType::kE8M0) {
        step = hn::Mul(scale_, next_e8m0(cursor_));
      } else if constexpr (kFactors == FactorType::kE4M3) {
        step = hn::Mul(scale_, next_small_e4m3(cursor_));
      } else {
        step = grouped ? hn::Mul(scale_, cursor_.factors()) : scale_;
      }
    }

    Bytes* codes = chunk.codes;
    cursor_.codes<kCodeBits>(codes);
    const Bytes values =
        hn::BitCast(kBytes, hn::LoadDup128(kSignedBytes, scheme.book.values.data()));
    const Bytes table = hn::Add(values, hn::Set(kBytes, Chunk::kCentre));
    const Bytes high = hn::ShiftRight<4>(table);
    const Bytes low = hn::And(table, hn::Set(kBytes, 15));
    if constexpr (kVectors == 10) {
      codes[8] = high;
      codes[9] = low;
    } else if constexpr (Chunk::kSplit) {  // each half of a value has its own table
      HWY_UNROLL(8)
      for (int j = 0; j < 8; ++j) {
        codes[8 + j] = look_up(low, codes[j]);
        codes[j] = look_up(high, codes[j]);
      }
    } else {
      HWY_UNROLL(8)
      for (int j = 0; j < 8; ++j) codes[j] = look_up(table, codes[j]);
      if constexpr (kBits == 8) Sums::prepare_bytes(codes);
    }
  }

 private:
  PanelCursor cursor_;
  Vec scale_;  // the block's, or the row's
};

// As with_reader, for a scheme with a codebook.
template <class Sums, class Use>
void with_table_reader(const Scheme& scheme, const Use& use) {
  using enum FactorType;
  if (scheme.factor_type == kE8M0) return use(std::type_identity<TableReader<Sums, 4, kE8M0>>());
  if (scheme.factor_type == kE4M3) return use(std::type_identity<TableReader<Sums, 4, kE4M3>>());
  if (scheme.bits == 3) return use(std::type_identity<TableReader<Sums, 3, kWhole>>());
  return use(std::type_identity<TableReader<Sums, 4, kWhole>>());
}

// No byte holds the values of FP8 codes, so they are multiplied as floats.
struct Fp8Chunk {
  static constexpr bool kSplit = false;
  static constexpr int kTokensTogether = 2;
  static constexpr int kPanelsTogether = 2;

  Vec values[kChunk];
  Vec step;

  template <int kCount, int kTokens = 1>
  static HWY_INLINE void add(const Fp8Chunk* chunks, const Int8Chunk* input,
                             std::size_t rest_offset, Vec* sums) {
    float inputs[kTokens][kChunk];
    HWY_UNROLL(2)
    for (int t = 0; t < kTokens; ++t) widen_inputs(input[t], rest_offset, inputs[t]);

    // Even and odd columns are summed apart, which keeps more products under way.
    constexpr int kSums = kTokens * kCount;
    Vec partial[2 * kSums];
    HWY_UNROLL(8)
    for (Vec& sum : partial) sum = splat(0);
    HWY_UNROLL(2)
    for (int col = 0; col < kChunk; col += 2) {
      HWY_UNROLL(8)
      for (int i = 0; i < 2 * kSums; ++i) {
        const int at = col + i / kSums;
        partial[i] = hn::MulAdd(chunks[i % kCount].values[at],
                                splat(inputs[i % kSums / kCount][at]), partial[i]);
      }
    }
    HWY_UNROLL(4)
    for (int i = 0; i < kSums; ++i) {
      sums[i] =
          hn::MulAdd(hn::Add(partial[i], partial[kSums + i]), chunks[i % kCount].step, sums[i]);
    }
  }

 private:
  static HWY_INLINE void widen_inputs(const Int8Chunk& input, std::size_t rest_offset, float* out) {
    const auto values_of = [](const Int8Chunk& part, int at) HWY_ATTR {
      const auto bytes = hn::LoadU(hn::Rebind<std::int8_t, Floats>(), part.values + at);
      return hn::ConvertTo(kFloats, hn::PromoteTo(kInts, bytes));
    };
    HWY_UNROLL(4)
    for (int at = 0; at < kChunk; at += kLanes) {
      store(hn::Mul(values_of(input, at), splat(input.scale)), out + at);
    }
    if (HWY_LIKELY(!input.has_rest())) return;
    const Int8Chunk& rest = (&input)[rest_offset];
    for (int at = 0; at < kChunk; at += kLanes) {
      store(hn::MulAdd(values_of(rest, at), splat(rest.scale), load(out + at)), out + at);
    }
  }
};

class Fp8Reader {
 public:
  using Chunk = Fp8Chunk;
  using ForOneToken = Fp8Reader;

  HWY_INLINE void open(const Int8Product& p, int panel) {
    cursor_.open(p, panel);
    scale_ = p.scheme.microscaled() ? next_scale() : splat(0);
  }

  HWY_INLINE void next(const Scheme& scheme, int index, Chunk& chunk, int ahead) {
    if (scheme.microscaled()) {
      chunk.step = hn::Mul(scale_, next_e8m0(cursor_));
    } else {
      if ((index & (scheme.block / kChunk - 1)) == 0) scale_ = next_scale();
      chunk.step = scale_;
    }
    cursor_.look_ahead<8>(ahead);
    HWY_UNROLL(4)
    for (Vec& value : chunk.values) value = next_small_e4m3(cursor_);
  }

 private:
  HWY_INLINE Vec next_scale() { return hn::Mul(cursor_.scales(DType::kF32), splat(kE4M3Gain)); }

  PanelCursor cursor_;
  Vec scale_;  // the block's, or the row's
};

}  // namespace pd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
