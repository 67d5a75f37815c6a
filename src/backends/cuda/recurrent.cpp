#include "backends/cuda/recurrent.h"

namespace pd::cuda {

RecurrentLayers::RecurrentLayers(Pass& pass) : pass_(pass) {
  using Spec = LinearAttentionSpec;
  steps_ = pass.room<Spec>([](const Spec& spec) { return round_up(2 * spec.heads, kPad); });
  mixed_ = pass.room<Spec>(mixed_width);
  y_ = pass.room<Spec>(&Spec::v_dim);
  terms_ = pass.room<Spec>([](const Spec& spec) { return spec.heads * kChunkTerms; });
  arrivals_ = pass.room<Spec, unsigned>(&Spec::key_heads);
}

Convolve RecurrentLayers::project(const ConvSpec& spec, int layer) {
  const DeviceWeights::Layer& w = pass_.weights.layers[layer];
  pass_.project(w.mixer_in, pass_.normed(w.mixer_norm), pass_.projected());
  return {.batch = pass_.grids().batch,
          .layer = layer,
          .spec = spec,
          .weights = w.recurrent.conv,
          .bias = w.recurrent.conv_bias,
          .projected = pass_.projected(),
          .width = w.mixer_in.rows};
}

void RecurrentLayers::run(const ShortConvSpec& spec, int layer) {
  Convolve args = project(spec.conv, layer);
  args.out = pass_.mixed();
  args.out_width = round_up(spec.conv.channels, kPad);
  args.out_type = pass_.type();
  short_conv(pass_.next_launch(), args, pass_.grids().runs.count, pass_.grids().tiles);
}

void RecurrentLayers::run(const LinearAttentionSpec& spec, int layer) {
  const DeviceWeights::Layer& weights = pass_.weights.layers[layer];
  const DeviceWeights::Recurrent& w = weights.recurrent;
  const Grids& grids = pass_.grids();
  const bool steps_apart = w.steps.rows > 0;
  if (steps_apart) pass_.project(w.steps, pass_.normed(weights.mixer_norm), steps_.get());
  Convolve conv = project(spec.conv(), layer);
  conv.out = mixed_.get();
  conv.out_width = mixed_width(spec);

  const float* gates = conv.projected + conv.spec.channels;
  const Recurrence args = {.batch = grids.batch,
                           .layer = layer,
                           .spec = spec,
                           .state_offset = conv.spec.state_size(),
                           .mixed = mixed_.get(),
                           .steps = steps_apart ? steps_.get() : gates + spec.v_dim(),
                           .steps_width = steps_apart ? w.steps.rows : conv.width,
                           .step_bias = w.step_bias,
                           .rate = w.rate,
                           .skip = w.skip,
                           .y = y_.get(),
                           .terms = terms_.get(),
                           .arrivals = arrivals_.get()};
  const GatedNorm norm = {grids.batch, spec,   y_.get(),      gates,
                          conv.width,  w.norm, pass_.mixed(), pass_.type()};
  if (grids.singles > 0) recur_singles(pass_.next_launch(), conv, args, norm, grids.runs);
  if (grids.tiles > 0) {
    convolve_heads(pass_.next_launch(), conv, spec, grids.tiles);
    recur_tiles(pass_.next_launch(), args, grids.tiles);
  }
  if (grids.tiles > 0 || !norms_its_singles(spec))
    gated_norm(pass_.next_launch(), norm, grids.rows);
}

}  // namespace pd::cuda
