#pragma once

#include "backends/cuda/kernels/kernels.h"

// How packed_matvec shares out its work.
namespace pd::cuda {

inline constexpr int kMostWarpSlots = 8;

// Several tokens need more registers.
constexpr int most_warps_for(int tokens) { return tokens == 1 ? 16 : 12; }

struct MatvecPlan {
  // A part's blocks take its strips in turn.
  struct Part {
    DeviceMatrix weight;
    PatchLayout layout;
    int first_block = INT_MAX;
    int blocks = 0;
    int strips = 0;  // the most for a block
    int slots = 0;   // patches in shared memory, for each warp
  };

  // The start of each of the first strips of Matvec::next.
  struct Ahead {
    const std::byte* data = nullptr;
    std::size_t expert_bytes = 0;
    int strip_bytes = 0;
    int pieces = 0;  // of all those strips
    int strip_pieces = 1;
    int piece_bytes = 0;
    int lag = tune("M_LAG", 0);
    int policy = tune("M_POLICY", 0);
  };

  Part parts[kMostParts];
  Ahead ahead;
  int tokens = 1;  // for a block: 1 or kFewTokens
  int warps = 0;
  int blocks = 0;
  int shared_bytes = 0;
  bool bulk = false;
  int early = tune("M_EARLY", 8);
  unsigned long long* trace = nullptr;
};

MatvecPlan plan_matvec(const Gpu& gpu, std::span<const DeviceMatrix> parts, const Matvec& args);

}  // namespace pd::cuda
