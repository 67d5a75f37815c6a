#pragma once

// What the two kernels for a Matvec share. Their grid is [blocks of rows][choices][tokens].

#include "backends/cuda/kernels/common.cuh"

namespace pd::cuda {

// After fresh choices the next kernel starts only once they are made, so that it can fetch its own
// experts before it waits.
__device__ inline void begin_matvec(const Matvec& args) {
  if (args.chosen.fresh) wait_for_previous();
  let_next_start();
}

// Without choices, there is one expert.
__device__ inline Choice choice_at(const Matvec& args, int choice) {
  if (!args.chosen.choices) return {0, 1};
  const Choice* mine = args.chosen.choices + blockIdx.z * args.chosen.count + choice;
  const int2 both = __ldcg(reinterpret_cast<const int2*>(mine));
  return {both.x, __int_as_float(both.y)};
}

__device__ inline const float* input_of(const Matvec& args, int token, int choice) {
  return args.x + token * args.x_step + choice * args.chosen.x_step;
}

// One result of the block's product; there is none for a negative row.
struct Result {
  int token;
  int row;

  __device__ float* all(const Matvec& args) const {
    return args.out + token * args.out_step + blockIdx.y * args.chosen.out_step;
  }

  __device__ float bias(const Matvec& args, const DeviceMatrix& weight, int expert) const {
    return args.bias && row >= 0 ? args.bias[expert * args.chosen.bias_step + weight.out_of(row)] : 0;
  }

  __device__ float residual(const Matvec& args, const DeviceMatrix& weight) const {
    return args.then == Then::kAdd && row >= 0 ? all(args)[weight.out_of(row)] : 0;
  }

  // The whole warp calls it. `squares` is that of the whole input.
  __device__ void finish(const Matvec& args, const DeviceMatrix& weight, float total, float squares,
                         float addend) const {
    // The norm's scale is one number for the whole input, so it can wait until now.
    if (args.norm) total *= rsqrtf(squares / args.norm_size + args.eps);
    total += addend;
    float* out = all(args);
    if (args.then == Then::kActivate && inputs_of(args.activation) == 1) {
      if (row >= 0) out[row] = activated(args.activation, 0, total);
    } else if (args.then == Then::kActivate) {
      const float up = __shfl_xor_sync(kAllLanes, total, 1);
      if (row >= 0 && row % 2 == 0) out[row / 2] = activated(args.activation, total, up);
    } else if (row >= 0) {
      out[weight.out_of(row)] = total;
    }
  }
};

}  // namespace pd::cuda
