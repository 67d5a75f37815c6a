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
  const float scale = real && args.scales ? args.scales[expert] : 1;
  const int width = round_up(routing.experts, +kPad);
  follow_previous();

  float score = real ? args.logits[blockIdx.x * width + expert] + bias : -INFINITY;
  // It then has a rank, and still spoils every weight.
  if (isnan(score)) score = INFINITY;
  scores[expert] = score;
  __syncthreads();
  int rank = 0;
  float best = score;
#pragma unroll 8
  for (int other = 0; other < width; ++other) {
    rank += scores[other] > score || (scores[other] == score && other < expert);
    best = fmaxf(best, scores[other]);
  }
  const bool chosen = rank < routing.chosen;
  const float share = __expf(score - best);
  const float total = block_sum(chosen || !args.normalised ? share : 0);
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
#pragma unroll 4
  for (int k = 0; k < routing.chosen; ++k) {
    const std::size_t visit = std::size_t{blockIdx.x} * routing.chosen + k;
    const float weight = routing.choices[visit].weight;
    const float4 result = *reinterpret_cast<const float4*>(args.results + visit * args.width + col);
    sum = {sum.x + weight * result.x, sum.y + weight * result.y, sum.z + weight * result.z,
           sum.w + weight * result.w};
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
