// Products of 7- and 8-bit values with a few tokens, such as a draft's, where each value has to be
// split in two. Included once for each instruction set.
//
// Splitting a chunk ahead of its tokens takes more registers than there are, and memory idles
// meanwhile. This splits a vector just as up to four tokens meet it, and streams as one token does.

#if defined(PD_CPU_FEW_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PD_CPU_FEW_INL_H
#undef PD_CPU_FEW_INL_H
#else
#define PD_CPU_FEW_INL_H
#endif

#include <algorithm>

#include "backends/cpu/mirror-inl.h"

#if HWY_TARGET == HWY_AVX2  // the only one that this is tuned for
HWY_BEFORE_NAMESPACE();
namespace pd::cpu::HWY_NAMESPACE::few {

constexpr int kMostTokens = mirror::kLeastTokens - 1;

struct LateSplit : PairSums {
  static constexpr int code_vectors(int /*bits*/) { return 8; }
  static HWY_INLINE void prepare_bytes(Bytes* /*codes*/) {}

  template <int kBits, int kTokens>
  static HWY_INLINE void add(const Bytes* codes, const SignedBytes* inputs, int j,
                             LateSplit* sums) {
    Bytes code = codes[j];
    asm("" : "+v"(code.raw) : "v"(inputs->raw));  // or GCC splits them all first after all
    Bytes halves[16];
    halves[j] = hn::ShiftRight<4>(code);
    halves[8 + j] = hn::And(code, hn::Set(kBytes, 15));
    HWY_UNROLL(4)
    for (int t = 0; t < kTokens; ++t) PairSums::add<kBits, 1>(halves, inputs + t, j, sums + t);
  }
};

// Every `apart`th of the panels at once.
template <class Reader>
HWY_NOINLINE HWY_FLATTEN void stream(const Int8Product& p, Range panels, int apart) {
  using Chunk = Reader::Chunk;
  const Scheme scheme = p.scheme;
  const int count = ceil_div(panels.size(), apart);
  const int tokens = p.tokens;
  const int chunks = p.cols / kChunk;
  const std::size_t rest_offset = static_cast<std::size_t>(tokens) * chunks;
  Reader readers[kStreams];
  Vec sums[kStreams][kMostTokens];
  for (int s = 0; s < count; ++s) {
    readers[s].open(p, panels.begin + s * apart);
    std::fill_n(sums[s], tokens, splat(0));
  }
  for (int i = 0; i < chunks; ++i) {
    const Int8Chunk* input = p.input + i * tokens;
    for (int s = 0; s < count; ++s) {
      Chunk chunk;
      readers[s].next(scheme, i, chunk, ahead_bytes(kStreams));
      int t = 0;
      for (; t + 4 <= tokens; t += 4)
        Chunk::template add<1, 4>(&chunk, input + t, rest_offset, sums[s] + t);
      if (tokens - t == 3) Chunk::template add<1, 3>(&chunk, input + t, rest_offset, sums[s] + t);
      if (tokens - t == 2) Chunk::template add<1, 2>(&chunk, input + t, rest_offset, sums[s] + t);
      if (tokens - t == 1) Chunk::template add<1>(&chunk, input + t, rest_offset, sums[s] + t);
    }
  }
  for (int s = 0; s < count; ++s) {
    for (int t = 0; t < tokens; ++t) store_panel(p, panels.begin + s * apart, t, sums[s][t]);
  }
}

template <class Reader>
void multiply(const Int8Product& p, Range panels) {
  const int each = ceil_div(panels.size(), kStreams);
  for (int i = 0; i < each; ++i)
    stream<typename Reader::template With<LateSplit>>(p, {panels.begin + i, panels.end}, each);
}

}  // namespace pd::cpu::HWY_NAMESPACE::few
HWY_AFTER_NAMESPACE();
#endif

#endif
