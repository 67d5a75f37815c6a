#pragma once

#include <memory>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "backends/mlx/module/attention.h"
#include "backends/mlx/module/experts.h"
#include "backends/mlx/module/latent_attention.h"
#include "backends/mlx/module/layer_input.h"
#include "backends/mlx/module/linear_attention.h"
#include "backends/mlx/module/mlp.h"
#include "backends/mlx/module/short_conv.h"
#include "model/model.h"

namespace pd::mlx {

// What each layer needs of a step, besides the hidden states.
struct Batch {
  std::vector<Segment> segments;
  std::optional<TokenRows> tokens;  // with a LayerInputSpec
};

// A model's weights in MLX's memory, and its forward pass. The functions only build graphs.
// Hidden states are [rows, hidden], and always in f32.
class Transformer {
 public:
  // With f32 as `type`, so is everything. Otherwise an MLP's last product goes by its weights, and
  // the others have inner_type(type). `model.spec` must outlive this.
  Transformer(const Model& model, DType type, ThreadPool&& loaders);

  // What the weights take at most.
  static std::size_t most_bytes(const Model& model, DType type);

  mx::array embed(const mx::array& tokens) const;
  // The input of a prediction head; see Model::Join.
  mx::array join(const mx::array& embedded, const mx::array& hidden) const;
  // Also appends to each segment's KV or states.
  mx::array run_layer(int layer, mx::array x, const Batch& batch) const;
  mx::array final_norm(const mx::array& x) const { return final_norm_(x); }
  // [rows, vocab], in f32.
  mx::array logits(const mx::array& x) const;

 private:
  template <class... Kinds>
  struct Half {
    using Kind = std::variant<Kinds...>;

    Norm norm;
    Kind kind;
    std::optional<Norm> output_norm;
  };
  using Mixing = Half<Attention, LatentAttention, LinearAttention, ShortConv>;
  using Feeding = Half<Mlp, Experts>;

  struct Layer {
    std::optional<Mixing> mixer;
    std::optional<Feeding> feed_forward;
    std::optional<LayerInput> input;
    std::optional<float> scale;
  };

  struct Join {
    Norm embedding_norm, hidden_norm;
    Linear matrix;
  };

  static Layer load_layer(const Model& model, int index, Loading& loading);

  const ModelSpec& spec_;
  std::shared_ptr<const Linear> embedding_;
  std::optional<Join> join_;
  std::vector<Layer> layers_;
  Norm final_norm_;
  std::shared_ptr<const Linear> head_;
  Elementwise add_;
};

}  // namespace pd::mlx
