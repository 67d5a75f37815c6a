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

// Attention over one cached row for each position, which all heads share. With u as the input:
//   row = [c, r], where c = norm(latent * u) and r = RoPE(k_rope * u)
//   p = norm(q_down * u), or u itself if q_rank is 0
//   head h asks with [k_up[h] * (its part of q_plain * p), RoPE(its part of q_rope * p)]
//   its scores are score_scale * that . row, its values are c, and its result is v_up[h] * the mean
// Where keys and values are expected, the row's first half is the keys and the rest the values.
struct LatentAttentionSpec {
  int heads = 0;
  int q_rank = 0;
  int latent = 0;     // the size of c; even
  int rope_dim = 0;   // the size of r, all of which turns
  int plain_dim = 0;  // a head's part of q_plain
  int value_dim = 0;  // a head's result
  int rope = 0;       // an index into ModelSpec::ropes
  float score_scale = 1;

  int row_dim() const { return latent + rope_dim; }
};

// A causal convolution of each channel alone: y[t] = bias + the sum of weight[j] * u[t-taps+1+j].
// Its state is its last taps - 1 inputs, as [taps - 1][channels] with the oldest first.
struct ConvSpec {
  static constexpr int kMaxTaps = 8;

  int channels = 0;
  int taps = 0;  // from 2 to kMaxTaps

  std::size_t state_size() const { return static_cast<std::size_t>(taps - 1) * channels; }
};

// out * ((gate * u) conv((k * u) (v * u))), number by number. Its state is the convolution's.
struct ShortConvSpec {
  ConvSpec conv;  // with a channel for each row of those three matrices
};

// Each head keeps a matrix S of [key_dim][value_dim] instead of keys and values. For each token:
//   [q, k, v] = silu(conv([q * u, k * u, v * u])), and z = gate * u
//   then, with a head's own v and z, and the q and k of its key_head():
//     dt = softplus(step * u + step_bias), and S *= exp(rate * dt), where rate < 0
//     S += k w' and y = S' q, with w and the rest as the Rule says
// Its state is the convolution's, and then S as [heads][key_dim][value_dim].
struct LinearAttentionSpec {
  enum class Rule {
    // q and k are first divided by sqrt(their sum of squares + kUnitEps), and q by sqrt(key_dim).
    // w = sigmoid(strength * u) (v - S' k). The result is out * (norm(y) silu(z)).
    kDelta,
    // w = dt v. The result is out * norm((y + skip v) silu(z)).
    kMamba2,
  };
  static constexpr float kUnitEps = 1e-6F;
  static constexpr int kMaxDim = 256;

  Rule rule = Rule::kDelta;
  int heads = 0;
  int key_heads = 0;   // divides heads
  int key_dim = 0;     // up to kMaxDim
  int value_dim = 0;   // likewise
  int taps = 0;        // of the convolution
  bool tiled = false;  // see key_head()
  int norm_size = 0;   // the norm is of each run of so many numbers, which is some whole heads
  float norm_eps = 0;

  constexpr bool is_delta() const { return rule == Rule::kDelta; }
  constexpr int key_head(int head) const {
    return tiled ? head % key_heads : head / (heads / key_heads);
  }
  constexpr int k_dim() const { return key_heads * key_dim; }  // of all the queries too
  constexpr int v_dim() const { return heads * value_dim; }
  ConvSpec conv() const { return {2 * k_dim() + v_dim(), taps}; }
};

// How a gate g and an up-projection u become one number.
enum class Activation {
  kSilu,         // u * g * sigmoid(g)
  kGelu,         // u * g * (1 + tanh(sqrt(2 / pi) * (g + 0.044715 * g^3))) / 2
  kClampedSilu,  // (clamp(u, -limit, limit) + 1) * h * sigmoid(slope * h), with h = min(g, limit)
  kSquaredRelu,  // max(u, 0)^2; there is no gate
};
inline constexpr float kClampedSiluLimit = 7;
inline constexpr float kClampedSiluSlope = 1.702F;

// down(activation(gate(x), up(x)))
struct MlpSpec {
  int width = 0;
  Activation activation = Activation::kSilu;

  bool has_gate() const { return activation != Activation::kSquaredRelu; }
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
  // Instead of a softmax, s = sigmoid(score). The best are those of the highest s + choice_bias,
  // and each one's weight is its s, over the sum of theirs + kLeastSum if normalised.
  bool sigmoid = false;
  static constexpr float kLeastSum = 1e-20F;
  float scale = 1;  // multiplies the weights; 1 unless `sigmoid`
  // An MLP of the same input for every token, whose result is added. Never together with `dense`.
  std::optional<MlpSpec> shared;
  bool shared_gated = false;  // that result is first multiplied by sigmoid(shared_gate . the input)
};

// Stands for the half that a layer lacks. That half has no norms and adds nothing.
struct Absent {};

// What mixes positions. At least one layer has KV.
using Mixer =
    std::variant<AttentionSpec, LatentAttentionSpec, LinearAttentionSpec, ShortConvSpec, Absent>;
using FeedForward = std::variant<MlpSpec, ExpertsSpec, Absent>;

// x += mixer(norm(x)); x += feed_forward(norm(x)); then any LayerInputSpec; then any scale.
struct LayerSpec {
  Mixer mixer;
  FeedForward feed_forward;
  // If set, each of the two results goes through a norm with this epsilon before it is added.
  std::optional<float> output_norm_eps;
  bool scaled = false;  // the layer ends with x *= LayerWeights::scale

  bool has_mixer() const { return !std::holds_alternative<Absent>(mixer); }
  bool has_feed_forward() const { return !std::holds_alternative<Absent>(feed_forward); }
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

// What keys and values are kept in.
enum class KvType { kF16, kQ8 };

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
  // An embedding model's head changes nothing, so its logits are its final hidden state. Its
  // samples mean nothing, and cannot be fed back.
  bool embeds = false;
  KvType kv_type = KvType::kF16;

  int logit_count() const { return embeds ? hidden : vocab; }
  int layer_count() const { return static_cast<int>(layers.size()); }
  // Only for a layer of that kind.
  const AttentionSpec& attention(int layer) const {
    return std::get<AttentionSpec>(layers[layer].mixer);
  }
  AttentionSpec& attention(int layer) { return std::get<AttentionSpec>(layers[layer].mixer); }

  // The numbers in a layer's keys for one position, and again in its values; 0 if it keeps none.
  int kv_width(int layer) const;
  std::vector<int> kv_widths() const;  // [layers]
  // The KV of one position, in all layers.
  std::size_t position_bytes(std::size_t number_bytes = 2) const;
  // The numbers in one sequence's recurrent state of a layer; 0 if it has none. They are fp32, all
  // 0 at position 0, and cross between devices in the order that the layer's spec gives.
  std::size_t state_size(int layer) const;
  std::size_t state_bytes() const;  // of all layers
  // The last layer that keeps KV or a state. Past what it keeps, only tokens that need logits have
  // anything to compute.
  int last_kv_layer() const;
  // Half the products that a layer needs for one token to see one position; 0 without attention.
  int attention_work(int layer) const;
  // The first position that `position` attends to in a layer.
  int first_visible(int layer, int position) const;

  // The numbers in the matrices of all layers, and those of them that one token meets.
  std::size_t layer_parameters() const;
  std::size_t active_parameters() const;
  // Those in one embedding or output matrix, and in the table of the layers' inputs.
  std::size_t embedding_parameters() const;
  std::size_t layer_table_parameters() const;
  std::size_t parameters() const {
    return layer_parameters() + embedding_parameters() * (tied_embeddings ? 1 : 2) +
           layer_table_parameters();
  }
};

}  // namespace pd
