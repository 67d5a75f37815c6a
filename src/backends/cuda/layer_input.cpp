#include "backends/cuda/layer_input.h"

namespace pd::cuda {

LayerInputs::LayerInputs(Pass& pass) : pass_(pass) {
  if (!pass.spec.layer_input) return;
  const int width = round_up(pass.spec.layer_input->width, kPad);
  embedded_ = device_zeros<float>(pass.max_rows * pass.hidden_width);
  looked_up_ = device_zeros<float>(pass.max_rows * pass.weights.input_table.cols);
  projected_ = device_zeros<float>(pass.max_rows * width);
  gate_ = device_zeros<float>(pass.max_rows * width);
  mixed_ = pass.allocate_rows(width);
}

void LayerInputs::look_up(Lookup embedding) {
  if (!pass_.spec.layer_input) return;
  embedding.out = embedded_.get();
  pass_.look_up(pass_.weights.embedding, embedding);
  pass_.look_up(pass_.weights.input_table, {.out = looked_up_.get()});
}

void LayerInputs::run(const LayerInputSpec& spec, int layer) {
  const DeviceWeights::Layer& w = pass_.weights.layers[layer];
  pass_.project(w.input.projection, {embedded_.get(), pass_.spec.hidden}, projected_.get());
  pass_.project(w.input.gate, pass_.normed(nullptr), gate_.get());
  mix_layer_input(pass_.next_launch(),
                  {spec, projected_.get(), gate_.get(), pass_.weights.input_norm,
                   looked_up_.get() + (pass_.weights.part.first_layer + layer) * spec.width,
                   pass_.weights.input_table.cols, mixed_.get(), pass_.type()},
                  pass_.rows());
  pass_.add(w.input.out, {mixed_.get()},
            {.norm = w.input.out_norm, .eps = pass_.spec.norm_eps, .scale = w.scale});
}

}  // namespace pd::cuda
