// Which experts each token visits, the visits sorted by expert, and the sum of their results.

#include "backends/cuda/kernels/common.cuh"
#include "backends/cuda/kernels/experts.h"

namespace pd::cuda {
namespace {

constexpr int kRouteWarps = 4;
constexpr int kSortThreads = kMaxExperts;  // one for each
constexpr int kCombineThreads = 128;

// A warp takes a row, and a lane kMine of its experts. The best that is left is chosen in turn.
template <int kMine>
__global__ void route_kernel(const Routing routing, const Route args, int rows) {
  __shared__ float all_shares[kRouteWarps][kMine * 32];
  __shared__ int all_chosen[kRouteWarps][kMine * 32];
  float* shares = all_shares[threadIdx.x / 32];
  int* chosen = all_chosen[threadIdx.x / 32];
  const int lane = threadIdx.x % 32;
  const int row = blockIdx.x * kRouteWarps + threadIdx.x / 32;
  const int experts = routing.experts - args.adds_shared;
  const int count = routing.chosen - args.adds_shared;
  const auto load = [&](const float* from, float (&to)[kMine]) {
#pragma unroll
    for (int i = 0; i < kMine; ++i) to[i] = from ? from[min(i * 32 + lane, experts - 1)] : 0;
  };
  let_next_start();
  float biases[kMine];
  float choice_biases[kMine];
  load(args.bias, biases);
  load(args.choice_bias, choice_biases);
  wait_for_previous();
  if (row >= rows) return;

  float logits[kMine];
  load(args.logits + row * args.width, logits);
  const float gate =
      args.adds_shared && args.shared_gated ? args.logits[row * args.width + experts] : INFINITY;
  unsigned ranks[kMine];  // 0 once chosen
#pragma unroll
  for (int i = 0; i < kMine; ++i) {
    const float logit = logits[i] + biases[i];
    const float share = args.choice_bias ? sigmoid(logit) : logit;
    const float score = share + choice_biases[i];
    // A NaN is chosen, and spoils the result.
    ranks[i] = i * 32 + lane < experts ? rank_of(isnan(score) ? INFINITY : score) : 0;
    shares[i * 32 + lane] = isnan(score) ? NAN : share;
  }
#pragma unroll 1
  for (int k = 0; k < count; ++k) {
    unsigned top = 0;
#pragma unroll
    for (const unsigned rank : ranks) top = max(top, rank);
    top = __reduce_max_sync(kAllLanes, top);
    int expert = kMaxExperts;
#pragma unroll
    for (int i = 0; i < kMine; ++i)
      expert = min(expert, ranks[i] == top ? i * 32 + lane : kMaxExperts);
    expert = __reduce_min_sync(kAllLanes, expert);
#pragma unroll
    for (int i = 0; i < kMine; ++i) ranks[i] = i * 32 + lane == expert ? 0 : ranks[i];
    if (lane == 0) chosen[k] = expert;
  }
  __syncwarp();

  const float best = shares[chosen[0]];
  const auto share_of = [&](int expert) {
    return args.choice_bias ? shares[expert] : __expf(shares[expert] - best);
  };
  float total = 0;
#pragma unroll 1
  for (int i = lane; i < (args.normalised ? count : experts); i += 32)
    total += share_of(args.normalised ? chosen[i] : i);
  total = warp_sum(total);
  if (args.choice_bias) total = args.normalised ? total + ExpertsSpec::kLeastSum : 1;
  Choice* choices = routing.choices + row * routing.chosen;
#pragma unroll 1
  for (int k = lane; k < count; k += 32) {
    const float scale = args.scale * (args.scales ? args.scales[chosen[k]] : 1);
    choices[k] = {chosen[k], __fdividef(scale * share_of(chosen[k]), total)};
  }
  if (args.adds_shared && lane == 0) choices[count] = {experts, sigmoid(gate)};
}

// One block, which sorts by counting.
__global__ void __launch_bounds__(kSortThreads)
    sort_kernel(const Routing routing, const Groups out) {
  __shared__ int next[kMaxExperts];
  __shared__ int2 of_warps[32];
  const int expert = threadIdx.x;
  const int lane = threadIdx.x % 32;
  const int visits = routing.batch->row_count * routing.chosen;
  next[expert] = 0;
  __syncthreads();
  follow_previous();
  const auto each_visit = [&](const auto& use) {
#pragma unroll 8
    for (int i = threadIdx.x; i < visits; i += kSortThreads) use(i, routing.choices[i].expert);
  };
  each_visit([&](int, int chosen) { atomicAdd(&next[chosen], 1); });
  __syncthreads();

  // The visits and the groups of the experts up to this one.
  const int count = next[expert];
  const int groups = ceil_div(count, out.size);
  int2 so_far = {count, groups};
#pragma unroll
  for (int offset = 1; offset < 32; offset *= 2) {
    const int2 before = {__shfl_up_sync(kAllLanes, so_far.x, offset),
                         __shfl_up_sync(kAllLanes, so_far.y, offset)};
    if (lane >= offset) so_far = {so_far.x + before.x, so_far.y + before.y};
  }
  if (lane == 31) of_warps[expert / 32] = so_far;
  __syncthreads();
  const int2 earlier = lane < expert / 32 ? of_warps[lane] : int2();
  const int first = so_far.x + __reduce_add_sync(kAllLanes, earlier.x) - count;
  int group = so_far.y + __reduce_add_sync(kAllLanes, earlier.y) - groups;
  const int used = __reduce_add_sync(kAllLanes, of_warps[lane].y);
  next[expert] = first;
  for (int done = 0; done < count; done += out.size)
    out.groups[group++] = {expert, first + done, min(count - done, out.size)};
  for (int i = used + threadIdx.x; i < out.count; i += kSortThreads) out.groups[i] = {};
  __syncthreads();
  each_visit([&](int visit, int chosen) { out.visits[atomicAdd(&next[chosen], 1)] = visit; });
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
    const float weight = routing.choices[visit].weight;
    if (!args.from_host || weight != 0) add(weight, args.results + visit * args.width);
  }
  if (args.from_host) {
    const auto host = [&](int i) {
      return i < args.host_width ? __ldcv(args.from_host + blockIdx.x * args.host_width + i) : 0;
    };
    sum = {sum.x + host(col), sum.y + host(col + 1), sum.z + host(col + 2), sum.w + host(col + 3)};
  }
  if (args.shared) {
    add(args.shared_gate ? sigmoid(args.shared_gate[blockIdx.x * args.gate_pitch]) : 1,
        args.shared + std::size_t{blockIdx.x} * args.width);
  }
  *out = {before.x + sum.x, before.y + sum.y, before.z + sum.z, before.w + sum.w};
}

}  // namespace

void route(const Launch& launch, const Routing& routing, const Route& args, int rows) {
  const int mine = ceil_div(routing.experts - args.adds_shared, 32);
  const auto kernel = mine <= 4 ? route_kernel<4> : mine <= 8 ? route_kernel<8> : route_kernel<32>;
  start_small(launch, kernel, ceil_div(rows, kRouteWarps), kRouteWarps * 32, routing, args, rows);
}

void sort_visits(const Launch& launch, const Routing& routing, const Groups& groups) {
  start_small(launch, sort_kernel, 1, kSortThreads, routing, groups);
}

void combine(const Launch& launch, const Routing& routing, const Combine& args, int rows) {
  start_small(launch, combine_kernel, dim3(rows, ceil_div(args.width, 4 * kCombineThreads)),
              kCombineThreads, routing, args);
}

}  // namespace pd::cuda
