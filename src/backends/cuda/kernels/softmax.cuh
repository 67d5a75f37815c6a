#pragma once

// The running softmax of sixteen queries. Lane (g, t) works for queries g and g + 8, which are r =
// 0 and r = 1 below.

#include "backends/cuda/kernels/attention.cuh"

namespace pd::cuda {

// kWidth is how many numbers of each value the warp sums.
template <int kWidth>
struct RunningSoftmax {
  float sums[kWidth / 8][4] = {};
  float largest[2] = {kNoScore, kNoScore};  // near enough
  float total[2] = {};                      // the lane's part

  // Turns scores into the `a` of mma for each 16 keys, and leaves it to the caller to add their
  // values to `sums`. If `masked`, a query sees only the keys for which `sees(r, key)` holds.
  template <int kBlocks, class Sees>
  __device__ void weigh(float (&scores)[kBlocks][4], float scale, bool masked, const Sees& sees,
                        unsigned (&weights)[kBlocks / 2][4]) {
    if (masked) {
#pragma unroll
      for (int i = 0; i < 4 * kBlocks; ++i) {
        if (!sees(i % 4 / 2, i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2))
          scores[i / 4][i % 4] = -INFINITY;
      }
    }
    float peak[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const float* two = &scores[i / 2][i % 2 * 2];
      peak[i % 2] = fmaxf(peak[i % 2], fmaxf(two[0], two[1]));
    }
    // Weights may exceed 1 by a few bits, so the sums rarely have to shrink.
    constexpr float kHeadroom = 6;
    const auto outgrown = [&](int r) { return peak[r] * scale > largest[r] + kHeadroom; };
    if (__any_sync(kAllLanes, outgrown(0) || outgrown(1))) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        peak[r] = row_max(peak[r]);
        const float now = outgrown(r) ? peak[r] * scale : largest[r];
        const float shrink = exp2f(largest[r] - now);
        largest[r] = now;
        total[r] *= shrink;
#pragma unroll
        for (auto& sum : sums) {
          sum[2 * r] *= shrink;
          sum[2 * r + 1] *= shrink;
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const float low = exp2f(scores[i / 2][i % 2 * 2] * scale - largest[i % 2]);
      const float high = exp2f(scores[i / 2][i % 2 * 2 + 1] * scale - largest[i % 2]);
      total[i % 2] += low + high;
      weights[i / 4][i % 4] = pack_pair(low, high);
    }
  }

  // Calls use(i, sum i, sum i + 1) for the lane's share of a query's sums, which are numbers
  // `first` on of a head of `count`.
  template <class Use>
  __device__ void each_pair(int r, int first, int count, const Use& use) {
#pragma unroll
    for (int n = 0; n < kWidth / 8; ++n) {
      const int i = first + n * 8 + 2 * (threadIdx.x % 4);
      if (i < count) use(i, sums[n][2 * r], sums[n][2 * r + 1]);
    }
  }

  // Stores the result of query r, if it is `real`, in that row of the step.
  __device__ void finish(const Attention& args, int r, bool real, std::size_t row, int head,
                         int first) {
    const Heads& shape = args.heads;
    const float share = share_of(args, head, largest[r], row_sum(total[r]));
    if (!real) return;
    if (args.gates_at >= 0) {
      // With no branch between them, the loads are in flight together.
      each_pair(r, first, INT_MAX, [&](int i, float& low, float& high) {
        apply_gates(args, row, head * shape.dim + min(i, shape.dim - 2), low, high);
      });
    }
    with_type(args.out_type, [&]<class T>(T) {
      T* out = static_cast<T*>(args.out) + row * shape.q_width() + head * shape.dim;
      each_pair(r, first, shape.dim, [&](int i, float low, float high) {
        store_pair(out + i, low * share, high * share);
      });
    });
  }
};

// Which keys a tile's queries see.
struct TileView {
  int first_position;
  int end;
  int window;

  __device__ int first_key() const { return first_visible(first_position, window); }
  __device__ bool hides_any(int base, int keys) const {
    return base + keys > first_position + 1 || base < first_visible(end - 1, window);
  }
  __device__ bool sees(int query, int key) const {
    return key <= first_position + query && key >= first_visible(first_position + query, window);
  }
};

}  // namespace pd::cuda
