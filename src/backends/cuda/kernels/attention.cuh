#pragma once

// What the attention kernels share.

#include "backends/cuda/kernels/coded_kv.cuh"

namespace pd::cuda {

// Where a running maximum starts. Finite, so that a row with nothing visible yet gives no NaN.
constexpr float kNoScore = -1e30F;

// Scores are kept in base 2.
constexpr float kLog2E = 1.442695041F;

// Calls `use` with the padded head size, as a constant.
template <class Use>
void with_padded_dim(const Heads& heads, const Use& use) {
  if (heads.padded_dim() == 64) use(std::integral_constant<int, 64>());
  if (heads.padded_dim() == 128) use(std::integral_constant<int, 128>());
  if (heads.padded_dim() == 256) use(std::integral_constant<int, 256>());
  if (heads.padded_dim() == 512) use(std::integral_constant<int, 512>());
}

__device__ inline int first_visible(int position, int window) {
  return window > 0 ? max(position - window + 1, 0) : 0;
}

// The layer's part of the page that has `position`.
__device__ inline half* page_part(const KvPlace& place, const Row& row, int position) {
  return reinterpret_cast<half*>(row.pages[position / kPageTokens * place.groups + place.group]) +
         place.offset;
}

// The key at `position`; its value is kPageTokens * padded_dim further on.
__device__ inline half* key_at(const Attention& args, const Row& row, int kv_head, int position) {
  return page_part(args.place, row, position) + args.heads.keys_offset(kv_head) +
         position % kPageTokens * args.heads.padded_dim();
}

// The same in q8, where CodedRows::values leads to the value.
template <int kDim>
__device__ CodedRows coded_key_at(const Attention& args, const Row& row, int kv_head,
                                  int position) {
  return CodedRows::at(page_part(args.place, row, position), 2 * kv_head, kDim, position);
}

// An overflow becomes NaN, which reaches the logits; an infinite key might just be ignored.
__device__ inline half to_checked_half(float value) { return fabsf(value) < 65520 ? value : NAN; }

// A head too wide for one warp's registers is cut into slices, for a team of kSlices adjacent
// warps. Each has its slice's part of the scores, and they all leave with the same whole. The
// whole block calls it.
template <int kSlices, int kWarps, int kCount, class Score>
__device__ void add_up_slices(const Score& score) {
  if constexpr (kSlices > 1) {
    __shared__ float parts[kWarps][kCount][32];
    const int warp = threadIdx.x / 32;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kCount; ++i) parts[warp][i][lane] = score(i);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      score(i) = 0;
#pragma unroll
      for (int s = 0; s < kSlices; ++s) score(i) += parts[warp / kSlices * kSlices + s][i][lane];
    }
    __syncthreads();
  }
}

// Two adjacent numbers of one head, joined over partial results.
struct Joined {
  float2 sums = {0, 0};
  float largest = kNoScore;
  float total = 0;

  // `read(part, i)` gives numbers i and i + 1 of that partial result.
  template <int kDim, class Read>
  __device__ static Joined of(int parts, int i, const Read& read) {
    Joined joined;
    constexpr int kAtOnce = 8;  // loads in flight
    for (int first = 0; first < parts; first += kAtOnce) {
      float2 stats[kAtOnce];
      float2 values[kAtOnce];
      float peak = joined.largest;
#pragma unroll
      for (int p = 0; p < kAtOnce; ++p) {
        stats[p] = first + p < parts ? read(first + p, kDim) : float2{kNoScore, 0};
        values[p] = first + p < parts ? read(first + p, i) : float2{0, 0};
        peak = fmaxf(peak, stats[p].x);
      }
      const float shrink = exp2f(joined.largest - peak);
      joined = {{joined.sums.x * shrink, joined.sums.y * shrink}, peak, joined.total * shrink};
#pragma unroll
      for (int p = 0; p < kAtOnce; ++p) {
        const float weight = exp2f(stats[p].x - peak);
        joined.sums.x += weight * values[p].x;
        joined.sums.y += weight * values[p].y;
        joined.total += weight * stats[p].y;
      }
    }
    return joined;
  }
};

// What a head's weighted sums are multiplied by, given its largest score and its total weight.
__device__ inline float share_of(const Attention& args, int head, float largest, float total) {
  return __fdividef(1, args.sinks ? total + exp2f(args.sinks[head] * kLog2E - largest) : total);
}

// Applies the gates of columns `col` and `col + 1` of a row's result.
__device__ inline void apply_gates(const Attention& args, std::size_t row, int col, float& low,
                                   float& high) {
  const float* gates = args.projected + row * args.width + args.gates_at + col;
  low *= sigmoid(gates[0]);
  high *= sigmoid(gates[1]);
}

// Layers of other shapes may have left anything there. One thread calls it.
__device__ inline void clear_padding(const Attention& args, std::size_t row) {
#pragma unroll 1
  for (int col = args.heads.heads * args.heads.dim; col < args.heads.q_width(); col += 2)
    store_pair(args.out_type, args.out, row * args.heads.q_width() + col, 0, 0);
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

  HeadFinisher() = default;
  __device__ HeadFinisher(const Attention& args, int row, int position, int head)
      : dim_(args.heads.dim), turned_(args.pairs), eps_(args.eps) {
    const int value = head - args.heads.heads - args.heads.kv_heads;
    const bool is_query = head < args.heads.heads;
    const float* norm = value >= 0 ? nullptr : is_query ? args.q_norm : args.k_norm;
    raw_ = args.projected + std::size_t{1} * row * args.width +
           (value >= 0 ? args.values_at + value * dim_ : head * dim_);
    normed_ = value >= 0 ? args.v_norm : norm != nullptr;
    const QueryGrowth growth = args.growth;
    const float more = growth.gain != 0 ? growth.gain * __logf(1 + position / growth.period) : 0;
    growth_ = is_query ? 1 + more : 1;
#pragma unroll
    for (int p = 0; p < kPairs; ++p) {
      // Values are paired alike, so that a warp's heads share their indices and angles.
      const float2 angle =
          pair(p) < turned_ ? args.angles[row * args.all_pairs + pair(p)] : float2{1, 0};
      turn_[p] = value >= 0 ? float2{1, 0} : angle;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int i = min(index(p, side), dim_ - 1);
        bias_[p][side] = args.bias ? args.bias[head * dim_ + i] : 0;
        gain_[p][side] = norm ? norm[i] : 1;
      }
    }
  }

  // Separate from write, so that a warp can have several heads on their way.
  __device__ Raw read() const {
    Raw raw;
#pragma unroll
    for (int p = 0; p < kPairs; ++p) {
#pragma unroll
      for (int side = 0; side < 2; ++side) raw.at[p][side] = raw_[min(index(p, side), dim_ - 1)];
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
        x[p][side] = 2 * pair(p) < dim_ ? raw.at[p][side] + bias_[p][side] : 0;
        squares += x[p][side] * x[p][side];
      }
    }
    const float scale =
        normed_ ? growth_ * rsqrtf(__fdividef(warp_sum(squares), dim_) + eps_) : growth_;
#pragma unroll
    for (int p = 0; p < kPairs; ++p) {
      const float a = x[p][0] * scale * gain_[p][0];
      const float b = x[p][1] * scale * gain_[p][1];
      out[index(p, 0)] = to_checked_half(a * turn_[p].x - b * turn_[p].y);
      out[index(p, 1)] = to_checked_half(b * turn_[p].x + a * turn_[p].y);
    }
  }

 private:
  __device__ static int pair(int p) { return p * 32 + threadIdx.x % 32; }
  // Numbers that RoPE leaves alone are paired with their neighbours.
  __device__ int index(int p, int side) const {
    return pair(p) < turned_ ? pair(p) + side * turned_ : 2 * pair(p) + side;
  }

  const float* raw_;
  int dim_;
  int turned_;  // pairs
  float eps_;
  float growth_;
  bool normed_;
  float bias_[kPairs][2];
  float gain_[kPairs][2];
  float2 turn_[kPairs];  // cosine and sine
};

}  // namespace pd::cuda
