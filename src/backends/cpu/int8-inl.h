// Products of quantised weights, in panels, with 8-bit inputs. Included once for each instruction
// set. A token's result is the same whichever kernel, and whatever batch, it goes through.

#if defined(PD_CPU_INT8_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PD_CPU_INT8_INL_H
#undef PD_CPU_INT8_INL_H
#else
#define PD_CPU_INT8_INL_H
#endif

#include <algorithm>

#include "backends/cpu/codebook-inl.h"
#include "backends/cpu/few-inl.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/mirror-inl.h"
#include "backends/cpu/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pd::cpu::HWY_NAMESPACE {

// Four streams fit the registers; eight do better as a loop.
constexpr int kUnrolledStreams = kMostStreams > kStreams ? 1 : kStreams;

// One token is bound by memory, and one core cannot fill the bus from a single address: this reads
// every `apart`th of the panels at once.
template <class Reader>
HWY_INLINE void stream_panels(const Int8Product& p, Range panels, int apart, int ahead) {
  const Scheme scheme = p.scheme;
  const int count = ceil_div(panels.size(), apart);
  const int chunks = p.cols / kChunk;
  Reader readers[kMostStreams];
  Vec sums[kMostStreams];
  for (int s = 0; s < count; ++s) {
    readers[s].open(p, panels.begin + s * apart);
    sums[s] = splat(0);
  }
  for (int i = 0; i < chunks; ++i) {
#pragma GCC unroll kUnrolledStreams
    for (int s = 0; s < kMostStreams; ++s) {
      if (s == count) break;
      typename Reader::Chunk chunk;
      readers[s].next(scheme, i, chunk, ahead);
      Reader::Chunk::template add<1>(&chunk, p.input + i, chunks, &sums[s]);
    }
  }
  for (int s = 0; s < count; ++s) store_panel(p, panels.begin + s * apart, 0, sums[s]);
}

// Many tokens are bound by arithmetic: a chunk of kCount panels is unpacked once for a whole tile
// of them, and each input, once loaded, serves all those panels.
template <class Reader, int kCount>
HWY_INLINE void multiply_panels(const Int8Product& p, int first, Range tokens) {
  constexpr int kTokens = Reader::Chunk::kTokensTogether;
  const Scheme scheme = p.scheme;
  const std::size_t rest_offset = p.tokens * static_cast<std::size_t>(p.cols / kChunk);
  const int count = tokens.size();
  Vec sums[kInt8Tile * kCount];
  Reader readers[kCount];
  HWY_UNROLL(2)
  for (int s = 0; s < kCount; ++s) {
    readers[s].open(p, first + s);
    for (int t = 0; t < count; ++t) sums[t * kCount + s] = splat(0);
  }
  const Int8Chunk* input = p.input + static_cast<std::size_t>(tokens.begin) * (p.cols / kChunk);
  for (int i = 0; i < p.cols / kChunk; ++i) {
    typename Reader::Chunk chunks[kCount];
    HWY_UNROLL(2)
    for (int s = 0; s < kCount; ++s) readers[s].next(scheme, i, chunks[s], ahead_bytes(kStreams));
    int t = 0;
    for (; t + kTokens <= count; t += kTokens, input += kTokens)
      Reader::Chunk::template add<kCount, kTokens>(chunks, input, rest_offset, sums + t * kCount);
    for (; kTokens > 1 && t < count; ++t)
      Reader::Chunk::template add<kCount>(chunks, input++, rest_offset, sums + t * kCount);
  }
  for (int t = 0; t < count; ++t) {
    for (int s = 0; s < kCount; ++s)
      store_panel(p, first + s, tokens.begin + t, sums[t * kCount + s]);
  }
}

template <class Reader>
HWY_NOINLINE HWY_FLATTEN void multiply_tiles(const Int8Product& p, Range panels) {
  constexpr int kTogether = Reader::Chunk::kPanelsTogether;
  for (int token = 0; token < p.tokens; token += kInt8Tile) {
    const Range tile = {token, std::min(token + kInt8Tile, p.tokens)};
    int panel = panels.begin;
    for (; panel + kTogether <= panels.end; panel += kTogether) {
      multiply_panels<Reader, kTogether>(p, panel, tile);
    }
    if (kTogether > 1 && panel < panels.end) multiply_panels<Reader, 1>(p, panel, tile);
  }
}

template <class Reader>
HWY_NOINLINE HWY_FLATTEN void multiply_as(const Int8Product& p) {
  Range panels = {p.rows.begin / kLanes, ceil_div(p.rows.end, kLanes)};
  if (p.tokens == 1) {
    const int each = ceil_div(panels.size(), streams());
    const int ahead = ahead_bytes(streams());
    for (int at = 0; at < ahead; at += 64) {
      for (int panel = panels.begin; panel < panels.end; panel += each) {
        prefetch(p.panels + panel * p.panel_bytes + at);
      }
    }
    for (int i = 0; i < each; ++i)
      stream_panels<typename Reader::ForOneToken>(p, {panels.begin + i, panels.end}, each, ahead);
    return;
  }
#if HWY_TARGET == HWY_AVX2
  if constexpr (Reader::Chunk::kSplit) {
    if (p.tokens <= few::kMostTokens) return few::multiply<Reader>(p, panels);
    panels = mirror::multiply<Reader>(p, panels);
  }
#endif
  multiply_tiles<Reader>(p, panels);
}

template <class Sums>
void multiply_int8(const Int8Product& p) {
  const auto multiply = [&]<class Reader>(std::type_identity<Reader>) { multiply_as<Reader>(p); };
  if (p.scheme.whole()) return with_reader<Sums>(p.scheme, multiply);
  if (p.scheme.code_type == CodeType::kFp8) return multiply_as<Fp8Reader>(p);
  with_table_reader<Sums>(p.scheme, multiply);
}

}  // namespace pd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
