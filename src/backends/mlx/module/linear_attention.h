#pragma once

#include <optional>
#include <span>

#include "backends/mlx/module/convolution.h"
#include "backends/mlx/module/linear.h"
#include "backends/mlx/module/loading.h"
#include "backends/mlx/module/recurrence.h"

namespace pd::mlx {

// One layer's Gated DeltaNet or Mamba-2. All between its two products is in f32.
class LinearAttention {
 public:
  LinearAttention(int layer, const LinearAttentionSpec& spec, const RecurrentWeights& w,
                  Loading& loading);

  // From normalised [rows, hidden]. Also adds to each segment's states.
  mx::array operator()(const mx::array& x, std::span<const Segment> segments) const;

 private:
  bool delta() const { return spec_.rule == LinearAttentionSpec::Rule::kDelta; }
  // [rows, heads * n] or [rows, key_heads * n], with the Recurrence's two axes of heads.
  mx::array as_heads(const mx::array& x, int heads) const;
  // One segment's y as [rows, v_dim], with any skip. The others are its rows too.
  mx::array mix(const mx::array& qkv, const mx::array& log_decay, const mx::array& strength,
                const Segment& segment) const;
  mx::array rms(const mx::array& y) const;

  int layer_;
  const LinearAttentionSpec& spec_;
  bool unbounded_;  // whether the result may outgrow f16
  Linear in_;       // q, k, v, the gate, the step, and any strength
  Convolution convolve_;
  Recurrence recur_;
  Linear out_;
  mx::array step_bias_, rate_;           // [heads]
  mx::array norm_weight_;                // [v_dim]
  std::optional<mx::array> skip_;        // by head
  std::optional<Norm> q_unit_, k_unit_;  // with the delta rule
  Elementwise step_, gating_;
  Kernel add_skip_;
};

}  // namespace pd::mlx
