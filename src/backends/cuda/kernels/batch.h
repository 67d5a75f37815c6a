#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>

#include "backends/cuda/kernels/matrix.h"
#include "device/kv_q8.h"
#include "device/retention.h"
#include "device/sampling.h"

// What the host tells the kernels. All that changes from step to step is in a Batch in device
// memory, so that one captured graph serves every step of the same size.
namespace pd::cuda {

inline constexpr int kTileTokens = 64;  // queries in one block of prefill attention
inline constexpr int kBlockHeads = 8;   // query heads in one block of decode attention
inline constexpr int kRunRows = 8;      // a token and the guesses after it

// A page's rows of `pitch` numbers in q8: all their codes, and then all their scales.
constexpr int coded_bytes(int pitch) { return kPageTokens * q8::bytes_for(pitch); }

// A layer's part of a page is [kv_head][keys, values][kPageTokens][padded_dim], padded with zeros.
struct Heads {
  int heads = 0;
  int kv_heads = 0;
  int dim = 0;
  bool coded = false;  // q8 instead of f16

  static constexpr int kMaxDim = 512;
  constexpr int padded_dim() const {
    return dim <= 64 ? 64 : dim <= 128 ? 128 : dim <= 256 ? 256 : 512;
  }
  constexpr int group() const { return heads / kv_heads; }
  constexpr int head_blocks() const { return kv_heads * ceil_div(group(), kBlockHeads); }
  // How many rows of a run fit into the 16 queries of one block.
  constexpr int block_rows() const {
    return std::min(2 * kBlockHeads / std::min(group(), +kBlockHeads), +kRunRows);
  }
  constexpr int q_width() const { return round_up(heads * dim, kPad); }
  constexpr std::size_t part_bytes() const {
    return coded ? std::size_t{2} * kv_heads * coded_bytes(padded_dim())
                 : 2 * keys_offset(kv_heads);
  }
  // In f16 numbers, from the start of the layer's part. The values follow the keys.
  constexpr std::size_t keys_offset(int kv_head) const {
    return static_cast<std::size_t>(kv_head) * 2 * kPageTokens * padded_dim();
  }
};

// Where a layer's KV is. Layers whose windows differ have pages of their own, in groups.
struct KvPlace {
  int group = 0;
  int groups = 1;
  std::size_t offset = 0;  // within a page, in pairs of bytes
};

struct Row {
  Token token = 0;
  int position = 0;
  const Token* fed_from = nullptr;    // if set, the lookup fetches `token` from here
  std::byte* const* pages = nullptr;  // [pages][groups]
  float* const* states = nullptr;     // [layers]; in a run, each row leaves its own
};

// Consecutive rows of one sequence.
struct Tile {
  int row = 0;
  int count = 0;
  int run = 0;  // in the sequence's first tile, how many rows all of them have
};

struct Output {
  int row = 0;
  Sampling sampling;
  const Token* seen = nullptr;  // the sequence before this row, if there is a penalty
  const LogitBias* biases = nullptr;
  int bias_count = 0;
  const std::uint32_t* allowed = nullptr;  // as in LogitEdits; null for all
  Token* keep = nullptr;                   // on the device, for the next step; may be null
  Token* token = nullptr;                  // on the host
  float* logits = nullptr;                 // on the host; may be null
};

// Single rows come first, and need no tile. They are in runs: a sequence's one token, and any
// guesses after it.
// A second Batch follows a step's own. Its rows are the first one's outputs, all counted as alone.
struct Batch {
  int row_count = 0;
  int single_count = 0;
  int tile_count = 0;
  int output_count = 0;
  Row* rows = nullptr;
  const Tile* tiles = nullptr;
  const Output* outputs = nullptr;
  int longest_single = 0;  // in positions
  int longest_in_tiles = 0;
  int run_count = 0;
  int longest_run = 1;  // in rows
  const Tile* runs = nullptr;
  const float* given = nullptr;  // [rows][hidden], from Item::hidden
};

// The grid for a Batch's single rows.
struct Runs {
  int count = 0;
  int longest = 1;

  auto operator<=>(const Runs&) const = default;
};

}  // namespace pd::cuda
