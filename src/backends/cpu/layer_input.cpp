#include "backends/cpu/layer_input.h"

namespace pd::cpu {

void LayerInputs::begin() {
  const Matrix& table = batch_.model.input_table;
  looked_up_.reshape(batch_.size(), table.cols);
  int row = 0;
  for (const Segment& segment : batch_.segments) {
    for (const Token token : segment.tokens) table.read_row(token, looked_up_.row(row++));
  }
}

void LayerInputs::run(const LayerInputSpec& spec, int layer) {
  const Weights::Layer& w = batch_.weights->layer(layer);
  const Kernels& kernels = batch_.kernels;
  Projector& projector = batch_.projector;
  const int rows = batch_.size();
  const int width = spec.width;
  projector.add(projector.add_input({batch_.embedded.data(), rows}), w.input_projection,
                {input_.reshape(rows, width)});
  projector.add(projector.add_input({batch_.hidden.data(), rows}), w.input_gate,
                {gate_.reshape(rows, width)});
  projector.run();

  batch_.for_each_row([&](int row) {
    float* input = input_.row(row);
    const float* own =
        looked_up_.row(batch_.rows[row].origin) + (batch_.model.part.first_layer + layer) * width;
    kernels.rms_norm(input, batch_.model.input_norm.data(), width, spec.projection_eps, input);
    kernels.add_scaled(input, own, spec.table_scale, width);
    kernels.activate(spec.activation, gate_.row(row), input, width);
  });
  projector.project({gate_.data(), rows}, w.input_out, {branch_.reshape(rows, batch_.spec.hidden)});
  batch_.add_normed(branch_, batch_.model.layers[layer].input.out_norm, batch_.spec.norm_eps);
}

}  // namespace pd::cpu
