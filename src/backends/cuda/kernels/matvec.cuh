#pragma once

// What the two kernels for a Matvec share. Their grid is [blocks of rows][choices][tokens].
// After fresh choices they let the next kernel start only once those are made, so that it can fetch
// its own experts before it waits.

#include "backends/cuda/kernels/common.cuh"

namespace pd::cuda {

// Without choices, there is one expert.
__device__ inline Choice choice_at(const Matvec& args, int choice) {
  if (!args.chosen.choices) return {0, 1};
  const Choice* mine = args.chosen.choices + blockIdx.z * args.chosen.count + choice;
  const int2 both = __ldcg(reinterpret_cast<const int2*>(mine));
  return {both.x, __int_as_float(both.y)};
}

// A token's result for a row of the block's weights, if they have that row and the token is `real`.
class Result {
 public:
  Result() = default;
  __device__ Result(const Matvec& args, const DeviceMatrix& weight, int row, int token, bool real) {
    const bool pairs = args.then == Then::kActivate && inputs_of(args.activation) == 2;
    number_ = real && row < weight.rows ? weight.out_of(row) : -1;
    const int first = token * args.out_step + static_cast<int>(blockIdx.y) * args.chosen.out_step;
    at_ = number_ < 0 || (pairs && row % 2 == 1) ? -1 : first + (pairs ? row / 2 : number_);
    asm volatile("" : "+r"(at_));  // now, and not after the wait
  }

  // That of a later token.
  __device__ Result further(const Matvec& args, int tokens) const {
    Result later = *this;
    later.at_ += at_ >= 0 ? tokens * args.out_step : 0;
    return later;
  }

  __device__ float bias(const Matvec& args) const {
    if (!args.bias || number_ < 0) return 0;
    const auto of = [&](const Choice& choice) {
      return args.bias[choice.expert * args.chosen.bias_step + number_];
    };
    if (!args.chosen.summed) return of(choice_at(args, blockIdx.y));
    float sum = 0;
#pragma unroll 4
    for (int term = 0; term < args.chosen.count; ++term) {
      const Choice choice = choice_at(args, term);
      sum += choice.weight * of(choice);
    }
    return sum;
  }

  __device__ float residual(const Matvec& args) const {
    return args.then == Then::kAdd && at_ >= 0 ? args.out[at_] : 0;
  }

  // The whole warp calls it. `squares` is that of the whole input.
  __device__ void finish(const Matvec& args, float total, float squares, float addend) const {
    // The norm's scale is one number for the whole input, so it can wait until now.
    if (args.norm) total *= rsqrtf(__fdividef(squares, args.norm_size) + args.eps);
    total += addend;
    if (args.then == Then::kActivate) {
      const float next = __shfl_xor_sync(kAllLanes, total, 1);
      total = activated(args.activation, total, inputs_of(args.activation) == 2 ? next : total);
    }
    if (at_ >= 0) args.out[at_] = total;
  }

 private:
  int number_ = -1;  // of the product
  int at_ = -1;      // in `out`
};

}  // namespace pd::cuda
