#pragma once

#include <optional>

#include "backends/mlx/module/mlp.h"

namespace pd::mlx {

// One layer's experts. The routes never leave the device.
class Experts {
 public:
  // The weights must be stackable.
  Experts(const ExpertsSpec& spec, const LayerWeights& w, Loading& loading);

  // Whether all the experts store each of their three matrices alike.
  static bool stackable(const ExpertsWeights& w);

  // `input` is the residual `x` after the feed-forward's norm.
  mx::array operator()(const mx::array& x, const mx::array& input) const;

 private:
  struct Dense {
    Mlp mlp;
    Norm output_norm, router_norm, experts_norm, experts_output_norm;
    mx::array scales;  // [count]
  };

  // Each [rows, chosen].
  struct Routes {
    mx::array experts, shares;
  };

  Routes route(const mx::array& router_input) const;
  mx::array shared_result(const mx::array& input) const;
  mx::array routed_sum(const mx::array& router_input, const mx::array& input) const;
  // [rows, hidden] and [rows, chosen] to [rows * chosen, hidden].
  mx::array visit(const mx::array& input, const mx::array& chosen) const;

  const ExpertsSpec& spec_;
  Linear router_;  // in f32, since rounding changes routes
  std::optional<mx::array> router_bias_, choice_bias_;
  Mlp each_;
  std::optional<Dense> dense_;
  std::optional<Mlp> shared_;
  std::optional<mx::array> shared_gate_;  // [hidden]
};

}  // namespace pd::mlx
