// Single rows through a layer of linear attention, in fp32; and the norm that follows a longer run.

#include "backends/cuda/kernels/recurrence.cuh"

namespace pd::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kTaps = ConvSpec::kMaxTaps + 1;  // spread over the banks
constexpr int kColumnWarps = kSingleColumns / 32;

// One channel of the convolution of a head's query and key, and of the block's values, in that
// order.
template <int kDim>
class Channel {
 public:
  static constexpr int kAll = 2 * kDim + kSingleColumns;

  __device__ void begin(const Convolve& conv, const LinearAttentionSpec& spec, int key_head, int i,
                        const float* state, float (&inputs)[kTaps]) {
    if (const int col = blockIdx.x * kSingleColumns + i - 2 * kDim; i >= 2 * kDim) {
      if (i < kAll && col < spec.value_dim)
        index_ = 2 * spec.k_dim() + blockIdx.y * spec.value_dim + col;
    } else if (i % kDim < spec.key_dim) {
      index_ = i / kDim * spec.k_dim() + key_head * spec.key_dim + i % kDim;
    }
#pragma unroll 3
    for (int j = 0; j < conv.spec.taps - 1 && index_ >= 0; ++j)
      inputs[j] = state[j * conv.spec.channels + index_];
    sum_up(conv, inputs);
  }

  __device__ float input_of(const float* row) const { return index_ < 0 ? 0 : row[index_]; }

  __device__ float add(const Convolve& conv, float input, float (&inputs)[kTaps]) const {
    if (index_ < 0) return 0;
    inputs[conv.spec.taps - 1] = input;
    const float sum = sum_ + newest_weight_ * input;
    return sum * sigmoid(sum);
  }

  __device__ void keep(const Convolve& conv, const float (&inputs)[kTaps], float* state) const {
#pragma unroll 1
    for (int j = 1; j < conv.spec.taps && index_ >= 0; ++j)
      state[(j - 1) * conv.spec.channels + index_] = inputs[j];
  }

  // For another token.
  __device__ void go_on(const Convolve& conv, float (&inputs)[kTaps]) {
#pragma unroll 3
    for (int j = 1; j < conv.spec.taps && index_ >= 0; ++j) inputs[j - 1] = inputs[j];
    sum_up(conv, inputs);
  }

 private:
  __device__ void sum_up(const Convolve& conv, const float (&inputs)[kTaps]) {
    if (index_ < 0) return;
    const int kept = conv.spec.taps - 1;
    sum_ = conv.bias[index_];
    newest_weight_ = conv.weights[kept * conv.spec.channels + index_];
#pragma unroll 3
    for (int j = 0; j < kept; ++j)
      sum_ += conv.weights[j * conv.spec.channels + index_] * inputs[j];
  }

  int index_ = -1;  // negative for padding
  float sum_ = 0;   // without the new input's term
  float newest_weight_ = 0;
};

// A number for each of a run's rows, all loaded at once, and taken in order.
template <int kRows>
class Queue {
 public:
  template <class Load>
  __device__ void fill(int count, const Load& load) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) numbers_[i] = i < count ? load(i) : 0;
  }

  __device__ float pop() {
    const float first = numbers_[0];
#pragma unroll
    for (int i = 1; i < kRows; ++i) numbers_[i - 1] = numbers_[i];
    return first;
  }

 private:
  float numbers_[kRows];
};

// The grid is [kSingleColumns of S][heads][runs], and the warps share out the rows of S. One pass
// over the old S gives both what the key recalls and what the query reads. S stays in registers
// through a run of up to kRows.
template <int kDim, int kRows>
__global__ void __launch_bounds__(kWarps * 32, kDim == 128 && kRows == 1 ? 2 : 1)
    recur_kernel(const Convolve conv, const Recurrence args, const GatedNorm norm) {
  constexpr int kMine = kDim / kWarps;
  constexpr int kChannels = ceil_div(Channel<kDim>::kAll, kWarps * 32);
  __shared__ alignas(16) float in_turn[kRows > 1 ? 2 : 1][kChannels * kWarps * 32];
  __shared__ float inputs[Channel<kDim>::kAll][kTaps];
  __shared__ Update updates[kRows];
  __shared__ float* states[kRows];
  __shared__ float2 of_warps[kWarps][kSingleColumns];  // recalled and read
  __shared__ float written[kSingleColumns];
  __shared__ float squares_of[kColumnWarps];
  __shared__ float decay;
  let_next_start();
  const LinearAttentionSpec& spec = args.spec;
  if (blockIdx.z >= args.batch->run_count) return;
  const std::size_t first_row = kRows > 1 ? args.batch->runs[blockIdx.z].row : blockIdx.z;
  const int rows = kRows > 1 ? args.batch->runs[blockIdx.z].count : 1;
  const int head = blockIdx.y;
  const int warp = uniform(threadIdx.x / 32);
  const int lane = threadIdx.x % 32;
  const int cols = spec.value_dim - blockIdx.x * kSingleColumns;
  float* state = args.batch->rows[first_row].states[args.layer];
  float s[kMine][kColumnWarps] = {};
  // Calls use(s[i][c], i, c, where it is kept), but not for padding.
  const auto each_of_s = [&](const auto& use) {
    float* mine = matrix_in(args, state, head) + blockIdx.x * kSingleColumns +
                  warp * kMine * spec.value_dim + lane;
    // Addresses that were kept from the first call would fill the registers.
    asm volatile("" : "+l"(mine));
#pragma unroll
    for (int i = 0; i < kMine; ++i, mine += spec.value_dim) {
#pragma unroll
      for (int c = 0; c < kColumnWarps; ++c) {
        if (warp * kMine + i < spec.key_dim && c * 32 + lane < cols)
          use(s[i][c], i, c, mine + c * 32);
      }
    }
  };
  each_of_s([](float& one, int, int, const float* kept) { one = __ldcg(kept); });
  const int key_head = spec.key_head(head);
  const auto channel = [](int i) -> int { return i * kWarps * 32 + threadIdx.x; };
  Channel<kDim> channels[kChannels];
#pragma unroll
  for (int i = 0; i < kChannels; ++i)
    channels[i].begin(conv, spec, key_head, channel(i), state, inputs[channel(i)]);
  const int col = threadIdx.x;
  const int at = head * spec.value_dim + blockIdx.x * kSingleColumns + col;
  const bool has_column = col < min(cols, +kSingleColumns);
  const float gain = has_column ? norm.norm[at] : 0;
  const float skip = args.skip ? args.skip[head] : 0;
  const HeadRates rates(args, head);
  const int from_end = blockDim.x - 1 - threadIdx.x;
  if (kRows > 1 && from_end < rows)
    states[from_end] = args.batch->rows[first_row + from_end].states[args.layer];
  // Several blocks read a query's and a key's old inputs, so the last of them writes the new ones.
  const unsigned readers = spec.heads / spec.key_heads * gridDim.x;
  wait_for_previous();

  Queue<kRows> gates;
  Queue<kRows> raw[kChannels];
  gates.fill(has_column ? rows : 0,
             [&](int t) { return norm.gates[(first_row + t) * norm.gates_width + at]; });
#pragma unroll
  for (int i = 0; i < kChannels; ++i) {
    raw[i].fill(rows, [&](int t) {
      return channels[i].input_of(conv.projected + (first_row + t) * conv.width);
    });
  }
  if (from_end < rows)
    updates[from_end] = rates.update(spec, steps_of(args, first_row + from_end, head));

  unsigned before = readers;
#pragma unroll 1
  for (int t = 0; t < rows; ++t) {
    const std::size_t row = first_row + t;
    const float gate = gates.pop();
    float* mixed = in_turn[t % 2];
#pragma unroll
    for (int i = 0; i < kChannels; ++i)
      mixed[channel(i)] = channels[i].add(conv, raw[i].pop(), inputs[channel(i)]);
    __syncthreads();
    if (t == 0 && from_end == 0)
      before = atomicInc(args.arrivals + blockIdx.z * spec.key_heads + key_head, readers - 1);
    if (kRows > 1) state = states[t];

    const float* query = mixed;
    const float* key = query + kDim;
#pragma unroll
    for (int c = 0; c < kColumnWarps; ++c) {
      float2 sums = {};
#pragma unroll
      for (int i = 0; i < kMine; ++i) {
        sums = {sums.x + s[i][c] * key[warp * kMine + i],
                sums.y + s[i][c] * query[warp * kMine + i]};
      }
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
#pragma unroll 8
      for (const auto& of_warp : of_warps)
        sums = {sums.x + of_warp[col].x, sums.y + of_warp[col].y};
      const float kept = expf(updates[t].log_decay);
      const float key_scale = unit_scale(spec, warp_sum(dots.x), false);
      const float v = key[kDim + col];
      written[col] =
          key_scale * updates[t].strength * (spec.is_delta() ? v - kept * key_scale * sums.x : v);
      y = unit_scale(spec, warp_sum(dots.y), true) *
              (kept * sums.y + warp_sum(dots.z) * written[col]) +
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
      y *=
          gate * sigmoid(gate) * rsqrtf(__fdividef(squares, spec.norm_size) + spec.norm_eps) * gain;
      with_type(norm.out_type, [&]<class T>(T) {
        T* out = static_cast<T*>(norm.out) + row * width;
        if (has_column) out[at] = y;
        if (head == 0 && spec.v_dim() + col < width) out[spec.v_dim() + col] = 0.0F;
      });
    }
    float writes[kColumnWarps];
#pragma unroll
    for (int c = 0; c < kColumnWarps; ++c) writes[c] = written[c * 32 + lane];
    float keys[kMine];
#pragma unroll
    for (int i = 0; i < kMine; ++i) keys[i] = key[warp * kMine + i];
    each_of_s([&, share = decay](float& one, int i, int c, float* kept) {
      one = share * one + keys[i] * writes[c];
      __stcg(kept, one);
    });
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      if (keys_too || channel(i) >= 2 * kDim) channels[i].keep(conv, inputs[channel(i)], state);
      if (t + 1 < rows) channels[i].go_on(conv, inputs[channel(i)]);
    }
  }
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
                   const GatedNorm& norm, Runs runs) {
  const bool narrow = padded_key_dim(args.spec) == 128;
  const auto alone = narrow ? recur_kernel<128, 1> : recur_kernel<256, 1>;
  const auto in_runs = narrow ? recur_kernel<128, kRunRows> : recur_kernel<256, kRunRows>;
  start_small(launch, runs.longest > 1 ? in_runs : alone,
              dim3(ceil_div(args.spec.value_dim, kSingleColumns), args.spec.heads, runs.count),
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
