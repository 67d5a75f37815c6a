// The recurrent layers' convolution and linear attention. Included once for each instruction set.
//
// Both go a token at a time, and all that a token leaves behind is the state. So its result is the
// same in every bit wherever a step begins or ends.

#if defined(PD_CPU_RECURRENT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PD_CPU_RECURRENT_INL_H
#undef PD_CPU_RECURRENT_INL_H
#else
#define PD_CPU_RECURRENT_INL_H
#endif

#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pd::cpu::HWY_NAMESPACE {

HWY_FLATTEN inline void convolve(const Convolution& convolution) {
  const Convolution c = convolution;  // a copy, which no store can change
  const std::size_t newest = (c.spec.taps - 1) * static_cast<std::size_t>(c.spec.channels);
  const auto one_vector = [&](std::size_t at, int channel, int count) HWY_ATTR {
    Vec input = load(c.values + at, count);
    if (c.factors) input = hn::Mul(input, load(c.factors + at, count));
    Vec sum =
        hn::MulAdd(input, load(c.weights + newest + channel, count), load(c.bias + channel, count));
    // Each input moves one place towards the oldest.
    for (std::size_t tap = newest; tap > 0;) {
      tap -= c.spec.channels;
      const Vec older = load(c.state + tap + channel, count);
      store(input, c.state + tap + channel, count);
      sum = hn::MulAdd(older, load(c.weights + tap + channel, count), sum);
      input = older;
    }
    store(c.gates ? hn::Mul(sum, load(c.gates + at, count)) : times_sigmoid(sum, sum),
          c.values + at, count);
  };
  for (std::size_t row = 0; row < c.tokens * c.stride; row += c.stride) {
    int i = 0;
    for (; i + kLanes <= c.size; i += kLanes) {
      prefetch(c.values + row + 2 * c.stride + i);
      one_vector(row + i, i, kLanes);
    }
    if (i < c.size) one_vector(row + i, i, c.size - i);
  }
}

// The columns of S are independent, so a strip of them goes through all the tokens while it stays
// in the first-level cache.
constexpr int kStripVectors = kLanes == 16 ? 2 : 4;
constexpr int kStripWidth = kStripVectors * kLanes;

struct Strip {
  float* numbers;  // [key_dim][stride], of which kStripWidth columns count
  std::size_t stride;
  int key_dim;
};

// One number for each column of a strip.
using StripRow = Vec[kStripVectors];

HWY_INLINE void for_each_vector(const auto& use) {
  HWY_UNROLL(4)
  for (int v = 0; v < kStripVectors; ++v) use(v);
}

// recalled = S' key
HWY_INLINE void recall(Strip s, const float* key, StripRow& recalled) {
  for_each_vector([&](int v) HWY_ATTR { recalled[v] = splat(0); });
  for (int i = 0; i < s.key_dim; ++i, s.numbers += s.stride) {
    for_each_vector([&](int v) HWY_ATTR {
      add_product(splat(key[i]), load(s.numbers + v * kLanes), recalled[v]);
    });
  }
}

// S = decay S + key written', and read = S' query. With kRecalls, the same pass over S does recall
// for the next token's key.
template <bool kRecalls>
HWY_INLINE void advance(Strip s, Vec decay, const float* key, const float* query,
                        const float* next_key, const StripRow& written, StripRow& read,
                        StripRow& recalled) {
  for_each_vector([&](int v) HWY_ATTR { read[v] = recalled[v] = splat(0); });
  HWY_UNROLL(1)
  for (int i = 0; i < s.key_dim; ++i, s.numbers += s.stride) {
    const Vec k = splat(key[i]);
    const Vec q = splat(query[i]);
    const Vec next = splat(kRecalls ? next_key[i] : 0);
    for_each_vector([&](int v) HWY_ATTR {
      const Vec number = hn::MulAdd(k, written[v], hn::Mul(decay, load(s.numbers + v * kLanes)));
      store(number, s.numbers + v * kLanes);
      add_product(q, number, read[v]);
      if (kRecalls) add_product(next, number, recalled[v]);
    });
  }
}

// Takes a strip through the tokens. It stands for `width` columns, from `first`.
HWY_NOINLINE HWY_FLATTEN inline void recur_strip(const Recurrence& r, Strip strip, int first,
                                                 int width) {
  const auto count = [&](int v) { return std::clamp(width - v * kLanes, 0, kLanes); };
  StripRow recalled, written, read;
  for_each_vector([&](int v) HWY_ATTR { recalled[v] = splat(0); });
  if (r.delta) recall(strip, r.keys, recalled);
  for (int token = 0; token < r.tokens; ++token) {
    const float* key = r.keys + token * r.key_stride;
    const float* query = r.queries + token * r.key_stride;
    float* values = r.values + token * r.value_stride + first;
    for (int i = 0; i < r.key_dim; i += 16) {
      prefetch(key + 2 * r.key_stride + i);
      prefetch(query + r.key_stride + i);
    }
    const Vec decay = splat(r.decays[token]);
    for_each_vector([&](int v) HWY_ATTR {
      prefetch(values + r.value_stride + v * kLanes);
      const Vec news = hn::NegMulAdd(decay, recalled[v], load(values + v * kLanes, count(v)));
      written[v] = hn::Mul(news, splat(r.strengths[token]));
    });
    if (r.delta && token + 1 < r.tokens) {
      advance<true>(strip, decay, key, query, key + r.key_stride, written, read, recalled);
    } else {
      advance<false>(strip, decay, key, query, nullptr, written, read, recalled);
    }
    for_each_vector([&](int v) HWY_ATTR {
      float* own = values + v * kLanes;
      store(hn::MulAdd(splat(r.skip), load(own, count(v)), read[v]), own, count(v));
    });
  }
}

inline void recur(const Recurrence& r) {
  const std::size_t stride = r.value_dim;
  // Strips would ask memory for S in pieces.
  for (std::size_t i = 0; i < r.key_dim * stride; i += 16) prefetch_for_later(r.state + i);

  // Where they lie, a strip's rows compete for a few sets of the cache. A copy's do not.
  HWY_ALIGN float copy[LinearAttentionSpec::kMaxDim][kStripWidth];
  for (int first = 0; first < r.value_dim; first += kStripWidth) {
    const int width = std::min(kStripWidth, r.value_dim - first);
    float* own = r.state + first;
    if (r.tokens == 1 && width == kStripWidth) {
      recur_strip(r, {own, stride, r.key_dim}, first, width);
      continue;
    }
    for (int i = 0; i < r.key_dim; ++i) {
      std::fill(std::copy_n(own + i * stride, width, copy[i]), copy[i] + kStripWidth, 0.0F);
    }
    recur_strip(r, {copy[0], kStripWidth, r.key_dim}, first, width);
    for (int i = 0; i < r.key_dim; ++i) std::copy_n(copy[i], width, own + i * stride);
  }
}

}  // namespace pd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
