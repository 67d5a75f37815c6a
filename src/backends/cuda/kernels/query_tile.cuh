#pragma once

// Sixteen queries on their way through a context, with a running softmax.

#include "backends/cuda/kernels/attention.cuh"

namespace pd::cuda {

constexpr int kRowPadding = 8;  // puts neighbouring keys in different banks of shared memory

// Four 8 x 8 matrices; lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed>
__device__ uint4 load_matrices(const half* row) {
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(row));
  uint4 m;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address)
                 : "memory");
  }
  return m;
}

// One warp's share: a slice of kDim / kSlices numbers of each head. Lane (g, t) works for queries g
// and g + 8, which are r = 0 and r = 1 below.
template <int kDim, int kSlices, int kWarps, int kKeys>
struct QueryTile {
  static constexpr int kSlice = kDim / kSlices;
  using Keys = half[kKeys][kDim + kRowPadding];

  unsigned query[kSlice / 16][4];
  float sums[kSlice / 8][4] = {};
  float largest[2] = {kNoScore, kNoScore};
  float total[2] = {};  // the lane's part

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
    if (masked) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int j = 0; j < kKeys / 8; ++j) {
          if (!sees(i / 2, j * 8 + lane % 4 * 2 + i % 2)) scores[j][i] = -INFINITY;
        }
      }
    }

    unsigned weights[kKeys / 8][2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float peak = -INFINITY;
#pragma unroll
      for (const auto& score : scores) peak = fmaxf(peak, fmaxf(score[2 * r], score[2 * r + 1]));
      peak = fmaxf(row_max(peak) * scale, largest[r]);
      const float shrink = exp2f(largest[r] - peak);
      largest[r] = peak;
      total[r] *= shrink;
#pragma unroll
      for (auto& sum : sums) {
        sum[2 * r] *= shrink;
        sum[2 * r + 1] *= shrink;
      }
#pragma unroll
      for (int j = 0; j < kKeys / 8; ++j) {
        const float low = exp2f(scores[j][2 * r] * scale - peak);
        const float high = exp2f(scores[j][2 * r + 1] * scale - peak);
        total[r] += low + high;
        weights[j][r] = pack_pair(low, high);
      }
    }

#pragma unroll
    for (int j = 0; j < kKeys / 8; j += 2) {
#pragma unroll
      for (int n = 0; n < kSlice / 8; n += 2) {
        const uint4 v =
            load_matrices<true>(&values[j * 8 + lane % 16][slice() + n * 8 + lane / 16 * 8]);
        mma(sums[n], weights[j][0], weights[j][1], weights[j + 1][0], weights[j + 1][1], v.x, v.y);
        mma(sums[n + 1], weights[j][0], weights[j][1], weights[j + 1][0], weights[j + 1][1], v.z,
            v.w);
      }
    }
  }

  // Calls use(i, sum i, sum i + 1) for the lane's share of a query's first `count` sums.
  template <class Use>
  __device__ void each_pair(int r, int count, const Use& use) {
#pragma unroll
    for (int n = 0; n < kSlice / 8; ++n) {
      const int i = slice() + n * 8 + 2 * (threadIdx.x % 4);
      if (i < count) use(i, sums[n][2 * r], sums[n][2 * r + 1]);
    }
  }
};

}  // namespace pd::cuda
