#pragma once

#include <cstddef>
#include <optional>
#include <variant>
#include <vector>

#include "model/rope.h"

// A decoder-only model as a list of layers, each described by its features. Back ends see this and
// never a family's name. Below, rms(x) is x / sqrt(mean(x^2) + eps), and a norm is rms(x) * weight.
namespace pd {

// Queries are multiplied by 1 + gain * ln(1 + floor(position / period)).
struct QueryGrowth {
  float gain = 0;
  int period = 1;

  float at(int position) const;
};

struct AttentionSpec {
  int heads = 0;
  int kv_heads = 0;  // divides heads
  int head_dim = 0;  // even
  int window = 0;    // positions a token sees, its own included; 0 for all
  int rope = 0;      // an index into ModelSpec::ropes
  // What a score is multiplied by, if not by 1 / sqrt(head_dim). Use scale().
  std::optional<float> score_scale;
  QueryGrowth query_growth;
  // An earlier layer of the same shape, whose KV this one reads. It then has only queries.
  std::optional<int> kv_from;
  bool qkv_bias = false;
  bool out_bias = false;
  bool qk_norm = false;   // a norm on each query and key head, before RoPE
  bool v_norm = false;    // rms on each value head
  bool v_from_k = false;  // the value matrix is the key matrix, so one product may serve both
  bool sinks = false;     // each head's softmax has one more score, unscaled and with no value
  bool gated = false;     // the heads' results are multiplied by sigmoid(gate * the input)

  int q_dim() const { return heads * head_dim; }
  int kv_dim() const { return kv_heads * head_dim; }
  int group() const { return heads / kv_heads; }
  float scale() const;
  // The first position that `position` attends to.
  int first_visible(int position) const {
    return window > 0 && position >= window ? position - window + 1 : 0;
  }
};

// How a gate g and an up-projection u become one number.
enum class Activation {
  kSilu,         // u * g * sigmoid(g)
  kGelu,         // u * g * (1 + tanh(sqrt(2 / pi) * (g + 0.044715 * g^3))) / 2
  kClampedSilu,  // (clamp(u, -limit, limit) + 1) * h * sigmoid(slope * h), with h = min(g, limit)
};
inline constexpr float kClampedSiluLimit = 7;
inline constexpr float kClampedSiluSlope = 1.702F;

// down(activation(gate(x), up(x)))
struct MlpSpec {
  int width = 0;
  Activation activation = Activation::kSilu;
};

// A router scores the experts, and a token takes a weighted sum of the best. Of equal scores, the
// lower index wins.
struct ExpertsSpec {
  int count = 0;
  int chosen = 0;
  MlpSpec each;
  bool normalised = true;  // the weights are a softmax over the chosen; otherwise over all
  bool bias = false;       // on the router and on each expert's three matrices
  // An MLP for every token. The result is then norm(dense) + norm(the experts' sum), the router and
  // the experts have input norms of their own, and each expert's weight has a learned factor.
  std::optional<MlpSpec> dense;
};

using Mixer = std::variant<AttentionSpec>;  // what mixes positions
using FeedForward = std::variant<MlpSpec, ExpertsSpec>;

// x += mixer(norm(x)); x += feed_forward(norm(x)); then any LayerInputSpec; then any scale.
struct LayerSpec {
  Mixer mixer;
  FeedForward feed_forward;
  // If set, each of the two results goes through a norm with this epsilon before it is added.
  std::optional<float> output_norm_eps;
  bool scaled = false;  // the layer ends with x *= LayerWeights::scale

  // The numbers in its matrices: all of them, or only those that one token meets.
  std::size_t parameters(int hidden, bool active) const;
};

// Each layer has an input of its own, which depends only on the token. With x0 as the embedding:
//   e = norm(projection * x0) + table_scale * the layer's part of the token's row of the table
//   x += norm(out * activation(gate * x, e))
struct LayerInputSpec {
  int width = 0;
  Activation activation = Activation::kGelu;
  float projection_eps = 0;  // of the first of those norms
  float table_scale = 1;
};

struct ModelSpec {
  static constexpr int kMaxHeadDim = 1024;

  int vocab = 0;
  int hidden = 0;
  int context = 0;  // positions the model was made for
  float norm_eps = 0;
  bool embedding_norm = false;  // rms on the token's row,
  float embedding_scale = 1;    // and then this factor
  std::optional<LayerInputSpec> layer_input;
  std::vector<Rope> ropes;
  std::vector<LayerSpec> layers;
  bool tied_embeddings = false;
  float logit_cap = 0;  // if above 0, logits become cap * tanh(logit / cap)

  int layer_count() const { return static_cast<int>(layers.size()); }
  const AttentionSpec& attention(int layer) const {
    return std::get<AttentionSpec>(layers[layer].mixer);
  }
  AttentionSpec& attention(int layer) { return std::get<AttentionSpec>(layers[layer].mixer); }

  // The numbers in a layer's keys for one position, and again in its values; 0 if it keeps none.
  int kv_width(int layer) const;
  std::vector<int> kv_widths() const;  // [layers]
  // The KV of one position, in all layers.
  std::size_t position_bytes(std::size_t number_bytes = 2) const;
  // Past this layer's keys and values, only tokens that need logits have anything to compute.
  int last_kv_layer() const;

  // The numbers in the matrices of all layers, and those of them that one token meets.
  std::size_t layer_parameters() const;
  std::size_t active_parameters() const;
  // Those in one embedding or output matrix, and in the table of the layers' inputs.
  std::size_t embedding_parameters() const;
  std::size_t layer_table_parameters() const;
};

}  // namespace pd
