#include "backends/cuda/kernels/matvec_plan.h"

#include <algorithm>
#include <climits>
#include <vector>

namespace pd::cuda {
namespace {

constexpr int kDeclaredShared = 1536;

// These fill the bus. With more on their way, every other load waits longer behind them.
constexpr int kPatchesInFlight = 32;

// A small product leaves some SMs to the kernels after it, which then get ready while it runs.
bool is_small(const Gpu& gpu, std::span<const DeviceMatrix> weights, const Matvec& args) {
  std::size_t bytes = 0;
  for (const DeviceMatrix& weight : weights) bytes += weight.bytes() * args.chosen.count;
  return args.tokens == 1 && is_small_product(gpu, bytes);
}

// Each further block goes to the part whose blocks have the most to read.
std::vector<int> share_blocks(std::span<const DeviceMatrix> weights, int blocks) {
  std::vector<int> shares(weights.size(), 1);
  const auto load = [&](const int& share) {
    const DeviceMatrix& weight = weights[&share - shares.data()];
    return share < weight.strips() ? weight.layout().offset(ceil_div(weight.strips(), share), 0)
                                   : 0;
  };
  for (int given = static_cast<int>(shares.size()); given < blocks; ++given)
    ++*std::ranges::max_element(shares, {}, load);
  return shares;
}

}  // namespace

MatvecPlan plan_matvec(const Gpu& gpu, std::span<const DeviceMatrix> weights, const Matvec& args) {
  const bool alone = args.tokens == 1 || args.chosen.choices;
  MatvecPlan plan = {.tokens = alone ? 1 : std::min(round_up(args.tokens, kQuadTokens), kFewTokens),
                     .bulk = gpu.hopper};
  std::ranges::fill(plan.first_block, INT_MAX);
  const int terms = args.chosen.summed ? args.chosen.count : 1;
  const int products = args.chosen.count / terms * ceil_div(args.tokens, plan.tokens);
  const bool small = is_small(gpu, weights, args);
  const int multiprocessors = !small         ? gpu.multiprocessors
                              : args.sms > 0 ? args.sms
                                             : gpu.multiprocessors - gpu.multiprocessors / 4;
  const std::vector<int> shares = share_blocks(weights, multiprocessors / products);

  const int room = (gpu.block_shared_bytes - kDeclaredShared) / kMatvecWarps;
  const int strip_sums = plan.tokens * kStripRows * static_cast<int>(sizeof(float));
  for (std::size_t i = 0; i < weights.size(); ++i) {
    MatvecPlan::Part& part = plan.parts[i];
    part = {
        .across = weights[i].patches_across(), .layout = weights[i].layout(), .weight = weights[i]};
    const int strips = weights[i].strips();
    const int columns = part.across * terms;
    const int patch = part.layout.patch;
    const int for_sums = room - patch * (room >= 2 * patch + 8 * strip_sums ? 2 : 1);
    // A thread finishes one row.
    const int most = std::min(
        {for_sums / strip_sums, 32 * kMatvecWarps / columns, 32 * kMatvecWarps / kStripRows});
    part.strips = ceil_div(strips, shares[i] * ceil_div(strips, shares[i] * most));
    part.patches = part.strips * columns;
    const int sums = part.strips * strip_sums;
    // One without a norm follows a mixer, during which the bus is idle.
    const bool all_at_once = part.patches <= kPatchesInFlight * 3 / 2 ||
                             (small && (args.sms > 0 || (!args.norm && !args.chosen.choices)));
    part.slots = std::min({(room - sums) / patch, kMostWarpSlots,
                           ceil_div(all_at_once ? part.patches : kPatchesInFlight, kMatvecWarps)});
    plan.shared_bytes = std::max(plan.shared_bytes, kMatvecWarps * (sums + part.slots * patch));
    plan.first_block[i] = plan.blocks;
    plan.blocks += ceil_div(strips, part.strips);
  }
  return plan;
}

}  // namespace pd::cuda
