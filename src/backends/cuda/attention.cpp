#include "backends/cuda/attention.h"

#include <algorithm>
#include <bit>
#include <climits>

namespace pd::cuda {

AttentionLayers::AttentionLayers(Pass& pass) : pass_(pass), layout_(pass.spec) {
  std::size_t projected = 0;
  std::size_t queries = 0;
  for (int layer = 0; layer < pass.spec.layer_count(); ++layer) {
    const Heads& heads = layout_.parts()[layer].heads;
    projected = std::max<std::size_t>(projected, pass.weights.layers[layer].attention.in.rows);
    queries = std::max<std::size_t>(queries, heads.heads * heads.padded_dim());
  }
  const std::size_t blocks = pass.in_order().gpu.multiprocessors;
  angles_ = device_zeros<float2>(pass.max_rows * pass.weights.first_pair.back());
  projected_ = device_zeros<float>(pass.max_rows * projected);
  partials_ = device_zeros<float>(blocks * kBlockHeads * (Heads::kMaxDim + 2));
  queries_ = device_zeros(pass.max_rows * queries * size_of(DType::kF16));
  attended_ = pass.allocate_rows(queries);
  arrivals_ = device_zeros<unsigned>(blocks);
}

// A context is split only as far as there are idle SMs, which also bounds the scratch.
int AttentionLayers::most_splits(const Heads& heads, int singles) const {
  return std::max(pass_.in_order().gpu.multiprocessors / (singles * heads.head_blocks()), 1);
}

int AttentionLayers::context_for(int singles, int longest) const {
  if (singles == 0) return 0;
  int least = INT_MAX;
  int most = 0;
  for (const auto& [heads, offset] : layout_.parts()) {
    least = std::min(least, positions_per_split(heads));
    most = std::max(most, positions_per_split(heads) * most_splits(heads, singles));
  }
  return std::clamp<int>(std::bit_ceil<unsigned>(longest), least, most);
}

void AttentionLayers::want_angles(Lookup& lookup) const {
  lookup.pairs = pass_.weights.first_pair.back();
  lookup.turns = reinterpret_cast<const float2*>(pass_.weights.turns);
  lookup.angles = angles_.get();
}

const void* AttentionLayers::run(const AttentionSpec& spec, int layer) {
  const DeviceWeights::Layer& weights = pass_.weights.layers[layer];
  const DeviceWeights::Attention& w = weights.attention;
  const std::vector<int>& first_pair = pass_.weights.first_pair;
  const Grids& grids = pass_.grids();
  const auto& [heads, kv_offset] = layout_.parts()[layer];
  const int kv_width = pass_.spec.kv_width(layer);
  const int values_at = spec.q_dim() + (spec.v_from_k ? 0 : kv_width);
  const Attention args = {.batch = grids.batch,
                          .heads = heads,
                          .kv_offset = kv_offset,
                          .shares_kv = spec.kv_from.has_value(),
                          .window = spec.window,
                          .scale = spec.scale(),
                          .growth = spec.query_growth,
                          .eps = pass_.spec.norm_eps,
                          .projected = projected_.get(),
                          .width = w.in.rows,
                          .values_at = values_at,
                          .gates_at = spec.gated ? values_at + kv_width : -1,
                          .angles = angles_.get() + first_pair[spec.rope],
                          .all_pairs = first_pair.back(),
                          .pairs = first_pair[spec.rope + 1] - first_pair[spec.rope],
                          .bias = w.bias,
                          .q_norm = w.q_norm,
                          .k_norm = w.k_norm,
                          .sinks = w.sinks,
                          .v_norm = spec.v_norm,
                          .out = attended_.get(),
                          .out_type = pass_.type(),
                          .queries = queries_.get(),
                          .partials = partials_.get(),
                          .arrivals = arrivals_.get()};

  pass_.project(w.in, pass_.normed(weights.mixer_norm), projected_.get());
  if (grids.singles > 0) {
    const int splits = std::min(ceil_div(grids.context, positions_per_split(heads)),
                                most_splits(heads, grids.singles));
    attend_singles(pass_.next_launch(), args, grids.singles, std::max(splits, 1));
  }
  if (grids.tiles > 0) attend_tiles(pass_.in_order(), args, grids.rows, grids.tiles);
  return attended_.get();
}

}  // namespace pd::cuda
