#pragma once

#include <optional>
#include <span>

#include "backends/mlx/module/linear.h"
#include "backends/mlx/module/loading.h"
#include "backends/mlx/module/rotation.h"
#include "backends/mlx/module/segment.h"
#include "model/layer_weights.h"

namespace pd::mlx {

// One layer's attention. Its products take all of a batch's rows at once, and the rest takes a
// segment at a time.
class Attention {
 public:
  Attention(int layer, const AttentionWeights& w, Loading& loading);

  // From normalised [rows, hidden]. Also appends to each segment's KV, if the layer keeps any.
  mx::array operator()(const mx::array& x, std::span<const Segment> segments) const;

 private:
  mx::array grow(const mx::array& queries, Range positions) const;
  mx::array attend(const mx::array& qkv, const Segment& segment) const;

  int layer_;
  const AttentionSpec& spec_;
  mx::Dtype inner_;
  bool unbounded_;  // whether the result may outgrow f16
  Linear qkv_;      // without the matrices that the layer does not need
  std::optional<Linear> gate_;
  Linear out_;
  std::optional<mx::array> qkv_bias_, out_bias_, sinks_;
  std::optional<Norm> q_norm_, k_norm_, v_norm_;
  Rotation rotate_;
};

}  // namespace pd::mlx
