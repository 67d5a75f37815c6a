#include "backends/cuda/attention.h"

#include <algorithm>

namespace pd::cuda {

AttentionLayers::AttentionLayers(Pass& pass) : pass_(pass) {
  const std::size_t queries = most<AttentionSpec>(pass.spec, [](const AttentionSpec& spec) {
    return spec.heads * Heads{.dim = spec.head_dim}.padded_dim();
  });
  const std::size_t blocks = pass.in_order().gpu.multiprocessors;
  partials_ = device_zeros<float>(blocks * 2 * kBlockHeads * (Heads::kMaxDim + 2));
  queries_ = device_zeros(pass.max_rows * queries * size_of(DType::kF16));
  arrivals_ = device_zeros<unsigned>(blocks);
}

int AttentionLayers::most_splits(const Heads& heads, const Gpu& gpu, Runs runs) {
  return std::max(gpu.multiprocessors / blocks_per_split(heads, runs), 1);
}

void AttentionLayers::run(const AttentionSpec& spec, int layer) {
  const DeviceWeights::Layer& weights = pass_.weights.layers[layer];
  const DeviceWeights::Attention& w = weights.attention;
  const Grids& grids = pass_.grids();
  const Heads& heads = pass_.layout.parts()[layer].heads;
  const int kv_width = pass_.spec.kv_width(layer);
  const int values_at = spec.q_dim() + (spec.v_from_k ? 0 : kv_width);
  const Attention args = {.batch = grids.batch,
                          .heads = heads,
                          .place = pass_.layout.parts()[layer].place,
                          .shares_kv = spec.kv_from.has_value(),
                          .window = spec.window,
                          .scale = spec.scale(),
                          .growth = spec.query_growth,
                          .eps = pass_.spec.norm_eps,
                          .projected = pass_.projected(),
                          .width = weights.mixer_in.rows,
                          .values_at = values_at,
                          .gates_at = spec.gated ? values_at + kv_width : -1,
                          .angles = pass_.angles(spec.rope),
                          .all_pairs = pass_.weights.first_pair.back(),
                          .pairs = pass_.spec.ropes[spec.rope].dim() / 2,
                          .bias = w.bias,
                          .q_norm = w.q_norm,
                          .k_norm = w.k_norm,
                          .sinks = w.sinks,
                          .v_norm = spec.v_norm,
                          .out = pass_.mixed(),
                          .out_type = pass_.type(),
                          .queries = queries_.get(),
                          .partials = partials_.get(),
                          .arrivals = arrivals_.get()};

  pass_.project(weights.mixer_in, pass_.normed(weights.mixer_norm), pass_.projected());
  if (grids.singles > 0) {
    const int splits = std::min(ceil_div(grids.context, positions_per_split(heads)),
                                most_splits(heads, pass_.in_order().gpu, grids.runs));
    attend_singles(pass_.next_launch(), args, grids.runs, std::max(splits, 1));
  }
  if (grids.tiles > 0)
    attend_tiles(pass_.next_launch(), args, grids.rows, grids.tiles, grids.short_tiles);
}

}  // namespace pd::cuda
