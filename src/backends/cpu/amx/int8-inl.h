// Products of quantised weights on the matrix unit, equal to those of ../int8-inl.h in every bit.
// Included for AVX-512 only.
//
// Every chunk has its own scales. So the unit multiplies one chunk of two panels by one tile of
// tokens, while vector code scales and sums the results of the tile before. Loads into the unit are
// slow on a core that is shared, so the weights stay in it for several tiles.

#pragma once

#include <algorithm>
#include <bit>

#include "backends/cpu/amx/tiles.h"
#include "backends/cpu/int8-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pd::cpu::HWY_NAMESPACE::amx {

constexpr int kPanels = 2;
constexpr int kGroupTokens = 96;  // whose sums stay in the first cache
constexpr int kQuarterTokens = kInt8Tile / 4;

using Results = Ints[kPanels][kInt8Tile];

// One chunk of the panels, times one tile of tokens. A short tile is filled up with whatever lies
// behind it, and those sums are dropped.
template <class Chunk>
struct Piece {
  const Chunk* chunks;  // [kPanels]
  const Int8Chunk* input;
  int tokens;
  Vec* sums;  // [tokens][kPanels]
  Results* results;
};

// Starts a quarter of a piece: one panel by 16 tokens. Each quarter stores the one before it, so a
// piece's last results are stored as the next piece begins.
template <int kQuarter, class Chunk>
HWY_INLINE void start_quarter(const AmxTiles& tiles, const Piece<Chunk>& piece,
                              const Piece<Chunk>& before) {
  constexpr int kToken = kQuarter / 2 * kAmxRows;
  constexpr int kLast = (kQuarter + 3) % 4;
  if constexpr (kQuarter % 2 == 0) {
    tiles.load<4 + kQuarter / 2>(piece.input[kToken < piece.tokens ? kToken : 0].values,
                                 sizeof(Int8Chunk));
  }
  tiles.multiply_bytes<kQuarter, 4 + kQuarter / 2, 6 + kQuarter % 2>();
  Results& results = *(kQuarter == 0 ? before : piece).results;
  tiles.store<kLast>(&results[kLast % 2][kLast / 2 * kAmxRows], sizeof(Ints));
}

// Adds the results of kQuarterTokens tokens, from `first`, to their sums.
template <class Chunk>
HWY_INLINE void add_results(const Piece<Chunk>& piece, int first, std::size_t rest_offset) {
  const Int8Chunk* input = piece.input + first;
  Vec* sums = piece.sums + first * kPanels;
  const typename Chunk::Factors factors[] = {piece.chunks[0].factors, piece.chunks[1].factors};
  std::int32_t signs = 0;
#pragma GCC unroll 8
  for (int t = 0; t < kQuarterTokens; ++t) {
    __builtin_prefetch(input + t + 2 * kInt8Tile);
    signs |= std::bit_cast<std::int32_t>(input[t].scale);
    Vec added[kPanels];
    HWY_UNROLL(2)
    for (int s = 0; s < kPanels; ++s) {
      const Ints biased =
          hn::Add((*piece.results)[s][first + t], hn::Set(kInts, Chunk::start(input[t], 0)));
      // Beside the unit, floats get half their usual rate. So one operation both takes the bias off
      // and applies the step, which has so few bits that its product with the bias is exact.
      const Vec step = factors[s].steps[0];
      const Vec stepped =
          hn::MulSub(hn::BitCast(kFloats, biased), step, hn::Mul(step, splat(QuadSums::kBias)));
      added[s] = factors[s].add(stepped, input[t], sums[t * kPanels + s]);
    }
    HWY_UNROLL(2)
    for (int s = 0; s < kPanels; ++s) sums[t * kPanels + s] = added[s];
  }
  for (int t = 0; signs < 0 && t < std::min(kQuarterTokens, piece.tokens - first); ++t) {
    if (!input[t].has_rest()) continue;
    Chunk::template add_part<kPanels>(piece.chunks, input + t + rest_offset, sums + t * kPanels);
  }
}

// Starts `next` on the unit, and meanwhile adds the results of `done` to its sums.
template <class Chunk>
HWY_INLINE void overlap(const AmxTiles& tiles, const Piece<Chunk>& next, const Piece<Chunk>& done,
                        std::size_t rest_offset) {
  for (int quarter = 0; quarter < 4; ++quarter) {
    if (quarter == 0) start_quarter<0>(tiles, next, done);
    if (quarter == 1) start_quarter<1>(tiles, next, done);
    if (quarter == 2) start_quarter<2>(tiles, next, done);
    if (quarter == 3) start_quarter<3>(tiles, next, done);
    if (quarter * kQuarterTokens < done.tokens)
      add_results(done, quarter * kQuarterTokens, rest_offset);
  }
}

// Up to kGroupTokens tokens, times panel `first` and the next if there is one.
template <class Reader>
HWY_NOINLINE HWY_FLATTEN void multiply_group(const AmxTiles& tiles, const Int8Product& p, int first,
                                             Range tokens) {
  using Chunk = Reader::Chunk;
  const Scheme scheme = p.scheme;
  const int chunks = p.cols / kChunk;
  const std::size_t rest_offset = p.tokens * static_cast<std::size_t>(chunks);
  const int panels = (first + 1) * kLanes < p.rows.end ? 2 : 1;
  Reader readers[kPanels];
  readers[0].open(p, first);
  readers[1].open(p, first + panels - 1);
  Vec sums[kGroupTokens * kPanels];
  std::fill_n(sums, round_up(tokens.size(), kQuarterTokens) * kPanels, splat(0));
  Chunk unpacked[4][kPanels];  // a ring: being summed, being multiplied, and next
  const auto unpack = [&](int chunk) HWY_ATTR {
    HWY_UNROLL(2)
    for (int s = 0; s < kPanels; ++s) {
      readers[s].next(scheme, chunk, unpacked[chunk % 4][s], ahead_bytes(kStreams));
    }
  };
  Results results[2];

  unpack(0);
  Piece<Chunk> done = {unpacked[0], p.input, 0, sums, &results[0]};  // of no tokens
  for (int chunk = 0; chunk < chunks; ++chunk) {
    tiles.load<6>(unpacked[chunk % 4][0].codes, sizeof(Bytes));
    tiles.load<7>(unpacked[chunk % 4][1].codes, sizeof(Bytes));
    if (chunk + 1 < chunks) unpack(chunk + 1);
    for (int t = tokens.begin + chunk; t < tokens.end; t += chunks) {  // where the sums will go
      const float* out = p.out + t * p.out_stride + first * kLanes;
      for (int s = 0; s < panels; ++s) prefetch_for_later(out + s * kLanes);
    }
    for (int token = tokens.begin; token < tokens.end; token += kInt8Tile) {
      const int count = std::min(kInt8Tile, tokens.end - token);
      const Piece<Chunk> next = {
          unpacked[chunk % 4], p.input + static_cast<std::size_t>(token) * chunks + chunk * count,
          count, sums + (token - tokens.begin) * kPanels, &results[done.results == &results[0]]};
      overlap(tiles, next, done, rest_offset);
      done = next;
    }
  }
  Piece<Chunk> again = done;  // only to push the last results out
  again.results = &results[done.results == &results[0]];
  overlap(tiles, again, done, rest_offset);

  for (int t = 0; t < tokens.size(); ++t) {
    for (int s = 0; s < panels; ++s) {
      store_panel(p, first + s, tokens.begin + t, sums[t * kPanels + s]);
    }
  }
}

template <class Reader>
void multiply_groups(const Int8Product& p) {
  const AmxTiles tiles(kChunk);
  const int step = round_up(ceil_div(p.tokens, ceil_div(p.tokens, kGroupTokens)), kInt8Tile);
  for (int token = 0; token < p.tokens; token += step) {
    for (int row = p.rows.begin; row < p.rows.end; row += kPanels * kLanes) {
      multiply_group<Reader>(tiles, p, row / kLanes, {token, std::min(token + step, p.tokens)});
    }
  }
}

inline void multiply_int8(const Int8Product& p) {
  if (!p.scheme.whole()) return HWY_NAMESPACE::multiply_int8<QuadSums>(p);
  with_reader<QuadSums>(p.scheme, [&]<class Reader>(std::type_identity<Reader>) {
    // The unit gains nothing on half chunks, and f32 steps have too many bits for add_results.
    if constexpr (Reader::Chunk::kHalves == 1) {
      if (p.scheme.scale_type != DType::kF32) return multiply_groups<Reader>(p);
    }
    multiply_as<Reader>(p);
  });
}

}  // namespace pd::cpu::HWY_NAMESPACE::amx
HWY_AFTER_NAMESPACE();
