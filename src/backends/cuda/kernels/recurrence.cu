// One token through a layer of linear attention, in fp32; and the norm that follows a longer run.

#include "backends/cuda/kernels/recurrence.cuh"

namespace pd::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kColumnWarps = kSingleColumns / 32;

// The convolution of a head's query and key, and of the block's values, in that order.
template <int kDim>
struct HeadConvolution {
  static constexpr int kChannels = 2 * kDim + kSingleColumns;

  float mixed[kChannels];  // at first without the new input's term
  float newest_weight[kChannels];
  float inputs[ConvSpec::kMaxTaps][kChannels];

  // Calls use(i, its channel) for the thread's share, but not for padding.
  template <class Use>
  __device__ static void each(const LinearAttentionSpec& spec, const Use& use) {
    const int head = blockIdx.y;
    for (int i = threadIdx.x; i < kChannels; i += kWarps * 32) {
      if (const int col = blockIdx.x * kSingleColumns + i - 2 * kDim; i >= 2 * kDim) {
        if (col < spec.value_dim) use(i, 2 * spec.k_dim() + head * spec.value_dim + col);
      } else if (i % kDim < spec.key_dim) {
        use(i, i / kDim * spec.k_dim() + spec.key_head(head) * spec.key_dim + i % kDim);
      }
    }
  }

  __device__ void begin(const Convolve& conv, const LinearAttentionSpec& spec, const float* state) {
    for (int i = threadIdx.x; i < kChannels; i += kWarps * 32) mixed[i] = 0;
    each(spec, [&](int i, int channel) {
      const int kept = conv.spec.taps - 1;
      float sum = conv.bias[channel];
#pragma unroll 3
      for (int j = 0; j < kept; ++j) {
        inputs[j][i] = state[j * conv.spec.channels + channel];
        sum += conv.weights[j * conv.spec.channels + channel] * inputs[j][i];
      }
      mixed[i] = sum;
      newest_weight[i] = conv.weights[kept * conv.spec.channels + channel];
    });
  }

  __device__ void add(const Convolve& conv, const LinearAttentionSpec& spec, const float* row) {
    each(spec, [&](int i, int channel) {
      const float input = inputs[conv.spec.taps - 1][i] = row[channel];
      const float sum = mixed[i] + newest_weight[i] * input;
      mixed[i] = sum * sigmoid(sum);
    });
  }

  __device__ void keep(const Convolve& conv, const LinearAttentionSpec& spec, bool keys_too,
                       float* state) const {
    each(spec, [&](int i, int channel) {
      for (int j = 1; j < conv.spec.taps && (keys_too || i >= 2 * kDim); ++j)
        state[(j - 1) * conv.spec.channels + channel] = inputs[j][i];
    });
  }
};

// The grid is [kSingleColumns of S][heads][rows], and the warps share out the rows of S. One pass
// over the old S gives both what the key recalls and what the query reads.
template <int kDim>
__global__ void __launch_bounds__(kWarps * 32, kDim == 128 ? 2 : 1)
    recur_kernel(const Convolve conv, const Recurrence args, const GatedNorm norm) {
  constexpr int kMine = kDim / kWarps;
  __shared__ HeadConvolution<kDim> convolution;
  __shared__ float2 of_warps[kWarps][kSingleColumns];  // recalled and read
  __shared__ float written[kSingleColumns];
  __shared__ float squares_of[kColumnWarps];
  __shared__ float decay;
  let_next_start();
  const LinearAttentionSpec& spec = args.spec;
  const std::size_t row = blockIdx.z;
  if (row >= args.batch->single_count) return;
  const int head = blockIdx.y;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int cols = spec.value_dim - blockIdx.x * kSingleColumns;
  float* state = state_of(args, row, head) + blockIdx.x * kSingleColumns;
  float s[kMine][kColumnWarps];
  const auto each_of_s = [&](const auto& use) {
#pragma unroll
    for (int at = 0; at < kMine * kColumnWarps; ++at) {
      const int i = warp * kMine + at / kColumnWarps;
      const int col = at % kColumnWarps * 32 + lane;
      use(s[at / kColumnWarps][at % kColumnWarps], i, col, i < spec.key_dim && col < cols);
    }
  };
  each_of_s([&](float& one, int i, int col, bool real) {
    one = real ? state[i * spec.value_dim + col] : 0;
  });
  float* conv_state = args.batch->rows[row].states[args.layer];
  convolution.begin(conv, spec, conv_state);
  const int col = threadIdx.x;
  const int at = head * spec.value_dim + blockIdx.x * kSingleColumns + col;
  const bool has_column = col < min(cols, +kSingleColumns);
  const float gain = has_column ? norm.norm[at] : 0;
  const float skip = args.skip ? args.skip[head] : 0;
  const HeadRates rates(args, head);
  __syncthreads();
  wait_for_previous();

  // Several blocks read a query's and a key's old inputs, so the last of them writes the new ones.
  const unsigned readers = spec.heads / spec.key_heads * gridDim.x;
  unsigned* arrivals = args.arrivals + row * spec.key_heads + spec.key_head(head);
  const unsigned before = threadIdx.x == blockDim.x - 1 ? atomicInc(arrivals, readers - 1) : readers;
  const float gate = has_column ? norm.gates[row * norm.gates_width + at] : 0;
  const float2 steps = steps_of(args, row, head);
  convolution.add(conv, spec, conv.projected + row * conv.width);
  const Update update = rates.update(spec, steps);
  __syncthreads();

  const float* query = convolution.mixed;
  const float* key = query + kDim;
#pragma unroll
  for (int c = 0; c < kColumnWarps; ++c) {
    float2 sums = {};
#pragma unroll
    for (int i = 0; i < kMine; ++i)
      sums = {sums.x + s[i][c] * key[warp * kMine + i], sums.y + s[i][c] * query[warp * kMine + i]};
    of_warps[warp][c * 32 + lane] = sums;
  }
  __syncthreads();

  float y = 0;
  if (warp < kColumnWarps) {
    float3 dots = {};
#pragma unroll
    for (int i = lane; i < kDim; i += 32)
      dots = {dots.x + key[i] * key[i], dots.y + query[i] * query[i], dots.z + query[i] * key[i]};
    float2 sums = {};
#pragma unroll 4
    for (const auto& of_warp : of_warps) sums = {sums.x + of_warp[col].x, sums.y + of_warp[col].y};
    const float kept = expf(update.log_decay);
    const float key_scale = unit_scale(spec, warp_sum(dots.x), false);
    const float v = key[kDim + col];
    written[col] = key_scale * update.strength * (spec.is_delta() ? v - kept * key_scale * sums.x : v);
    y = unit_scale(spec, warp_sum(dots.y), true) * (kept * sums.y + warp_sum(dots.z) * written[col]) +
        skip * v;
    const float normed = spec.is_delta() ? y : y * gate * sigmoid(gate);
    const float squares = warp_sum(normed * normed);
    if (lane == 0) squares_of[warp] = squares;
    if (col == 0) decay = kept;
  }
  const bool keys_too = __syncthreads_or(before == readers - 1);

  if (!norms_its_singles(spec)) {
    if (has_column) args.y[row * spec.v_dim() + at] = y;
  } else if (const int width = round_up(spec.v_dim(), +kPad); warp < kColumnWarps) {
    float squares = 0;
#pragma unroll
    for (const float part : squares_of) squares += part;
    y *= gate * sigmoid(gate) * rsqrtf(squares / spec.norm_size + spec.norm_eps) * gain;
    with_type(norm.out_type, [&]<class T>(T) {
      T* out = static_cast<T*>(norm.out) + row * width;
      if (has_column) out[at] = y;
      if (head == 0 && spec.v_dim() + col < width) out[spec.v_dim() + col] = 0.0F;
    });
  }
  each_of_s([&](float one, int i, int col, bool real) {
    if (real) state[i * spec.value_dim + col] = decay * one + key[i] * written[col];
  });
  convolution.keep(conv, spec, keys_too, conv_state);
}

constexpr int kNormThreads = 256;

// The grid is [rows][runs of norm_size numbers]. A short run gets a warp, and a long one the block.
template <class T, int kRunThreads>
__global__ void gated_norm_kernel(const GatedNorm args) {
  follow_previous();
  const LinearAttentionSpec& spec = args.spec;
  const std::size_t row = blockIdx.x;
  if (norms_its_singles(spec) && row < args.batch->single_count) return;
  const int all = spec.heads * spec.value_dim;
  const int first = (blockIdx.y * kNormThreads + threadIdx.x) / kRunThreads * spec.norm_size;
  const int end = min(first + spec.norm_size, all);
  const float* y = args.y + row * all;
  const float* gates = args.gates + row * args.gates_width;
  const auto gated = [&](int i) { return y[i] * gates[i] * sigmoid(gates[i]); };
  float squares = 0;
#pragma unroll 4
  for (int i = first + threadIdx.x % kRunThreads; i < end; i += kRunThreads) {
    const float value = spec.is_delta() ? y[i] : gated(i);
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

void recur_singles(const Launch& launch, const Convolve& conv, const Recurrence& args,
                   const GatedNorm& norm, int singles) {
  start_small(launch, padded_key_dim(args.spec) == 128 ? recur_kernel<128> : recur_kernel<256>,
              dim3(ceil_div(args.spec.value_dim, kSingleColumns), args.spec.heads, singles),
              kWarps * 32, conv, args, norm);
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
