#include "backends/cuda/kernels/matvec_plan.h"

#include <algorithm>

namespace pd::cuda {
namespace {

constexpr int kDeclaredShared = 1536;
constexpr int kLeastSlots = 2;

int patches_of(const DeviceMatrix& weight, const Matvec& args) {
  return weight.patches_across() * (args.chosen.summed ? args.chosen.count : 1);
}

// Each further block goes to the part whose blocks have the most to read.
void share_blocks(std::span<MatvecPlan::Part> parts, int blocks) {
  const auto load = [](const MatvecPlan::Part& part) {
    return std::pair(part.blocks < part.weight.strips(),
                     part.layout.offset(ceil_div(part.weight.strips(), part.blocks), 0));
  };
  for (MatvecPlan::Part& part : parts) part.blocks = 1;
  for (int given = static_cast<int>(parts.size()); given < blocks; ++given) {
    MatvecPlan::Part& busiest = *std::ranges::max_element(parts, {}, load);
    busiest.blocks = std::min(busiest.blocks + 1, busiest.weight.strips());
  }
}

// About what arrives between the last fetch of one kernel and the first of the next.
MatvecPlan::Ahead plan_ahead(const DeviceMatrix& next, int blocks) {
  constexpr int kPieceBytes = 4096;
  const int budget = blocks * tune("M_AHEAD", 64) * 1024;
  if (!next.packed || budget == 0) return {};
  const int strip = next.layout().strip;
  const int strips = std::min(std::max(budget / strip, blocks), next.strips());
  const int bytes = std::min(budget / strips, strip);
  const int pieces = ceil_div(bytes, kPieceBytes);
  return {next.data, next.expert_bytes, strip, strips * pieces, pieces, bytes / pieces / 16 * 16};
}

}  // namespace

MatvecPlan plan_matvec(const Gpu& gpu, std::span<const DeviceMatrix> parts, const Matvec& args) {
  MatvecPlan plan = {.tokens = args.tokens > 1 && !args.chosen.choices ? kFewTokens : 1,
                     .bulk = gpu.hopper};
  const std::span mine = std::span(plan.parts).first(parts.size());
  int patch = 0;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    mine[i] = {parts[i], parts[i].layout()};
    patch = std::max(patch, mine[i].layout.patch);
  }
  const int products =
      (args.chosen.summed ? 1 : args.chosen.count) * ceil_div(args.tokens, plan.tokens);
  share_blocks(mine, std::min(gpu.multiprocessors, tune("M_SMS", 999)) / products);

  const int room = std::min(gpu.block_shared_bytes, tune("M_SHARED", 999999)) - kDeclaredShared;
  const int strip_sums = plan.tokens * kStripRows * static_cast<int>(sizeof(float));
  plan.warps = std::clamp(room / (kLeastSlots * patch + 16 * strip_sums), 1, std::min(tune("M_WARPS", 16), most_warps_for(plan.tokens)));
  const int each = room / plan.warps;
  const int most_strips = std::min((each - kLeastSlots * patch) / strip_sums, tune("M_STRIPS", 64));
  for (MatvecPlan::Part& part : mine) {
    const int strips = part.weight.strips();
    part.blocks *= ceil_div(strips, part.blocks * most_strips);
    part.strips = ceil_div(strips, part.blocks);
    part.blocks = ceil_div(strips, part.strips);
    part.first_block = plan.blocks;
    plan.blocks += part.blocks;
    const int sums = part.strips * strip_sums;
    part.slots = std::min({(each - sums) / part.layout.patch, tune("M_SLOTS", kMostWarpSlots),
                           ceil_div(part.strips * patches_of(part.weight, args), plan.warps)});
    plan.shared_bytes =
        std::max(plan.shared_bytes, plan.warps * (sums + part.slots * part.layout.patch));
  }
  plan.shared_bytes = std::max(plan.shared_bytes, std::min(room, tune("M_LEAST", 0)));
  if (gpu.hopper && plan.blocks <= gpu.multiprocessors) plan.ahead = plan_ahead(args.next, plan.blocks);
  return plan;
}

}  // namespace pd::cuda
