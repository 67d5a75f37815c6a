#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "backends/mlx/module/arrays.h"
#include "backends/mlx/module/kv_cache.h"
#include "backends/mlx/module/linear.h"
#include "model/model.h"

namespace pd::mlx {

// One sequence's rows in a ragged batch.
struct Segment {
  Range rows;
  int start = 0;                       // the position of the first row
  std::vector<KvCache>* kv = nullptr;  // [layers]

  Range positions() const { return {start, start + rows.size()}; }
};

// The type of the KV, and of all that a layer computes from normalised numbers. Those stay far
// inside f16's range, and its steps are eight times finer than bf16's.
constexpr DType inner_type(DType type) { return type == DType::kBF16 ? DType::kF16 : type; }

using Elementwise = std::function<mx::array(const mx::array&, const mx::array&)>;

// A model's weights in MLX's memory, and its forward pass. The functions only build graphs.
// Hidden states are [rows, hidden] in f32: the matrix products take all of a batch's rows at once,
// and attention takes a segment at a time.
class Transformer {
 public:
  // With f32 as `type`, so is everything. Otherwise the MLP's last product goes by its weights, and
  // the others have inner_type(type). `model.spec` must outlive this.
  Transformer(const Model& model, DType type, ThreadPool&& loaders);

  // What the weights take at most.
  static std::size_t most_bytes(const Model& model, DType type);

  mx::array embed(const mx::array& tokens) const;
  // Also appends to each segment's KV.
  mx::array run_layer(int layer, const mx::array& x, std::span<const Segment> segments) const;
  // [rows, vocab], in f32.
  mx::array logits(const mx::array& x) const;

 private:
  struct Layer {
    mx::array attention_norm;
    Linear qkv;
    std::optional<mx::array> qkv_bias, q_norm, k_norm;
    Linear out;
    mx::array mlp_norm;
    Linear gate_up;
    Linear down;
    Elementwise swiglu;  // gives what `down` takes
  };

  mx::array narrow(const mx::array& x) const;
  mx::array norm(const mx::array& x, const mx::array& weight) const;
  mx::array rotate(const mx::array& heads, int start) const;
  mx::array attend(int layer, const mx::array& qkv, const Segment& segment) const;

  const ModelSpec& spec_;
  const AttentionSpec& attention_;  // the shape of every layer
  DType inner_;
  mx::Dtype attention_type_;
  Linear embedding_;
  std::vector<Layer> layers_;
  mx::array final_norm_;
  Linear head_;
  mx::array periods_;  // RoPE's, in positions to a radian
  Elementwise add_;
};

}  // namespace pd::mlx
