#pragma once

#include <vector>

#include "model/matrix.h"

// A layer's weights. A matrix or a vector that its LayerSpec does not call for is empty. Vectors
// are ready to use: a family's offsets and constant factors are already in them.
namespace pd {

struct AttentionWeights {
  Matrix q, k, v;  // [q_dim or kv_dim, hidden]
  std::vector<float> q_bias, k_bias, v_bias;
  std::vector<float> q_norm, k_norm;  // [head_dim]
  std::vector<float> sinks;           // [heads]
  Matrix gate;                        // [q_dim, hidden]
  Matrix out;                         // [hidden, q_dim]
  std::vector<float> out_bias;
};

// The rows of q_rope and k_rope are in half-split order, as Rope wants them.
struct LatentAttentionWeights {
  Matrix q_down;                   // [q_rank, hidden]
  std::vector<float> q_norm;       // [q_rank]
  Matrix q_plain, q_rope;          // [heads * plain_dim or rope_dim, q_rank or else hidden]
  Matrix latent, k_rope;           // [latent or rope_dim, hidden]
  std::vector<float> latent_norm;  // [latent]
  std::vector<Matrix> k_up;        // [heads] of [latent, plain_dim]
  std::vector<Matrix> v_up;        // [heads] of [value_dim, latent]
  Matrix out;                      // [hidden, heads * value_dim]
};

struct ConvWeights {
  std::vector<float> weights;  // [taps][channels]
  std::vector<float> bias;     // [channels]; zeros if the model has none
};

// Of a LinearAttentionSpec. A ShortConvSpec has k, v, gate, conv and out, as wide as its channels.
struct RecurrentWeights {
  Matrix q, k;            // [k_dim, hidden]
  Matrix v, gate;         // [v_dim, hidden]
  Matrix step, strength;  // [heads, hidden]; only the delta rule has a strength
  ConvWeights conv;
  std::vector<float> step_bias, rate, skip;  // [heads]; only Mamba-2 has a skip
  std::vector<float> norm;                   // [v_dim]
  Matrix out;                                // [hidden, v_dim]
};

struct MlpWeights {
  Matrix gate, up;                                   // [width, hidden]
  Matrix down;                                       // [hidden, width]
  std::vector<float> gate_bias, up_bias, down_bias;  // only an expert's

  std::size_t bytes() const { return gate.bytes() + up.bytes() + down.bytes(); }
};

struct ExpertsWeights {
  Matrix router;  // [count, hidden]; never quantised, since rounding changes routes
  std::vector<float> router_bias;
  std::vector<float> choice_bias;  // [count], with ExpertsSpec::sigmoid; zeros if there is none
  std::vector<MlpWeights> each;    // [count]
  std::vector<float> shared_gate;  // [hidden]

  // With ExpertsSpec::dense. The first two norms read the same x as the feed-forward's own.
  std::vector<float> router_norm, norm, output_norm, dense_output_norm;  // [hidden]
  std::vector<float> scales;                                             // [count]
};

struct LayerInputWeights {
  Matrix projection, gate;      // [width, hidden]
  Matrix out;                   // [hidden, width]
  std::vector<float> out_norm;  // [hidden]
};

struct LayerWeights {
  std::vector<float> mixer_norm, mixer_output_norm;  // [hidden]
  AttentionWeights attention;
  LatentAttentionWeights latent;
  RecurrentWeights recurrent;
  std::vector<float> feed_forward_norm, feed_forward_output_norm;  // [hidden]
  MlpWeights mlp;  // alone, or the dense or shared one
  ExpertsWeights experts;
  LayerInputWeights input;
  float scale = 1;

  // Those that are not empty, in the order that they are loaded.
  std::vector<const Matrix*> matrices() const;
  std::size_t bytes() const;  // of those
  // All, empty ones too.
  std::vector<const std::vector<float>*> vectors() const;
};

}  // namespace pd
