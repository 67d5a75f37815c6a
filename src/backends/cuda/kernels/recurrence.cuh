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

__device__ inline Update update_of(const Recurrence& args, std::size_t row, int head) {
  const float* steps = args.steps + row * args.steps_width;
  const float step = steps[head] + args.step_bias[head];
  const float dt = step > 20 ? step : log1pf(expf(step));
  return {args.rate[head] * dt, args.spec.is_delta() ? sigmoid(steps[args.spec.heads + head]) : dt};
}

// What a key or a query with this sum of squares is multiplied by.
__device__ inline float unit_scale(const LinearAttentionSpec& spec, float squares, bool is_query) {
  if (!spec.is_delta()) return 1;
  return rsqrtf((squares + LinearAttentionSpec::kUnitEps) * (is_query ? spec.key_dim : 1));
}

__device__ inline float* state_of(const Recurrence& args, int row, int head) {
  return args.batch->rows[row].states[args.layer] + args.state_offset +
         std::size_t{1} * head * args.spec.key_dim * args.spec.value_dim;
}

}  // namespace pd::cuda
