#pragma once

// What the two attention kernels share.

#include "backends/cuda/kernels/common.cuh"

namespace pd::cuda {

// Where a running maximum starts. Finite, so that a row with nothing visible yet gives no NaN.
constexpr float kNoScore = -1e30F;

// Scores are kept in base 2.
__device__ inline float score_scale(int head_dim) { return 1.442695041F * rsqrtf(head_dim); }

__device__ inline int first_visible(int position, int window) {
  return window > 0 ? max(position - window + 1, 0) : 0;
}

// The key at `position`; its value is kPageTokens * padded_dim further on.
__device__ inline half* key_at(const Attention& args, const Row& row, int kv_head, int position) {
  return reinterpret_cast<half*>(row.pages[position / kPageTokens]) +
         args.heads.keys_offset(args.layer, kv_head) +
         position % kPageTokens * args.heads.padded_dim();
}

// Takes one head of one row from the raw projection to f16, with a whole warp. Heads are numbered
// through the queries, the keys and the values. Construction reads only what is fixed for the step.
template <int kDim>
class HeadFinisher {
 public:
  static constexpr int kPairs = kDim / 64;
  struct Raw {
    float at[kPairs][2];
  };

  __device__ HeadFinisher(const Attention& args, int row, int head)
      : raw_(args.qkv + std::size_t{1} * row * args.heads.qkv_width() + head * args.heads.dim),
        half_(args.heads.dim / 2),
        eps_(args.eps) {
    const bool is_value = head >= args.heads.heads + args.heads.kv_heads;
    const float* norm = is_value ? nullptr : head < args.heads.heads ? args.q_norm : args.k_norm;
    normed_ = norm != nullptr;
#pragma unroll
    for (int p = 0; p < kPairs; ++p) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int i = min(pair(p), half_ - 1) + side * half_;
        bias_[p][side] = args.bias ? args.bias[head * args.heads.dim + i] : 0;
        gain_[p][side] = norm ? norm[i] : 1;
        turn_[p][side] = is_value ? 1 - side : args.angles[row * args.heads.dim + i];
      }
    }
  }

  // Separate from write, so that a warp can have several heads on their way.
  __device__ Raw read() const {
    Raw raw;
#pragma unroll
    for (int p = 0; p < kPairs; ++p) {
#pragma unroll
      for (int side = 0; side < 2; ++side)
        raw.at[p][side] = raw_[min(pair(p), half_ - 1) + side * half_];
    }
    return raw;
  }

  // Writes kDim numbers, the padding included.
  __device__ void write(const Raw& raw, half* out) const {
    float x[kPairs][2];
    float squares = 0;
#pragma unroll
    for (int p = 0; p < kPairs; ++p) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        x[p][side] = pair(p) < half_ ? raw.at[p][side] + bias_[p][side] : 0;
        squares += x[p][side] * x[p][side];
      }
    }
    const float scale = normed_ ? rsqrtf(warp_sum(squares) / (2 * half_) + eps_) : 1;
#pragma unroll
    for (int p = 0; p < kPairs; ++p) {
      const float a = x[p][0] * scale * gain_[p][0];
      const float b = x[p][1] * scale * gain_[p][1];
      const bool real = pair(p) < half_;
      out[real ? pair(p) : 2 * pair(p)] = narrow(a * turn_[p][0] - b * turn_[p][1]);
      out[real ? pair(p) + half_ : 2 * pair(p) + 1] = narrow(b * turn_[p][0] + a * turn_[p][1]);
    }
  }

 private:
  __device__ static int pair(int p) { return p * 32 + threadIdx.x % 32; }
  // An overflow becomes NaN, which reaches the logits; an infinite key might just be ignored.
  __device__ static half narrow(float value) { return fabsf(value) < 65520 ? value : NAN; }

  const float* raw_;
  int half_;
  float eps_;
  bool normed_;
  float bias_[kPairs][2];
  float gain_[kPairs][2];
  float turn_[kPairs][2];  // cosine and sine
};

}  // namespace pd::cuda
