#include "backends/cuda/latent_attention.h"

#include <algorithm>

namespace pd::cuda {
namespace {

using Spec = LatentAttentionSpec;

int widest_heads(const Spec& spec) {
  return spec.heads * round_up(std::max({spec.plain_dim, spec.latent, spec.value_dim}), kPad);
}

}  // namespace

LatentLayers::LatentLayers(Pass& pass)
    : pass_(pass),
      visits_(pass, most<Spec>(pass.spec, &Spec::heads), most<Spec>(pass.spec, &Spec::heads)) {
  q_down_ = pass.room<Spec>([](const Spec& spec) { return round_up(spec.q_rank, kPad); });
  q_ = pass.room<Spec>([](const Spec& spec) {
    return round_up(spec.heads * (spec.plain_dim + spec.rope_dim), kPad);
  });
  head_in_ = pass.allocate_rows(most<Spec>(pass.spec, widest_heads));
  head_out_ = pass.room<Spec>(widest_heads);
  const std::size_t parts =
      std::max<std::size_t>(pass.max_rows, pass.in_order().gpu.multiprocessors);
  partials_ =
      device_zeros<float>(parts * most<Spec>(pass.spec, &Spec::heads) * (kMaxLatentRow + 2));
}

int LatentLayers::most_splits(int heads, const Gpu& gpu, int singles) {
  return std::max(gpu.multiprocessors / (singles * ceil_div(heads, kLatentBlockVisits)), 1);
}

void LatentLayers::run(const Spec& spec, int layer) {
  const DeviceWeights::Layer& weights = pass_.weights.layers[layer];
  const DeviceWeights::Latent& w = weights.latent;
  const Grids& grids = pass_.grids();
  Pass::Input input = pass_.normed(weights.mixer_norm);
  pass_.project(weights.mixer_in, input, pass_.projected());
  if (spec.q_rank > 0) {
    pass_.project(w.q_down, input, q_down_.get());
    input = {q_down_.get(), spec.q_rank, w.q_norm};
  }
  pass_.project(w.q, input, q_.get());

  const LatentAttention args = {.batch = grids.batch,
                                .spec = spec,
                                .place = pass_.layout.parts()[layer].place,
                                .coded = pass_.layout.parts()[layer].heads.coded,
                                .eps = pass_.spec.norm_eps,
                                .angles = pass_.angles(spec.rope),
                                .all_pairs = pass_.weights.first_pair.back(),
                                .kv = pass_.projected(),
                                .latent_norm = w.latent_norm,
                                .q = q_.get(),
                                .q_width = w.q.rows,
                                .absorbed = head_out_.get(),
                                .out = head_in_.get(),
                                .out_type = pass_.type(),
                                .partials = partials_.get()};
  const auto multiply_heads = [&](const Projection& weight) {
    visits_.multiply(
        {.weight = weight, .input = {head_in_.get()}, .by_visit = true, .out = head_out_.get()});
  };
  store_latents(pass_.next_launch(), args, visits_.choices(), grids.rows);
  visits_.begin(spec.heads, spec.heads, {&w.k_up, &w.v_up});
  move_heads(pass_.next_launch(),
             {spec.heads,
              spec.plain_dim,
              q_.get(),
              {spec.plain_dim, w.q.rows},
              head_in_.get(),
              {w.k_up.cols, spec.heads * w.k_up.cols},
              pass_.type()},
             grids.rows);
  multiply_heads(w.k_up);

  if (grids.singles > 0) {
    const int splits = std::min(ceil_div(grids.context, kLatentsPerSplit),
                                most_splits(spec.heads, pass_.in_order().gpu, grids.singles));
    attend_latent_singles(pass_.next_launch(), args, grids.singles, std::max(splits, 1));
  }
  if (grids.tiles > 0) attend_latent_tiles(pass_.in_order(), args, grids.tiles);

  multiply_heads(w.v_up);
  move_heads(pass_.next_launch(),
             {spec.heads,
              spec.value_dim,
              head_out_.get(),
              {w.v_up.rows, spec.heads * w.v_up.rows},
              pass_.mixed(),
              {spec.value_dim, weights.mixer_out.cols},
              pass_.type()},
             grids.rows);
}

}  // namespace pd::cuda
