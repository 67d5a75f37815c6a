#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backends/mlx/module/kv_cache.h"
#include "backends/mlx/module/linear.h"
#include "backends/mlx/module/loading.h"
#include "device/snapshots.h"
#include "model/layer_weights.h"

namespace pd::mlx {

// One sequence's rows in a ragged batch.
struct Segment {
  Range rows;
  int start = 0;                       // the position of the first row
  std::vector<KvCache>* kv = nullptr;  // [layers]
  // [layers], each flat and in f32. A recurrent layer starts from the newest, or from zeros if
  // there is none, and adds its state at the end of the positions.
  std::vector<Snapshots<mx::array>>* states = nullptr;

  Range positions() const { return {start, start + rows.size()}; }
};

// One layer's attention. Its products take all of a batch's rows at once, and the rest takes a
// segment at a time.
class Attention {
 public:
  Attention(int layer, const AttentionWeights& w, Loading& loading);

  // From normalised [rows, hidden]. Also appends to each segment's KV, if the layer keeps any.
  mx::array operator()(const mx::array& x, std::span<const Segment> segments) const;

 private:
  mx::array rotate(const mx::array& heads, int start) const;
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
  std::optional<mx::array> periods_;     // RoPE's, in positions to a radian
  std::optional<mx::array> rope_scale_;  // [head_dim] in f32, since 16 bits would round it badly
};

}  // namespace pd::mlx
