// The causal convolution of the recurrent layers. A thread takes one channel through a run of
// single rows, or a tile.

#include "backends/cuda/kernels/recurrent.h"
#include "backends/cuda/kernels/tf32.cuh"

namespace pd::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kTaps = ConvSpec::kMaxTaps;

// The grid is [runs, then tiles][columns of the result]. `channel` is negative for padding.
// `input(row)` is what enters the convolution, and `finish(row, sum)` what is stored.
template <class Input, class Finish>
__device__ void convolve(const Convolve& args, int runs, int channel, const Input& input,
                         const Finish& finish) {
  let_next_start();
  const Batch& batch = *args.batch;
  const int index = blockIdx.x;
  const bool single = index < runs;
  const int col = blockIdx.y * kThreads + threadIdx.x;
  if (col >= args.out_width ||
      (single ? index >= batch.run_count : index - runs >= batch.tile_count))
    return;
  const Tile tile = single ? batch.runs[index] : batch.tiles[index - runs];
  const auto store = [&](std::size_t row, float value) {
    with_type(args.out_type,
              [&]<class T>(T) { static_cast<T*>(args.out)[row * args.out_width + col] = value; });
  };
  if (channel < 0) {
    wait_for_previous();
    for (int i = 0; i < tile.count; ++i) store(tile.row + i, 0);
    return;
  }

  // Both end with the newest. A shorter convolution has zeros before.
  float weights[kTaps];
  float window[kTaps] = {};
  const int unused = kTaps - args.spec.taps;
  float* state = batch.rows[tile.row].states[args.layer] + channel;
  const auto kept = [&](int j) -> float& { return state[(j - unused) * args.spec.channels]; };
#pragma unroll
  for (int j = 0; j < kTaps; ++j) {
    weights[j] = j < unused ? 0 : args.weights[(j - unused) * args.spec.channels + channel];
    if (tile.run > 0 && j >= unused && j < kTaps - 1) window[j] = kept(j);
  }
  const float bias = args.bias[channel];
  wait_for_previous();

  // Only a run's first tile touches the state.
#pragma unroll
  for (int j = 0; j < kTaps - 1; ++j) {
    const int from = j - (kTaps - 1);
    if (j < unused) continue;
    if (tile.run == 0) {
      window[j] = input(tile.row + from);
    } else if (tile.run > tile.count) {
      kept(j) = input(tile.row + tile.run + from);
    }
  }
  const auto keep_window = [&](int row) {
    if (row > tile.row) state = batch.rows[row].states[args.layer] + channel;
#pragma unroll
    for (int j = 0; j < kTaps - 1; ++j) {
      if (j >= unused) kept(j) = window[j];
    }
  };
  constexpr int kAtOnce = 8;  // loads in flight
  for (int first = 0; first < tile.count; first += kAtOnce) {
    float inputs[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      inputs[i] = first + i < tile.count ? input(tile.row + first + i) : 0;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i >= tile.count) break;
      window[kTaps - 1] = inputs[i];
      float sum = bias;
#pragma unroll
      for (int j = 0; j < kTaps; ++j) sum += weights[j] * window[j];
#pragma unroll
      for (int j = 0; j < kTaps - 1; ++j) window[j] = window[j + 1];
      store(tile.row + first + i, finish(tile.row + first + i, sum));
      if (single) keep_window(tile.row + first + i);
    }
  }
  if (!single && tile.run == tile.count) keep_window(tile.row);
}

__global__ void short_conv_kernel(const Convolve args, int runs) {
  const int channels = args.spec.channels;
  const int col = blockIdx.y * kThreads + threadIdx.x;
  const auto of = [&](std::size_t row, int part) {
    return args.projected[row * args.width + part * channels + col];
  };
  convolve(
      args, runs, col < channels ? col : -1, [&](int row) { return of(row, 0) * of(row, 1); },
      [&](int row, float sum) { return sum * of(row, 2); });
}

// Queries and keys are rounded here, once, for the products that they will enter.
__global__ void convolve_heads_kernel(const Convolve args, const LinearAttentionSpec spec) {
  const int col = blockIdx.y * kThreads + threadIdx.x;
  const int padded = padded_key_dim(spec);
  const int value = col - 2 * spec.key_heads * padded;
  int channel = value >= 0 ? 2 * spec.key_heads * spec.key_dim + value
                           : col / padded * spec.key_dim + col % padded;
  if (value >= 0 ? channel >= args.spec.channels : col % padded >= spec.key_dim) channel = -1;
  convolve(
      args, 0, channel, [&](std::size_t row) { return args.projected[row * args.width + channel]; },
      [&](int, float sum) {
        const float result = sum * sigmoid(sum);
        return value < 0 ? to_tf32(result) : result;
      });
}

dim3 grid_for(const Convolve& args, int runs, int tiles) {
  return dim3(runs + tiles, ceil_div(args.out_width, kThreads));
}

}  // namespace

void short_conv(const Launch& launch, const Convolve& args, int runs, int tiles) {
  start_small(launch, short_conv_kernel, grid_for(args, runs, tiles), kThreads, args, runs);
}

void convolve_heads(const Launch& launch, const Convolve& args, const LinearAttentionSpec& spec,
                    int tiles) {
  start_small(launch, convolve_heads_kernel, grid_for(args, 0, tiles), kThreads, args, spec);
}

}  // namespace pd::cuda
