#include "backends/cuda/kernels/tile_plan.h"

#include <algorithm>
#include <limits>

namespace pd::cuda {
namespace {

constexpr int kSpareShared = 3 << 10;  // for alignment, and what the kernel declares

// Microseconds on an H100.
struct Costs {
  double patch = 0;  // for a tile's next 256 columns
  double job = 0;
  double joining = 0;  // if a tile is split,
  double part = 0;     // and then for each part
};

Costs costs_of(const TilePlan& plan) {
  if (plan.tokens == kFewVisits)
    return plan.warps == kTileWarps ? Costs{1.1, 1, 2.5, 0.3} : Costs{1.6, 1, 2.5, 0.5};
  const double share = static_cast<double>(plan.group_size) / kManyVisits;
  return {1.5 + 1.3 * share, 0.5 + 2 * share, 1.5 + 2 * share, 0.3 + 1.5 * share};
}

// Completes a plan whose tile is chosen, and returns how long it would take.
double schedule(TilePlan& plan, const Gpu& gpu, const Product& args) {
  const int across = args.weight.patches_across();
  const int sms = gpu.multiprocessors;
  plan.groups = args.groups.groups ? args.groups.count : ceil_div(args.tokens, plan.group_size);
  plan.row_tiles = ceil_div(args.weight.strips(), plan.warps);
  const int tiles = plan.groups * plan.row_tiles;
  const int rest = tiles % sms;
  const bool may_split = args.scratch.sums && !args.groups.groups && rest > 0;
  const int most_splits =
      may_split ? std::min(across, SplitScratch::kPartsPerSm * gpu.multiprocessors / rest) : 1;

  const Costs costs = costs_of(plan);
  double least = std::numeric_limits<double>::infinity();
  for (int splits = 1; splits <= std::max(most_splits, 1); ++splits) {
    const double time =
        ceil_div(rest * splits, sms) * (costs.job + costs.patch * ceil_div(across, splits)) +
        (splits > 1 ? costs.joining + splits * costs.part : 0);
    if (time >= least) continue;
    least = time;
    plan.splits = splits;
  }
  plan.whole_tiles = plan.splits > 1 ? tiles - rest : tiles;
  plan.jobs = tiles + rest * (plan.splits - 1);
  plan.blocks = std::min(plan.jobs, sms);
  const int rounds = tiles / sms;
  return least + rounds * (costs.job + costs.patch * across);
}

// With over half of it, a block has its SM to itself.
void share_memory(TilePlan& plan, const Gpu& gpu) {
  const int patches = plan.warps * plan.layout.patch;
  const int each = spans_per_slot(plan.tokens, gpu.warpgroups);
  const int spans = each * plan.tokens * kSpanCols * 2;
  const int room = gpu.block_shared_bytes - kSpareShared;
  plan.patch_slots = std::clamp((room - (kPatchSpans / each + 1) * spans) / patches, 2, 4);
  if (2 * (patches + spans) > room) plan.patch_slots = 1;
  plan.span_slots = std::min((room - plan.patch_slots * patches) / spans, kMostSlots);
  plan.shared_bytes =
      std::max(plan.patch_slots * patches + plan.span_slots * spans, gpu.block_shared_bytes / 2);
}

}  // namespace

TilePlan plan_tiles(const Gpu& gpu, const Product& args) {
  TilePlan best;
  double least = std::numeric_limits<double>::infinity();
  for (const int size : {kFewVisits, kPlainVisits, kManyVisits}) {
    if (args.groups.groups && size != args.groups.size) continue;
    const bool few = size == kFewVisits;
    for (const int warps : {kTileWarps, kTallTileWarps}) {
      if (warps == kTallTileWarps ? !gpu.warpgroups : gpu.warpgroups && !few) continue;
      TilePlan plan = {.warps = warps,
                       .tokens = few ? kFewVisits : kManyVisits,
                       .group_size = size,
                       .layout = args.weight.layout(),
                       .bulk = gpu.hopper};
      const double time = schedule(plan, gpu, args);
      if (time < least) best = plan;
      least = std::min(least, time);
    }
    if (!args.groups.groups && args.tokens <= size) break;
  }
  share_memory(best, gpu);
  return best;
}

}  // namespace pd::cuda
