#pragma once

#include <optional>
#include <span>

#include "backends/mlx/module/linear.h"
#include "backends/mlx/module/loading.h"
#include "backends/mlx/module/rotation.h"
#include "backends/mlx/module/segment.h"
#include "model/layer_weights.h"

namespace pd::mlx {

// One layer's attention over cached latent rows, which are never expanded to keys and values.
class LatentAttention {
 public:
  LatentAttention(int layer, const LatentAttentionSpec& spec, const LatentAttentionWeights& w,
                  Loading& loading);

  // From normalised [rows, hidden]. Also appends to each segment's KV.
  mx::array operator()(const mx::array& x, std::span<const Segment> segments) const;

 private:
  struct LowRank {
    Norm norm;
    Linear up;
  };

  // [rows, heads, cols] to [rows, heads, ...], with each head's own matrix.
  mx::array by_head(const Linear& matrices, const mx::array& x) const;
  // Of [rows, heads, rope_dim].
  mx::array turn(const mx::array& heads, int start) const;
  // Queries [rows, heads, row_dim] to their means of the latents, [rows, heads, latent].
  mx::array attend(const mx::array& queries, const Segment& segment) const;

  int layer_;
  const LatentAttentionSpec& spec_;
  bool unbounded_;  // whether the result may outgrow f16
  Linear in_;       // gives the latent, its RoPE key, and the queries or their low rank
  std::optional<LowRank> low_rank_;
  Norm latent_norm_;
  Rotation rotate_;
  Linear k_up_, v_up_;  // with the heads as experts
  Linear out_;
};

}  // namespace pd::mlx
