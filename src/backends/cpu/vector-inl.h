// Loads, the register tile and the element-wise kernels. Included once for each instruction set.

#if defined(PD_CPU_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PD_CPU_VECTOR_INL_H
#undef PD_CPU_VECTOR_INL_H
#else
#define PD_CPU_VECTOR_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "backends/cpu/kernels.h"
#include "base/numbers.h"

HWY_BEFORE_NAMESPACE();
namespace pd::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vec = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr int kLanes = hn::MaxLanes(kFloats);

constexpr int kVectorRegisters = kLanes == 16 || HWY_ARCH_ARM_A64 ? 32 : 16;

// The register tile: its sums take three quarters of the vector registers.
constexpr int kTileVectors = HWY_ARCH_ARM_A64 ? 4 : 2;
constexpr int kTileRows = kLanes == 16 ? 12 : 6;
constexpr int kTileWidth = kTileVectors * kLanes;

// Asks for the line at `address`, which need not be valid, as far as the second cache.
HWY_INLINE void prefetch_for_later(const void* address) { __builtin_prefetch(address, 0, 2); }

// The same for a line that is needed soon. AMD's cores read a fifth faster when it stops there too.
HWY_INLINE void prefetch(const void* address) {
#if HWY_ARCH_X86
  if (__builtin_cpu_is("amd")) return prefetch_for_later(address);
#endif
  __builtin_prefetch(address);
}

// One core cannot fill the memory bus from a single address, so it reads several far apart. A Xeon
// gains another tenth from eight.
constexpr int kMostStreams = HWY_TARGET == HWY_AVX3 ? 8 : kStreams;
HWY_INLINE int streams() {
#if HWY_ARCH_X86
  if (__builtin_cpu_is("intel")) return kMostStreams;
#endif
  return kStreams;
}

// How far ahead each of so many streams prefetches.
constexpr int ahead_bytes(int streams) { return 8192 / streams; }

// `count` numbers of a stored type, from any address, as floats; the other lanes are zero.
template <DType kType>
HWY_INLINE Vec widen(const std::byte* from, int count = kLanes) {
  const hn::FixedTag<std::uint8_t, kLanes * size_of(kType)> bytes;
  const auto* source = reinterpret_cast<const std::uint8_t*>(from);
  const auto raw =
      count == kLanes ? hn::LoadU(bytes, source) : hn::LoadN(bytes, source, count * size_of(kType));
  if constexpr (kType == DType::kF32) {
    return hn::BitCast(kFloats, raw);
  } else if constexpr (kType == DType::kF16) {
    const Vec value =
        hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), raw));
    // Without F16C, Highway reads infinity and NaN as numbers past f16's range.
    if constexpr (HWY_ARCH_X86 && HWY_TARGET > HWY_AVX2) {
      const auto beyond = hn::Ge(hn::Abs(value), hn::Set(kFloats, 0x1p16F));
      return hn::IfThenElse(beyond, hn::NaN(kFloats), value);
    }
    return value;
  } else {
    return hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<hwy::bfloat16_t, Floats>(), raw));
  }
}

HWY_INLINE Vec load(const float* from, int count = kLanes) {
  return count == kLanes ? hn::LoadU(kFloats, from) : hn::LoadN(kFloats, from, count);
}

HWY_INLINE void store(Vec value, float* to, int count = kLanes) {
  count == kLanes ? hn::StoreU(value, kFloats, to) : hn::StoreN(value, kFloats, to, count);
}

HWY_INLINE Vec splat(float value) { return hn::Set(kFloats, value); }

// Makes the compiler have `vector` in a register here.
template <class Vector>
HWY_INLINE void hold([[maybe_unused]] Vector& vector) {
#if HWY_ARCH_X86_64
  asm("" : "+v"(vector.raw));
#endif
}

// sum += a * b, here and in place. Else GCC reorders an unrolled loop, and runs out of registers.
HWY_INLINE void add_product(Vec a, Vec b, Vec& sum) {
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
#else
  sum = hn::MulAdd(a, b, sum);
  hold(sum);
#endif
}

// e^x to 2e-7 for x <= 88; 0 below -87. Unlike Highway's Exp it keeps a NaN, which must surface.
HWY_INLINE Vec exp(Vec x) {
  const Vec round = splat(0x1.8p23F);  // adding it leaves a whole number in the low bits
  const Vec shifted = hn::MulAdd(x, splat(1.442695041F), round);
  const Vec power = hn::Sub(shifted, round);
  Vec rest = hn::NegMulAdd(power, splat(0.693359375F), x);  // ln 2, in two parts
  rest = hn::NegMulAdd(power, splat(-2.12194440e-4F), rest);
  Vec series = splat(1.0F / 720);
  HWY_UNROLL(6)
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, rest, splat(term));
  }
  const hn::RebindToUnsigned<Floats> bits;
  const auto scale = hn::ShiftLeft<23>(hn::Add(hn::BitCast(bits, shifted), hn::Set(bits, 127)));
  return hn::IfThenZeroElse(hn::Lt(x, splat(-87)), hn::Mul(series, hn::BitCast(kFloats, scale)));
}

// A register tile's sums. Each adds its products one by one, so the tile's shape changes no bit of
// them. Strides count numbers.
template <int kRows, int kVectors = kTileVectors>
class TileSums {
 public:
  HWY_INLINE void clear() {
    for_each(0, [](Vec& sum, std::size_t /*at*/) HWY_ATTR { sum = splat(0); });
  }
  HWY_INLINE void read(const float* from, std::size_t stride) {
    for_each(stride, [&](Vec& sum, std::size_t at) HWY_ATTR { sum = load(from + at); });
  }
  HWY_INLINE void add(const float* from, std::size_t stride) {
    for_each(stride,
             [&](Vec& sum, std::size_t at) HWY_ATTR { sum = hn::Add(sum, load(from + at)); });
  }
  HWY_INLINE void write(float* to, std::size_t stride) {
    for_each(stride, [&](Vec& sum, std::size_t at) HWY_ATTR { store(sum, to + at); });
  }

  // Adds a[kRows][depth] * b[depth][kVectors * kLanes].
  template <DType kTypeOfB>
  HWY_INLINE void add_products(const float* a, std::size_t a_stride, const void* b,
                               std::size_t b_stride, int depth) {
    const auto* from = static_cast<const std::byte*>(b);
    HWY_UNROLL(4)
    for (int k = 0; k < depth; ++k, from += b_stride * size_of(kTypeOfB)) {
      Vec columns[kVectors];
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        columns[v] = widen<kTypeOfB>(from + v * kLanes * size_of(kTypeOfB));
      }
      add_row(a, a_stride, k, columns);
    }
  }

  // One step of that: `columns` is row k of b.
  HWY_INLINE void add_row(const float* a, std::size_t a_stride, int k,
                          const Vec (&columns)[kVectors]) {
    HWY_UNROLL(12)
    for (int r = 0; r < kRows; ++r) {
      const Vec factor = splat(a[r * a_stride + k]);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) add_product(factor, columns[v], sums_[r][v]);
    }
  }

 private:
  HWY_INLINE void for_each(std::size_t stride, const auto& use) {
    HWY_UNROLL(12)
    for (int r = 0; r < kRows; ++r) {
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) use(sums_[r][v], r * stride + v * kLanes);
    }
  }

  Vec sums_[kRows][kVectors];
};

inline void rms_norm(const float* x, const float* weight, int size, float eps, float* out) {
  Vec squares = splat(0);
  for (int i = 0; i < size; i += kLanes) {
    const Vec value = load(x + i, std::min(kLanes, size - i));
    squares = hn::MulAdd(value, value, squares);
  }
  const Vec scale = splat(1 / std::sqrt(hn::ReduceSum(kFloats, squares) / size + eps));
  for (int i = 0; i < size; i += kLanes) {
    const int count = std::min(kLanes, size - i);
    const Vec unit = hn::Mul(load(x + i, count), scale);
    store(weight ? hn::Mul(unit, load(weight + i, count)) : unit, out + i, count);
  }
}

inline void rotate(float* head, const float* angles, int dim) {
  const int half = dim / 2;
  for (int i = 0; i < half; i += kLanes) {
    const int count = std::min(kLanes, half - i);
    const Vec cos = load(angles + i, count);
    const Vec sin = load(angles + half + i, count);
    const Vec a = load(head + i, count);
    const Vec b = load(head + half + i, count);
    store(hn::NegMulAdd(b, sin, hn::Mul(a, cos)), head + i, count);
    store(hn::MulAdd(a, sin, hn::Mul(b, cos)), head + half + i, count);
  }
}

// x * sigmoid(z). Far below zero it is 0, since subnormal numbers would slow the next product.
HWY_INLINE Vec times_sigmoid(Vec x, Vec z) {
  const Vec divisor = hn::Add(splat(1), exp(hn::Neg(z)));
  return hn::Div(x, hn::IfThenElse(hn::Lt(z, splat(-60)), splat(INFINITY), divisor));
}

// Unlike Highway's Clamp it keeps a NaN.
HWY_INLINE Vec clamp(Vec x, float low, float high) {
  const Vec raised = hn::IfThenElse(hn::Lt(x, splat(low)), splat(low), x);
  return hn::IfThenElse(hn::Gt(x, splat(high)), splat(high), raised);
}

HWY_INLINE Vec activated(Activation activation, Vec gate, Vec up) {
  Vec z = gate;
  switch (activation) {
    case Activation::kSilu:
      break;
    case Activation::kGelu: {  // (1 + tanh(y)) / 2 is sigmoid(2 * y)
      constexpr float kSlope = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
      z = hn::Mul(gate, hn::MulAdd(hn::Mul(gate, gate), splat(kSlope * 0.044715F), splat(kSlope)));
      break;
    }
    case Activation::kClampedSilu:
      gate = clamp(gate, -INFINITY, kClampedSiluLimit);
      up = hn::Add(clamp(up, -kClampedSiluLimit, kClampedSiluLimit), splat(1));
      z = hn::Mul(gate, splat(kClampedSiluSlope));
      break;
    case Activation::kSquaredRelu:
      up = clamp(up, 0, INFINITY);
      return hn::Mul(up, up);
  }
  return hn::Mul(times_sigmoid(gate, z), up);
}

inline void activate(Activation activation, float* gate, const float* up, int size) {
  for (int i = 0; i < size; i += kLanes) {
    const int count = std::min(kLanes, size - i);
    store(activated(activation, load(gate + i, count), load(up + i, count)), gate + i, count);
  }
}

inline void gate_by_sigmoid(float* x, const float* gate, int size) {
  for (int i = 0; i < size; i += kLanes) {
    const int count = std::min(kLanes, size - i);
    store(times_sigmoid(load(x + i, count), load(gate + i, count)), x + i, count);
  }
}

inline void soft_cap(float* x, float cap, int size) {
  for (int i = 0; i < size; i += kLanes) {
    const int count = std::min(kLanes, size - i);
    const Vec value = load(x + i, count);
    const Vec decay = exp(hn::Mul(hn::Abs(value), splat(-2 / cap)));
    const Vec tanh = hn::Div(hn::Sub(splat(1), decay), hn::Add(splat(1), decay));
    store(hn::CopySign(hn::Mul(tanh, splat(cap)), value), x + i, count);
  }
}

inline void add_scaled(float* x, const float* y, float factor, int size) {
  for (int i = 0; i < size; i += kLanes) {
    const int count = std::min(kLanes, size - i);
    store(hn::MulAdd(load(y + i, count), splat(factor), load(x + i, count)), x + i, count);
  }
}

}  // namespace pd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
