#pragma once

// What the two kernels for a Matvec share. Their grid is [blocks of rows][products].

#include "backends/cuda/kernels/common.cuh"

namespace pd::cuda {

// After fresh choices the next kernel starts only once they are made, so that it can fetch its own
// experts before it waits.
__device__ inline void begin_matvec(const Matvec& args) {
  if (args.chosen.fresh) wait_for_previous();
  let_next_start();
}

__device__ inline const std::byte* weights_of(const Matvec& args, int choice) {
  if (!args.chosen.choices) return args.weight.data;
  const volatile int& expert = args.chosen.choices[choice].expert;
  return args.weight.data + expert * args.weight.expert_bytes;
}

__device__ inline const float* input_of(const Matvec& args, int choice) {
  return args.x + choice * args.chosen.x_step;
}

// A block gives up to `count` rows to its first threads, and -1 to the rest.
__device__ inline int row_of_thread(const Matvec& args, int first, int count) {
  const int row = first + threadIdx.x;
  return threadIdx.x < count && row < args.weight.rows ? row : -1;
}

// The bias and the residual.
__device__ inline float addend_of(const Matvec& args, int row) {
  if (row < 0) return 0;
  const int at = args.weight.out_of(row);
  const Matvec::Chosen& chosen = args.chosen;
  const auto bias_of = [&](int choice) {
    return args.bias[(chosen.choices ? chosen.choices[choice].expert * chosen.bias_step : 0) + at];
  };
  float bias = args.bias && !chosen.summed ? bias_of(blockIdx.y) : 0;
  for (int k = 0; args.bias && chosen.summed && k < chosen.count; ++k)
    bias += chosen.choices[k].weight * bias_of(k);
  return args.then == Then::kAdd ? args.out[at] + bias : bias;
}

// The whole warp calls it. `squares` is that of the whole input.
__device__ inline void finish_row(const Matvec& args, int row, float total, float squares,
                                  float addend) {
  // The norm's scale is one number for the whole input, so it can wait until now.
  if (args.norm) total *= rsqrtf(squares / args.norm_size + args.eps);
  total += addend;
  float* out = args.out + blockIdx.y * args.chosen.out_step;
  if (args.then == Then::kActivate && inputs_of(args.activation) == 1) {
    if (row >= 0) out[row] = activated(args.activation, 0, total);
  } else if (args.then == Then::kActivate) {
    const float up = __shfl_xor_sync(kAllLanes, total, 1);
    if (row >= 0 && row % 2 == 0) out[row / 2] = activated(args.activation, total, up);
  } else if (row >= 0) {
    out[args.weight.out_of(row)] = total;
  }
}

}  // namespace pd::cuda
