#pragma once

#include "backends/cuda/kernels/kernels.h"

// How packed_matvec shares out its work.
namespace pd::cuda {

inline constexpr int kMatvecWarps = 16;
inline constexpr int kMostWarpSlots = 6;

// A lane looks after each patch of its warp.
static_assert(kMostMatvecCols <= 32 * kMatvecWarps * kPatchCols);

struct MatvecPlan {
  struct Part {
    int strips = 0;   // for each block
    int across = 0;   // the patches of a strip
    int patches = 0;  // for each block
    int slots = 0;    // patches in shared memory, for each warp
    PatchLayout layout;
    DeviceMatrix weight;
  };

  int first_block[kMostParts] = {};
  int tokens = 1;  // for a block: 1, or whole quads
  int blocks = 0;
  int shared_bytes = 0;
  bool bulk = false;
  Part parts[kMostParts];
};

MatvecPlan plan_matvec(const Gpu& gpu, std::span<const DeviceMatrix> weights, const Matvec& args);

}  // namespace pd::cuda
