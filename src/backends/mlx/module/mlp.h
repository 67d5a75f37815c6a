#pragma once

#include <optional>
#include <span>

#include "backends/mlx/module/linear.h"
#include "backends/mlx/module/loading.h"
#include "model/layer_weights.h"

namespace pd::mlx {

// An MLP; or those of a layer's experts, of which each row picks one.
class Mlp {
 public:
  // With `unbounded`, what goes into and comes out of the down product may outgrow f16 even if the
  // weights are f16. With quantised weights or a squared ReLU, it always may.
  Mlp(const MlpSpec& spec, std::span<const MlpWeights> each, bool unbounded, Loading& loading);

  // The type that a down matrix is kept in, in a model that computes in `type`.
  static DType down_type(const Matrix& down, DType type);

  // From normalised [rows, hidden].
  mx::array operator()(const mx::array& x, const Picks* picks = nullptr) const;

 private:
  bool unbounded_;
  bool has_gate_;
  Linear gate_up_;
  Linear down_;
  Elementwise gating_;                                 // gives what `down_` takes
  std::optional<mx::array> gate_up_bias_, down_bias_;  // only experts', one after the other
};

}  // namespace pd::mlx
