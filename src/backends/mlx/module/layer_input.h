#pragma once

#include <span>

#include "backends/mlx/module/linear.h"
#include "backends/mlx/module/loading.h"
#include "model/model.h"

namespace pd::mlx {

// What the layers' own inputs are made from, for the rows of a batch.
struct TokenRows {
  mx::array embedded;  // [rows, hidden]
  mx::array table;     // [rows, layers * width], with the table's scale
};

// TokenRows::table. The whole table, which can be half of a model, stays on the host.
mx::array look_up_table(const Model& model, std::span<const Token> tokens);

// One layer's part of a LayerInputSpec.
class LayerInput {
 public:
  LayerInput(int layer, const Model& model, Loading& loading);

  // What to add to the residual `x`.
  mx::array operator()(const mx::array& x, const TokenRows& tokens) const;

 private:
  Range columns_;  // of the table
  Linear projection_, gate_, out_;
  Norm projection_norm_, out_norm_;
  Elementwise gating_;
};

}  // namespace pd::mlx
