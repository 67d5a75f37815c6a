// Which experts each token visits, the visits sorted by expert, and the sum of their results.

#include "backends/cuda/kernels/common.cuh"
#include "backends/cuda/kernels/experts.h"

namespace pd::cuda {
namespace {

constexpr int kMaxExperts = 1024;  // a thread for each
constexpr int kCombineThreads = 128;

// The grid is [rows]. An expert's rank is the number of those that beat it.
__global__ void route_kernel(const Routing routing, const Route args) {
  __shared__ alignas(16) float scores[kMaxExperts];
  const int expert = threadIdx.x;
  const bool real = expert < routing.experts;
  const float bias = real && args.bias ? args.bias[expert] : 0;
  const float scale = args.scale * (real && args.scales ? args.scales[expert] : 1);
  const float choice_bias = real && args.choice_bias ? args.choice_bias[expert] : 0;
  follow_previous();

  const float logit = real ? args.logits[blockIdx.x * args.width + expert] + bias : -INFINITY;
  float score = real && args.choice_bias ? sigmoid(logit) + choice_bias : logit;
  // It is then chosen, and spoils the result.
  const bool spoilt = isnan(score);
  if (spoilt) score = INFINITY;
  scores[expert] = score;
  __syncthreads();
  int rank = 0;
  float best = score;
#pragma unroll 8
  for (int other = 0; other < round_up(routing.experts, 8); ++other) {
    rank += scores[other] > score || (scores[other] == score && other < expert);
    best = fmaxf(best, scores[other]);
  }
  const bool chosen = rank < routing.chosen;
  const float share = spoilt ? NAN : args.choice_bias ? sigmoid(logit) : __expf(score - best);
  float total = block_sum(chosen || !args.normalised ? share : 0);
  if (args.choice_bias) total = args.normalised ? total + ExpertsSpec::kLeastSum : 1;
  if (chosen) routing.choices[blockIdx.x * routing.chosen + rank] = {expert, scale * share / total};
}

// One block, which sorts by counting.
__global__ void __launch_bounds__(kMaxExperts)
    sort_kernel(const Routing routing, const Groups out) {
  __shared__ int counts[kMaxExperts];
  __shared__ int next[kMaxExperts];
  __shared__ int used;
  const int expert = threadIdx.x;
  counts[expert] = 0;
  follow_previous();
  const int visits = routing.batch->row_count * routing.chosen;
  __syncthreads();
  for (int i = threadIdx.x; i < visits; i += kMaxExperts)
    atomicAdd(&counts[routing.choices[i].expert], 1);
  __syncthreads();

  if (expert < routing.experts) {
    int first = 0;
    int group = 0;
#pragma unroll 8
    for (int other = 0; other < expert; ++other) {
      first += counts[other];
      group += ceil_div<unsigned>(counts[other], +kGroupVisits);
    }
    next[expert] = first;
    for (int done = 0; done < counts[expert]; done += kGroupVisits)
      out.groups[group++] = {expert, first + done, min(counts[expert] - done, +kGroupVisits)};
    if (expert == routing.experts - 1) used = group;
  }
  __syncthreads();
  for (int i = used + threadIdx.x; i < out.count; i += kMaxExperts) out.groups[i] = {};
  for (int i = threadIdx.x; i < visits; i += kMaxExperts)
    out.visits[atomicAdd(&next[routing.choices[i].expert], 1)] = i;
}

// The grid is [rows][columns, four for each thread].
__global__ void combine_kernel(const Routing routing, const Combine args) {
  follow_previous();
  const int col = (blockIdx.y * kCombineThreads + threadIdx.x) * 4;
  if (blockIdx.x >= routing.batch->row_count || col >= args.width) return;
  auto* out = reinterpret_cast<float4*>(args.out + std::size_t{blockIdx.x} * args.width + col);
  const float4 before = args.accumulate ? *out : float4();
  float4 sum = {};
  const auto add = [&](float weight, const float* row) {
    const float4 more = *reinterpret_cast<const float4*>(row + col);
    sum = {sum.x + weight * more.x, sum.y + weight * more.y, sum.z + weight * more.z,
           sum.w + weight * more.w};
  };
#pragma unroll 4
  for (int k = 0; k < routing.chosen; ++k) {
    const std::size_t visit = std::size_t{blockIdx.x} * routing.chosen + k;
    add(routing.choices[visit].weight, args.results + visit * args.width);
  }
  if (args.shared) {
    add(args.shared_gate ? sigmoid(args.shared_gate[blockIdx.x * args.gate_pitch]) : 1,
        args.shared + std::size_t{blockIdx.x} * args.width);
  }
  *out = {before.x + sum.x, before.y + sum.y, before.z + sum.z, before.w + sum.w};
}

}  // namespace

void route(const Launch& launch, const Routing& routing, const Route& args, int rows) {
  start_small(launch, route_kernel, rows, round_up(routing.experts, 32), routing, args);
}

void sort_visits(const Launch& launch, const Routing& routing, const Groups& groups) {
  start_small(launch, sort_kernel, 1, kMaxExperts, routing, groups);
}

void combine(const Launch& launch, const Routing& routing, const Combine& args, int rows) {
  start_small(launch, combine_kernel, dim3(rows, ceil_div(args.width, 4 * kCombineThreads)),
              kCombineThreads, routing, args);
}

}  // namespace pd::cuda
