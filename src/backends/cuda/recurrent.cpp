#include "backends/cuda/recurrent.h"

namespace pd::cuda {

RecurrentLayers::RecurrentLayers(Pass& pass) : pass_(pass) {
  const auto room = [&](const auto& size_of_row) {
    return device_zeros<float>(pass.max_rows * most<LinearAttentionSpec>(pass.spec, size_of_row));
  };
  steps_ = room([](const LinearAttentionSpec& spec) { return round_up(2 * spec.heads, kPad); });
  mixed_ = room(mixed_width);
  y_ = room(&LinearAttentionSpec::v_dim);
  terms_ = room([](const LinearAttentionSpec& spec) { return spec.heads * kChunkTerms; });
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
  short_conv(pass_.next_launch(), args, pass_.grids().singles, pass_.grids().tiles);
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
  convolve_heads(pass_.next_launch(), conv, spec, grids.singles, grids.tiles);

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
                           .terms = terms_.get()};
  if (grids.singles > 0) recur_singles(pass_.next_launch(), args, grids.singles);
  if (grids.tiles > 0) recur_tiles(pass_.in_order(), args, grids.tiles);
  gated_norm(pass_.next_launch(),
             {spec, y_.get(), gates, conv.width, w.norm, pass_.mixed(), pass_.type()}, grids.rows);
}

}  // namespace pd::cuda
