#pragma once

#include "backends/cuda/kernels/products.h"

// How packed_product shares out its work. A tile is some strips times one group of visits.
namespace pd::cuda {

// Those that multiply, a strip each. Only a card with warpgroups has tall tiles.
inline constexpr int kTileWarps = 8;
inline constexpr int kTallTileWarps = 16;
inline constexpr int kMostSlots = 8;

// A narrow tile has so little to do for a span that it is worth waiting for several at once.
constexpr int spans_per_slot(int tokens, bool warpgroups) {
  return warpgroups && tokens == kFewVisits ? kPatchSpans : 1;
}

struct TilePlan {
  int warps = 0;
  int tokens = 0;      // that a tile has room for: kFewVisits or kManyVisits
  int group_size = 0;  // no more than that
  int groups = 0;
  int row_tiles = 0;

  // Blocks take jobs in turn. The first tiles are a job each. Those that would leave most blocks
  // idle at the end are cut into `splits` runs of columns.
  int blocks = 0;
  int jobs = 0;
  int whole_tiles = 0;
  int splits = 1;

  // In shared memory: a patch of each of a tile's strips, and spans of each of its tokens.
  int patch_slots = 0;
  int span_slots = 0;
  int shared_bytes = 0;
  PatchLayout layout;
  bool bulk = false;
};

TilePlan plan_tiles(const Gpu& gpu, const Product& args);

}  // namespace pd::cuda
