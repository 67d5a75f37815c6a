// The recurrence for one token, in fp32, and the norm that follows it in a step of any size.

#include "backends/cuda/kernels/recurrence.cuh"

namespace pd::cuda {
namespace {

constexpr int kWarps = 8;

// The grid is [columns of S, a lane for each][heads][rows], and the warps share out the rows of S.
// One pass over the old S gives both what the key recalls and what the query reads.
template <int kDim>
__global__ void __launch_bounds__(kWarps * 32) recur_kernel(const Recurrence args) {
  constexpr int kMine = kDim / kWarps;
  enum { kRecalled, kRead, kKeyKey, kQueryQuery, kQueryKey, kSums };
  __shared__ float of_warps[kWarps][kSums][32];
  let_next_start();
  const LinearAttentionSpec& spec = args.spec;
  const int row = blockIdx.z;
  if (row >= args.batch->single_count) return;
  const int head = blockIdx.y;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int col = blockIdx.x * 32 + lane;
  const int first = warp * kMine;
  const int count = col < spec.value_dim ? spec.key_dim - first : 0;
  float* state = state_of(args, row, head) + first * spec.value_dim + col;
  float s[kMine];
#pragma unroll
  for (int i = 0; i < kMine; ++i) s[i] = i < count ? state[i * spec.value_dim] : 0;
  wait_for_previous();

  const MixedRow mixed(args, row, key_head_of(spec, head));
  const float v = mixed.values[head * spec.value_dim + min(col, spec.value_dim - 1)];
  const Update update = update_of(args, row, head);
  Chunk<float> keys[kMine / kPad];
  float sums[kSums] = {};
#pragma unroll
  for (int c = 0; c < kMine / kPad; ++c) {
    keys[c] = reinterpret_cast<const Chunk<float>*>(mixed.key + first)[c];
    const Chunk<float> queries = reinterpret_cast<const Chunk<float>*>(mixed.query + first)[c];
#pragma unroll
    for (int i = 0; i < kPad; ++i) {
      const float k = keys[c].at[i];
      const float q = queries.at[i];
      sums[kRecalled] += s[c * kPad + i] * k;
      sums[kRead] += s[c * kPad + i] * q;
      sums[kKeyKey] += k * k;
      sums[kQueryQuery] += q * q;
      sums[kQueryKey] += q * k;
    }
  }
#pragma unroll
  for (int i = 0; i < kSums; ++i) of_warps[warp][i][lane] = sums[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    sums[i] = 0;
#pragma unroll
    for (int from = 0; from < kWarps; ++from) sums[i] += of_warps[from][i][lane];
  }

  const float decay = expf(update.log_decay);
  const float key_scale = unit_scale(spec, sums[kKeyKey], false);
  const float recalled = is_delta(spec) ? decay * key_scale * sums[kRecalled] : 0;
  const float written = key_scale * update.strength * (v - recalled);
#pragma unroll
  for (int i = 0; i < kMine; ++i) {
    if (i < count) state[i * spec.value_dim] = decay * s[i] + keys[i / kPad].at[i % kPad] * written;
  }
  if (warp > 0 || col >= spec.value_dim) return;
  args.y[(std::size_t{1} * row * spec.heads + head) * spec.value_dim + col] =
      unit_scale(spec, sums[kQueryQuery], true) *
          (decay * sums[kRead] + sums[kQueryKey] * written) +
      (args.skip ? args.skip[head] * v : 0);
}

constexpr int kNormThreads = 256;

// The grid is [rows][runs of norm_size numbers]. A short run gets a warp, and a long one the block.
template <class T, int kRunThreads>
__global__ void gated_norm_kernel(const GatedNorm args) {
  follow_previous();
  const LinearAttentionSpec& spec = args.spec;
  const std::size_t row = blockIdx.x;
  const int all = spec.heads * spec.value_dim;
  const int first = (blockIdx.y * kNormThreads + threadIdx.x) / kRunThreads * spec.norm_size;
  const int end = min(first + spec.norm_size, all);
  const float* y = args.y + row * all;
  const float* gates = args.gates + row * args.gates_width;
  const auto gated = [&](int i) { return y[i] * gates[i] * sigmoid(gates[i]); };
  float squares = 0;
#pragma unroll 4
  for (int i = first + threadIdx.x % kRunThreads; i < end; i += kRunThreads) {
    const float value = is_delta(spec) ? y[i] : gated(i);
    squares += value * value;
  }
  squares = kRunThreads == 32 ? warp_sum(squares) : block_sum(squares);
  const float scale = rsqrtf(squares / spec.norm_size + spec.norm_eps);
  T* out = static_cast<T*>(args.out) + row * round_up(all, +kPad);
#pragma unroll 4
  for (int i = first + threadIdx.x % kRunThreads; i < end; i += kRunThreads)
    out[i] = gated(i) * scale * args.norm[i];
  if (blockIdx.y == 0 && all + threadIdx.x < round_up(all, +kPad)) out[all + threadIdx.x] = 0.0F;
}

}  // namespace

void recur_singles(const Launch& launch, const Recurrence& args, int singles) {
  start_small(launch, padded_key_dim(args.spec) == 128 ? recur_kernel<128> : recur_kernel<256>,
              dim3(ceil_div(args.spec.value_dim, 32), args.spec.heads, singles), kWarps * 32, args);
}

void gated_norm(const Launch& launch, const GatedNorm& args, int rows) {
  const int runs = args.spec.v_dim() / args.spec.norm_size;
  with_type(args.out_type, [&]<class T>(T) {
    if (args.spec.norm_size <= kNormThreads) {
      start_small(launch, gated_norm_kernel<T, 32>, dim3(rows, ceil_div(runs * 32, kNormThreads)),
                  kNormThreads, args);
    } else {
      start_small(launch, gated_norm_kernel<T, kNormThreads>, dim3(rows, runs), kNormThreads, args);
    }
  });
}

}  // namespace pd::cuda
