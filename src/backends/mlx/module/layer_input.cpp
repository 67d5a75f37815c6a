#include "backends/mlx/module/layer_input.h"

namespace pd::mlx {

mx::array look_up_table(const Model& model, std::span<const Token> tokens) {
  const Matrix& table = model.input_table;
  mx::array rows = allocate({static_cast<int>(tokens.size()), table.cols}, DType::kF32);
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    table.read_row(tokens[i], rows.data<float>() + i * table.cols);
  }
  return rows * model.spec.layer_input->table_scale;
}

LayerInput::LayerInput(int layer, const Model& model, Loading& loading)
    : columns_{(model.part.first_layer + layer) * model.spec.layer_input->width,
               (model.part.first_layer + layer + 1) * model.spec.layer_input->width},
      projection_({model.layers[layer].input.projection}, loading.inner(), loading.pool),
      gate_({model.layers[layer].input.gate}, loading.inner(), loading.pool),
      out_({model.layers[layer].input.out}, loading.inner(), loading.pool),
      projection_norm_{upload(model.input_norm), model.spec.layer_input->projection_eps},
      out_norm_(loading.norm(model.layers[layer].input.out_norm)),
      gating_(loading.shared_gating(model.spec.layer_input->activation, mx::float32)) {}

// None of the three products has a normalised input.
mx::array LayerInput::operator()(const mx::array& x, const TokenRows& tokens) const {
  const mx::array own =
      projection_norm_(projection_.unbounded(tokens.embedded)) + part(tokens.table, 1, columns_);
  return out_norm_(out_.unbounded(gating_(gate_.unbounded(x), own)));
}

}  // namespace pd::mlx
