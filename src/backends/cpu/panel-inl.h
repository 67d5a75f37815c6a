// Reads the panels of panels.h. Included once for each instruction set.

#if defined(PD_CPU_PANEL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PD_CPU_PANEL_INL_H
#undef PD_CPU_PANEL_INL_H
#else
#define PD_CPU_PANEL_INL_H
#endif

#include <algorithm>
#include <bit>
#include <type_traits>
#include <utility>

#include "backends/cpu/dot-inl.h"
#include "backends/cpu/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace pd::cpu::HWY_NAMESPACE {

// 32 columns of one panel, unpacked.
template <class Sums, int kBits, bool kAffine, bool kTwoOffsets = false>
struct PanelChunk {
  static constexpr int kCentre = centre_of(kBits, kAffine);
  static constexpr int kHalves = kTwoOffsets || in_halves(kCentre) ? 2 : 1;  // each with a step

  struct Factors {
    Vec steps[kHalves];
    Vec offsets[kTwoOffsets ? 2 : 1];

    // Returns `sum` with this chunk's part of one token, given its products times the steps.
    HWY_INLINE Vec add(Vec stepped, const Int8Chunk& input, Vec sum) const {
      if constexpr (kTwoOffsets) {
        sum = hn::MulAdd(offsets[0], splat(std::bit_cast<float>(input.starts[0])), sum);
        sum = hn::MulAdd(offsets[1], splat(std::bit_cast<float>(input.starts[1])), sum);
      } else if constexpr (kAffine) {
        sum = hn::MulAdd(offsets[0], splat(input.sum), sum);
      }
      return hn::MulAdd(stepped, splat(input.scale), sum);
    }
  };

  static constexpr bool kSplit = Sums::code_vectors(kBits) == 16;  // each value, in two

  // How many panels and tokens are multiplied at once, when there are many tokens.
  static constexpr int kTokensTogether = Sums::kTokensTogether;
  static constexpr bool kTwoFit = 2 * Sums::code_vectors(kBits) <= kVectorRegisters / 2;
  static constexpr int kPanelsTogether = kTwoFit || kTokensTogether > 1 ? 2 : 1;

  Bytes codes[Sums::code_vectors(kBits)];
  Factors factors;

  static HWY_INLINE int start(const Int8Chunk& input, int half) {
    return kCentre > 0 ? input.starts[half] : Sums::start(0, 0, 0);
  }

  // Adds each of kCount chunks, times each of kTokens tokens' inputs, to sums[token][chunk].
  template <int kCount, int kTokens = 1>
  static HWY_INLINE void add(const PanelChunk* chunks, const Int8Chunk* input,
                             std::size_t rest_offset, Vec* sums) {
    if constexpr (kTokens == 1) {  // one copy of the code serves the rest too
      for (;; input += rest_offset) {
        add_part<kCount>(chunks, input, sums);
        if (HWY_LIKELY(!input->has_rest())) return;
      }
    } else {
      add_part<kCount, kTokens>(chunks, input, sums);
      for (int t = 0; t < kTokens; ++t) {
        if (HWY_LIKELY(!input[t].has_rest())) continue;
        add_part<kCount>(chunks, input + t + rest_offset, sums + t * kCount);
      }
    }
  }

  // The same without the inputs' rest.
  template <int kCount, int kTokens = 1>
  static HWY_INLINE void add_part(const PanelChunk* chunks, const Int8Chunk* input, Vec* sums) {
    const auto for_each_sum = [](const auto& use) HWY_ATTR {
      HWY_UNROLL(4)
      for (int i = 0; i < kTokens * kCount; ++i) use(i % kCount, i / kCount);
    };
    Vec stepped[kCount][kTokens];
    HWY_UNROLL(2)
    for (int half = 0; half < kHalves; ++half) {
      Sums partial[kCount][kTokens];
      for_each_sum([&](int s, int t) HWY_ATTR { partial[s][t].open(start(input[t], half)); });
      HWY_UNROLL(8)
      for (int j = half * 4; j < (half + 1) * 8 / kHalves; ++j) {
        SignedBytes inputs[kTokens];
        HWY_UNROLL(4)
        for (int t = 0; t < kTokens; ++t) inputs[t] = Sums::inputs(input[t], j);
        HWY_UNROLL(2)
        for (int s = 0; s < kCount; ++s) {
          Sums::template add<kBits, kTokens>(chunks[s].codes, inputs, j, partial[s]);
        }
      }
      for_each_sum([&](int s, int t) HWY_ATTR {
        const Vec total = partial[s][t].template total<kBits>();
        const Vec step = chunks[s].factors.steps[half];
        stepped[s][t] = half == 0 ? hn::Mul(total, step) : hn::MulAdd(total, step, stepped[s][t]);
      });
    }
    for_each_sum([&](int s, int t) HWY_ATTR {
      sums[t * kCount + s] = chunks[s].factors.add(stepped[s][t], input[t], sums[t * kCount + s]);
    });
  }
};

// Takes the parts of one panel in turn.
class PanelCursor {
 public:
  HWY_INLINE void open(const Int8Product& p, int panel) { at_ = p.panels + panel * p.panel_bytes; }

  // Asks for the chunk of kBits bits that lies `ahead` bytes on.
  template <int kBits>
  HWY_INLINE void look_ahead(int ahead) const {
    HWY_UNROLL(9)
    for (int line = 0; line < (kBits * 4 + 4) * kLanes; line += 64) prefetch(at_ + ahead + line);
  }

  HWY_INLINE Vec scales(DType type) {
    const std::byte* from = std::exchange(at_, at_ + kLanes * size_of(type));
    if (type == DType::kF16) return widen<DType::kF16>(from);
    return type == DType::kBF16 ? widen<DType::kBF16>(from) : widen<DType::kF32>(from);
  }

  // One for each lane.
  HWY_INLINE auto bytes() {
    const auto* from = reinterpret_cast<const std::int8_t*>(std::exchange(at_, at_ + kLanes));
    return hn::LoadU(hn::Rebind<std::int8_t, Floats>(), from);
  }

  HWY_INLINE Vec factors() { return hn::ConvertTo(kFloats, hn::PromoteTo(kInts, bytes())); }

  template <int kBits>
  HWY_INLINE void codes(Bytes* out) {
    unpack<kBits>(out, std::make_integer_sequence<int, 8>());
    at_ += kBits * 4 * kLanes;
  }

 private:
  // Code vector kJ's `kWidth` bits from bit `kTo`. The planes of lower bits come before this one.
  template <int kJ, int kWidth, int kTo>
  HWY_INLINE Bytes plane() const {
    const hn::ScalableTag<std::uint16_t> wide;  // x86 cannot shift bytes, and the mask cleans up
    const auto* from = reinterpret_cast<const std::uint8_t*>(at_);
    const Bytes stored = hn::LoadU(kBytes, from + (kTo + kJ % kWidth) * 4 * kLanes);
    if constexpr (kWidth == 8) return stored;
    constexpr int kShift = kJ / kWidth * kWidth - kTo;
    auto bits = hn::BitCast(wide, stored);
    if constexpr (kShift > 0) bits = hn::ShiftRight<kShift>(bits);
    if constexpr (kShift < 0) bits = hn::ShiftLeft<-kShift>(bits);
    return hn::And(hn::BitCast(kBytes, bits), hn::Set(kBytes, ((1 << kWidth) - 1) << kTo));
  }

  template <int kBits, int... kJ>
  HWY_INLINE void unpack(Bytes* codes, std::integer_sequence<int, kJ...> /*vectors*/) const {
    constexpr int kLow = low_plane_bits(kBits);
    if constexpr (kBits == kLow) {
      ((codes[kJ] = plane<kJ, kLow, 0>()), ...);
    } else {
      ((codes[kJ] = hn::Or(plane<kJ, kLow, 0>(), plane<kJ, kBits - kLow, kLow>())), ...);
    }
  }

  const std::byte* at_;
};

// Walks along one panel of whole-number codes.
template <class Sums, int kBits, bool kAffine, bool kGrouped>
class PanelReader {
 public:
  static constexpr bool kSmallFactors = kGrouped && kBits == 2;
  using Chunk = PanelChunk<Sums, kBits, kAffine, kSmallFactors>;
  using ForOneToken = PanelReader;
  template <class Other>
  using With = PanelReader<Other, kBits, kAffine, kGrouped>;

  HWY_INLINE void open(const Int8Product& p, int panel) {
    cursor_.open(p, panel);
    scale_ = min_ = splat(0);
  }

  // Unpacks the next chunk, whose number is `index`, and asks for the one `ahead` bytes on.
  HWY_INLINE void next(const Scheme& scheme, int index, Chunk& chunk, int ahead) {
    const int chunks_in_block = kGrouped ? 8 : kAffine ? scheme.block / kChunk : 1;  // a power of 2
    if ((index & (chunks_in_block - 1)) == 0) {
      const DType type = kAffine && !kGrouped ? scheme.scale_type : DType::kF16;
      scale_ = cursor_.scales(type);
      if constexpr (kAffine) min_ = cursor_.scales(type);
    }
    cursor_.look_ahead<kBits>(ahead);

    auto& [steps, offsets] = chunk.factors;
    if constexpr (kSmallFactors) {
      const Ints nibble = hn::Set(kInts, 15);
      HWY_UNROLL(2)
      for (int half = 0; half < 2; ++half) {
        const Ints both = hn::PromoteTo(kInts, cursor_.bytes());
        steps[half] = hn::Mul(scale_, hn::ConvertTo(kFloats, hn::And(both, nibble)));
        offsets[half] =
            hn::Mul(min_, hn::ConvertTo(kFloats, hn::And(hn::ShiftRight<4>(both), nibble)));
      }
    } else {
      HWY_UNROLL(2)
      for (Vec& step : steps) step = kGrouped ? hn::Mul(scale_, cursor_.factors()) : scale_;
      offsets[0] = kGrouped && kAffine ? hn::Mul(min_, cursor_.factors()) : min_;
    }
    if constexpr (kAffine && Chunk::kCentre > 0)
      offsets[0] = hn::MulAdd(steps[0], splat(Chunk::kCentre), offsets[0]);
    cursor_.codes<kBits>(chunk.codes);
    if constexpr (kBits == 8) Sums::prepare_bytes(chunk.codes);
  }

 private:
  PanelCursor cursor_;
  Vec scale_, min_;  // the block's
};

// Calls `use` with the std::type_identity of the reader for a scheme of whole-number codes.
template <class Sums, class Use>
void with_reader(const Scheme& scheme, const Use& use) {
  const int bits = scheme.bits;
  if (scheme.grouped()) {
    if (bits == 2) return use(std::type_identity<PanelReader<Sums, 2, true, true>>());
    if (bits == 3) return use(std::type_identity<PanelReader<Sums, 3, false, true>>());
    if (bits == 4) return use(std::type_identity<PanelReader<Sums, 4, true, true>>());
    if (bits == 5) return use(std::type_identity<PanelReader<Sums, 5, true, true>>());
    return use(std::type_identity<PanelReader<Sums, 6, false, true>>());
  }
  if (!scheme.affine) {
    if (bits == 4) return use(std::type_identity<PanelReader<Sums, 4, false, false>>());
    if (bits == 5) return use(std::type_identity<PanelReader<Sums, 5, false, false>>());
    return use(std::type_identity<PanelReader<Sums, 8, false, false>>());
  }
  if (bits == 2) return use(std::type_identity<PanelReader<Sums, 2, true, false>>());
  if (bits == 3) return use(std::type_identity<PanelReader<Sums, 3, true, false>>());
  if (bits == 4) return use(std::type_identity<PanelReader<Sums, 4, true, false>>());
  if (bits == 5) return use(std::type_identity<PanelReader<Sums, 5, true, false>>());
  if (bits == 6) return use(std::type_identity<PanelReader<Sums, 6, true, false>>());
  return use(std::type_identity<PanelReader<Sums, 8, true, false>>());
}

HWY_INLINE void store_panel(const Int8Product& p, int panel, int token, Vec sums) {
  const int row = panel * kLanes;
  const int count = std::min(kLanes, p.rows.end - row);
  float* out = p.out + token * p.out_stride + row;
  store(p.accumulate ? hn::Add(sums, load(out, count)) : sums, out, count);
}

}  // namespace pd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
