#pragma once

// What the two forms of LinearAttentionSpec's recurrence share.

#include "backends/cuda/kernels/common.cuh"
#include "backends/cuda/kernels/recurrent.h"

namespace pd::cuda {

// A row's parts, after the convolution.
struct MixedRow {
  const float* query;
  const float* key;
  const float* values;  // of all heads

  __device__ MixedRow(const Recurrence& args, std::size_t row, int key_head) {
    const int dim = padded_key_dim(args.spec);
    const float* first = args.mixed + row * mixed_width(args.spec);
    query = first + key_head * dim;
    key = query + args.spec.key_heads * dim;
    values = first + 2 * args.spec.key_heads * dim;
  }
};

// What a token does to a head's S: S *= exp(log_decay), and w = strength * (v - any S' k).
struct Update {
  float log_decay;
  float strength;
};

// A head's raw step, and any raw strength.
__device__ inline float2 steps_of(const Recurrence& args, std::size_t row, int head) {
  const float* steps = args.steps + row * args.steps_width + head;
  return {steps[0], args.spec.is_delta() ? steps[args.spec.heads] : 0};
}

struct HeadRates {
  float step_bias;
  float rate;

  __device__ HeadRates(const Recurrence& args, int head)
      : step_bias(args.step_bias[head]), rate(args.rate[head]) {}

  __device__ Update update(const LinearAttentionSpec& spec, float2 steps) const {
    const float step = steps.x + step_bias;
    const float dt = step > 20 ? step : log1pf(expf(step));
    return {rate * dt, spec.is_delta() ? sigmoid(steps.y) : dt};
  }
};

// What a key or a query with this sum of squares is multiplied by.
__device__ inline float unit_scale(const LinearAttentionSpec& spec, float squares, bool is_query) {
  if (!spec.is_delta()) return 1;
  return rsqrtf((squares + LinearAttentionSpec::kUnitEps) * (is_query ? spec.key_dim : 1));
}

// A head's S, in one of Row::states.
__device__ inline float* matrix_in(const Recurrence& args, float* state, int head) {
  return state + args.state_offset +
         std::size_t{1} * head * args.spec.key_dim * args.spec.value_dim;
}

}  // namespace pd::cuda
