#pragma once

// Sixteen queries on their way through a context, in the products that every card has.

#include "backends/cuda/kernels/softmax.cuh"

namespace pd::cuda {

constexpr int kRowPadding = 8;  // puts neighbouring keys in different banks of shared memory

// One warp's share: a slice of kDim / kSlices numbers of each head.
template <int kDim, int kSlices, int kWarps, int kKeys>
struct QueryTile : RunningSoftmax<kDim / kSlices> {
  static constexpr int kSlice = kDim / kSlices;
  using Keys = half[kKeys][kDim + kRowPadding];

  unsigned query[kSlice / 16][4];

  __device__ static int slice() { return threadIdx.x / 32 % kSlices * kSlice; }
  // Which of the block's queries.
  __device__ static int index(int r) {
    return threadIdx.x / 32 / kSlices * 16 + threadIdx.x % 32 / 4 + 8 * r;
  }

  // `pair_at(r, i)` gives numbers i and i + 1 of a query, in f16.
  template <class PairAt>
  __device__ void load(const PairAt& pair_at) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int s = 0; s < kSlice / 16; ++s)
        query[s][i] = pair_at(i % 2, slice() + s * 16 + i / 2 * 8 + 2 * (threadIdx.x % 4));
    }
  }

  // If `masked`, a query sees only the keys for which `sees(r, key)` holds.
  template <class Sees>
  __device__ void add(const Keys& keys, const Keys& values, float scale, bool masked,
                      const Sees& sees) {
    const int lane = threadIdx.x % 32;
    float scores[kKeys / 8][4] = {};
#pragma unroll
    for (int s = 0; s < kSlice / 16; ++s) {
#pragma unroll
      for (int j = 0; j < kKeys / 8; j += 2) {
        const uint4 k = load_matrices<false>(
            &keys[j * 8 + lane / 16 * 8 + lane % 8][slice() + s * 16 + lane / 8 % 2 * 8]);
        mma(scores[j], query[s][0], query[s][1], query[s][2], query[s][3], k.x, k.y);
        mma(scores[j + 1], query[s][0], query[s][1], query[s][2], query[s][3], k.z, k.w);
      }
    }
    add_up_slices<kSlices, kWarps, kKeys / 2>(
        [&](int i) -> float& { return scores[i / 4][i % 4]; });
    unsigned weights[kKeys / 16][4];
    this->weigh(scores, scale, masked, sees, weights);

#pragma unroll
    for (int j = 0; j < kKeys / 16; ++j) {
      const auto& [a0, a1, a2, a3] = weights[j];
#pragma unroll
      for (int n = 0; n < kSlice / 8; n += 2) {
        const uint4 v =
            load_matrices<true>(&values[j * 16 + lane % 16][slice() + n * 8 + lane / 16 * 8]);
        mma(this->sums[n], a0, a1, a2, a3, v.x, v.y);
        mma(this->sums[n + 1], a0, a1, a2, a3, v.z, v.w);
      }
    }
  }
};

}  // namespace pd::cuda
