// Products of quantised weights, in panels, with 8-bit inputs. Included once for each instruction
// set. A token's result is the same whichever kernel, and whatever batch, it goes through.

#if defined(PD_CPU_INT8_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PD_CPU_INT8_INL_H
#undef PD_CPU_INT8_INL_H
#else
#define PD_CPU_INT8_INL_H
#endif

#include <algorithm>
#include <bit>
#include <utility>

#include "backends/cpu/dot-inl.h"
#include "backends/cpu/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace pd::cpu::HWY_NAMESPACE {

// The scale gets the sign of `sign`.
template <class Sums>
HWY_INLINE void round_chunk(const float* input, int centre, float sign, Int8Chunk* out) {
  const hn::Rebind<std::int8_t, Floats> narrow;
  const hn::FixedTag<std::int16_t, 8> pairs;
  const hn::Repartition<std::int32_t, decltype(pairs)> quads;
  // Compared as integers, a NaN is the largest, and so goes on into the scale.
  Ints largest = hn::Zero(kInts);
  HWY_UNROLL(8)
  for (int i = 0; i < kChunk; i += kLanes) {
    largest = hn::Max(largest, hn::BitCast(kInts, hn::Abs(load(input + i))));
  }
  const auto peak = std::bit_cast<float>(hn::ReduceMax(kInts, largest));
  const Vec factor = splat(peak > 1e-30F ? sign * 127 / peak : 0);
  HWY_UNROLL(8)
  for (int i = 0; i < kChunk; i += kLanes) {
    const Ints nearest = hn::NearestInt(hn::Mul(load(input + i), factor));
    hn::StoreU(hn::DemoteTo(narrow, nearest), narrow, out->values + i);
  }

  int even[2];
  int odd[2];
  HWY_UNROLL(2)
  for (int half = 0; half < 2; ++half) {
    auto sums = hn::SatWidenMulPairwiseAdd(
        pairs, hn::Set(hn::FixedTag<std::uint8_t, 16>(), 1),
        hn::LoadU(hn::FixedTag<std::int8_t, 16>(), out->values + 16 * half));
    sums = hn::Add(sums, hn::BitCast(pairs, hn::Shuffle1032(hn::BitCast(quads, sums))));
    sums = hn::Add(sums, hn::BitCast(pairs, hn::Shuffle2301(hn::BitCast(quads, sums))));
    const std::int32_t both = hn::GetLane(hn::BitCast(quads, sums));
    even[half] = static_cast<std::int16_t>(both);
    odd[half] = both >> 16;
  }
  out->scale = sign * peak / 127;
  out->sum = out->scale * static_cast<float>(even[0] + even[1] + odd[0] + odd[1]);
  if (centre == centre_of(6, false)) {
    for (const int half : {0, 1}) out->starts[half] = Sums::start(centre, even[half], odd[half]);
  } else {
    out->starts[0] = Sums::start(centre, even[0] + even[1], odd[0] + odd[1]);
  }
}

// A chunk with an outlier has a coarse scale, and a few such chunks make most of a real model's
// rounding error. So what the rounding leaves of them is rounded too.
template <class Sums>
void round_inputs(const float* input, int cols, int centre, const Int8Slots& out) {
  constexpr float kCoarse = 4;  // times the mean squared scale, so at most a quarter of the chunks
  const int chunks = cols / kChunk;
  float squares = 0;
  for (int i = 0; i < chunks; ++i) {
    Int8Chunk* chunk = out.first + i * out.stride;
    round_chunk<Sums>(input + i * kChunk, centre, 1, chunk);
    squares += chunk->scale * chunk->scale;
  }
  for (int i = 0; i < chunks; ++i, input += kChunk) {
    Int8Chunk* chunk = out.first + i * out.stride;
    if (!(chunk->scale * chunk->scale * chunks > kCoarse * squares)) continue;
    round_chunk<Sums>(input, centre, -1, chunk);
    float rest[kChunk];
    for (int j = 0; j < kChunk; ++j) rest[j] = input[j] - chunk->scale * chunk->values[j];
    round_chunk<Sums>(rest, centre, 1, chunk + out.rest_offset);
  }
}

// Walks along one panel, with the current chunk unpacked in registers.
template <class Sums, int kBits, bool kAffine, bool kGrouped>
class PanelReader {
 public:
  static constexpr int kAheadBytes = 2048;

  HWY_INLINE void open(const Int8Product& p, int panel) { at_ = p.panels + panel * p.panel_bytes; }

  static int chunks_in_block(const Scheme& scheme) {
    return kGrouped ? 8 : kAffine ? scheme.block / kChunk : 1;
  }

  HWY_INLINE void next_block(const Scheme& scheme) {
    scale_ = next_scales(scheme);
    if constexpr (kAffine) min_ = next_scales(scheme);
  }

  HWY_INLINE void next_chunk() {
    HWY_UNROLL(9)
    for (int line = 0; line < (kBits * 4 + 4) * kLanes; line += 64) {
      prefetch(at_ + kAheadBytes + line);
    }
    steps_[0] = kGrouped ? hn::Mul(scale_, next_factors()) : scale_;
    steps_[1] = kGrouped && !kAffine ? hn::Mul(scale_, next_factors()) : scale_;
    if constexpr (kAffine) {
      offset_ = kGrouped ? hn::Mul(min_, next_factors()) : min_;
      if constexpr (kCentre > 0) offset_ = hn::MulAdd(steps_[0], splat(kCentre), offset_);
    }
    unpack(std::make_integer_sequence<int, 8>());
    if constexpr (kBits == 8) Sums::prepare_bytes(codes_);
    at_ += kBits * 4 * kLanes;
  }

  // Adds the current chunk of each reader, times one token's inputs, to that reader's sums.
  template <int kCount>
  static HWY_INLINE void add_to(const PanelReader* readers, const Int8Chunk* input,
                                std::size_t rest_offset, Vec* sums) {
    for (;; input += rest_offset) {
      add_part<kCount>(readers, *input, sums);
      if (HWY_LIKELY(!input->has_rest())) return;
    }
  }

 private:
  static constexpr int kCentre = centre_of(kBits, kAffine);

  template <int kCount>
  static HWY_INLINE void add_part(const PanelReader* readers, const Int8Chunk& input, Vec* sums) {
    constexpr int kHalves = kBits == 6 ? 2 : 1;
    Vec products[kHalves][kCount];
    HWY_UNROLL(2)
    for (int half = 0; half < kHalves; ++half) {
      Sums partial[kCount];
      HWY_UNROLL(2)
      for (Sums& sum : partial) sum.open(kCentre > 0 ? input.starts[half] : 0);
      HWY_UNROLL(8)
      for (int j = half * 4; j < (half + 1) * 8 / kHalves; ++j) {
        const auto inputs = Sums::inputs(input, j);
        HWY_UNROLL(2)
        for (int s = 0; s < kCount; ++s)
          partial[s].template add<kBits>(readers[s].codes_, inputs, j);
      }
      HWY_UNROLL(2)
      for (int s = 0; s < kCount; ++s) {
        products[half][s] = hn::ConvertTo(kFloats, partial[s].template total<kBits>());
      }
    }
    const Vec scale = splat(input.scale);
    const Vec input_sum = splat(input.sum);
    HWY_UNROLL(2)
    for (int s = 0; s < kCount; ++s) {
      const PanelReader& reader = readers[s];
      Vec scaled = hn::Mul(products[0][s], reader.steps_[0]);
      if constexpr (kHalves == 2) scaled = hn::MulAdd(products[1][s], reader.steps_[1], scaled);
      Vec sum = sums[s];
      if constexpr (kAffine) sum = hn::MulAdd(reader.offset_, input_sum, sum);
      sums[s] = hn::MulAdd(scaled, scale, sum);
    }
  }

  HWY_INLINE Vec next_scales(const Scheme& scheme) {
    const DType type = kAffine && !kGrouped ? scheme.scale_type : DType::kF16;
    const std::byte* from = std::exchange(at_, at_ + kLanes * size_of(type));
    if (type == DType::kF16) return widen<DType::kF16>(from);
    return type == DType::kBF16 ? widen<DType::kBF16>(from) : widen<DType::kF32>(from);
  }

  HWY_INLINE Vec next_factors() {
    const auto* from = reinterpret_cast<const std::int8_t*>(std::exchange(at_, at_ + kLanes));
    const auto factors = hn::LoadU(hn::Rebind<std::int8_t, Floats>(), from);
    return hn::ConvertTo(kFloats, hn::PromoteTo(kInts, factors));
  }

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

  template <int... kJ>
  HWY_INLINE void unpack(std::integer_sequence<int, kJ...> /*vectors*/) {
    constexpr int kLow = low_plane_bits(kBits);
    if constexpr (kBits == kLow) {
      ((codes_[kJ] = plane<kJ, kLow, 0>()), ...);
    } else {
      ((codes_[kJ] = hn::Or(plane<kJ, kLow, 0>(), plane<kJ, kBits - kLow, kLow>())), ...);
    }
  }

  const std::byte* at_;
  Vec scale_, min_;        // the block's
  Vec steps_[2], offset_;  // the chunk's; its halves may have different steps
  Bytes codes_[Sums::code_vectors(kBits)];
};

HWY_INLINE void store_panel(const Int8Product& p, int panel, int token, Vec sums) {
  const int row = panel * kLanes;
  const int count = std::min(kLanes, p.rows.end - row);
  float* out = p.out + token * p.out_stride + row;
  store(p.accumulate ? hn::Add(sums, load(out, count)) : sums, out, count);
}

// One token is bound by memory, and one core cannot fill the bus from a single address: this reads
// kCount panels, `apart` from one another, at once.
template <class Reader, int kCount>
HWY_INLINE void stream_panels(const Int8Product& p, int first, int apart) {
  const Scheme scheme = p.scheme;
  const std::size_t rest_offset = p.cols / kChunk;
  Reader readers[kCount];
  Vec sums[kCount];
  HWY_UNROLL(4)
  for (int s = 0; s < kCount; ++s) {
    readers[s].open(p, first + s * apart);
    sums[s] = splat(0);
  }
  for (const Int8Chunk* input = p.input; input < p.input + p.cols / kChunk;) {
    HWY_UNROLL(4)
    for (Reader& reader : readers) reader.next_block(scheme);
    for (int chunk = 0; chunk < Reader::chunks_in_block(scheme); ++chunk, ++input) {
      HWY_UNROLL(4)
      for (int s = 0; s < kCount; ++s) {
        readers[s].next_chunk();
        Reader::template add_to<1>(&readers[s], input, rest_offset, &sums[s]);
      }
    }
  }
  HWY_UNROLL(4)
  for (int s = 0; s < kCount; ++s) store_panel(p, first + s * apart, 0, sums[s]);
}

// Many tokens are bound by arithmetic: a chunk of kCount panels is unpacked once for a whole tile
// of them, and each input, once loaded, serves all those panels.
template <class Reader, int kCount>
HWY_INLINE void multiply_panels(const Int8Product& p, int first, Range tokens) {
  const Scheme scheme = p.scheme;
  const std::size_t rest_offset = p.tokens * static_cast<std::size_t>(p.cols / kChunk);
  const int count = tokens.size();
  Vec sums[kInt8Tile][kCount];
  Reader readers[kCount];
  HWY_UNROLL(2)
  for (int s = 0; s < kCount; ++s) {
    readers[s].open(p, first + s);
    for (int t = 0; t < count; ++t) sums[t][s] = splat(0);
  }
  const Int8Chunk* input = p.input + static_cast<std::size_t>(tokens.begin) * (p.cols / kChunk);
  const int chunks = Reader::chunks_in_block(scheme);
  for (int col = 0; col < p.cols; col += scheme.block) {
    HWY_UNROLL(2)
    for (Reader& reader : readers) reader.next_block(scheme);
    for (int chunk = 0; chunk < chunks; ++chunk) {
      HWY_UNROLL(2)
      for (Reader& reader : readers) reader.next_chunk();
      for (int t = 0; t < count; ++t)
        Reader::template add_to<kCount>(readers, input++, rest_offset, sums[t]);
    }
  }
  for (int t = 0; t < count; ++t) {
    for (int s = 0; s < kCount; ++s) store_panel(p, first + s, tokens.begin + t, sums[t][s]);
  }
}

template <class Sums, int kBits, bool kAffine, bool kGrouped>
HWY_NOINLINE HWY_FLATTEN void multiply_as(const Int8Product& p) {
  using Reader = PanelReader<Sums, kBits, kAffine, kGrouped>;
  constexpr int kTogether = kVectorRegisters / 2 / Sums::code_vectors(kBits) > 1 ? 2 : 1;
  Range panels = {p.rows.begin / kLanes, ceil_div(p.rows.end, kLanes)};
  if (p.tokens == 1) {
    const int each = panels.size() / kInt8Streams;
    for (int at = 0; at < Reader::kAheadBytes && each > 0; at += 64) {
      for (int s = 0; s < kInt8Streams; ++s)
        prefetch(p.panels + (panels.begin + s * each) * p.panel_bytes + at);
    }
    for (int i = 0; i < each; ++i) stream_panels<Reader, kInt8Streams>(p, panels.begin + i, each);
    panels.begin += each * kInt8Streams;
  }
  for (int token = 0; token < p.tokens; token += kInt8Tile) {
    const Range tile = {token, std::min(token + kInt8Tile, p.tokens)};
    int panel = panels.begin;
    for (; panel + kTogether <= panels.end; panel += kTogether) {
      multiply_panels<Reader, kTogether>(p, panel, tile);
    }
    if (kTogether > 1 && panel < panels.end) multiply_panels<Reader, 1>(p, panel, tile);
  }
}

template <class Sums>
void multiply_int8(const Int8Product& p) {
  const int bits = p.scheme.bits;
  if (p.scheme.grouped()) {
    if (bits == 4) return multiply_as<Sums, 4, true, true>(p);
    if (bits == 5) return multiply_as<Sums, 5, true, true>(p);
    return multiply_as<Sums, 6, false, true>(p);
  }
  if (!p.scheme.affine) {
    if (bits == 4) return multiply_as<Sums, 4, false, false>(p);
    if (bits == 5) return multiply_as<Sums, 5, false, false>(p);
    return multiply_as<Sums, 8, false, false>(p);
  }
  if (bits == 2) return multiply_as<Sums, 2, true, false>(p);
  if (bits == 3) return multiply_as<Sums, 3, true, false>(p);
  if (bits == 4) return multiply_as<Sums, 4, true, false>(p);
  if (bits == 5) return multiply_as<Sums, 5, true, false>(p);
  if (bits == 6) return multiply_as<Sums, 6, true, false>(p);
  return multiply_as<Sums, 8, true, false>(p);
}

}  // namespace pd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
