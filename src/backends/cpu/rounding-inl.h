// Rounds inputs to 8 bits. Included once for each instruction set.

#if defined(PD_CPU_ROUNDING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PD_CPU_ROUNDING_INL_H
#undef PD_CPU_ROUNDING_INL_H
#else
#define PD_CPU_ROUNDING_INL_H
#endif

#include <bit>

#include "backends/cpu/dot-inl.h"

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
  if (centre == 0) {
    for (const int half : {0, 1}) {
      const float sum = out->scale * static_cast<float>(even[half] + odd[half]);
      out->starts[half] = std::bit_cast<std::int32_t>(sum);
    }
  } else if (in_halves(centre)) {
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

}  // namespace pd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
