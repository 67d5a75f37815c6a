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

struct MlpWeights {
  Matrix gate, up;                                   // [width, hidden]
  Matrix down;                                       // [hidden, width]
  std::vector<float> gate_bias, up_bias, down_bias;  // only an expert's
};

struct ExpertsWeights {
  Matrix router;  // [count, hidden]; never quantised, since rounding changes routes
  std::vector<float> router_bias;
  std::vector<MlpWeights> each;  // [count]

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
  std::vector<float> feed_forward_norm, feed_forward_output_norm;  // [hidden]
  MlpWeights mlp;                                                  // alone, or beside the experts
  ExpertsWeights experts;
  LayerInputWeights input;
  float scale = 1;

  // Those that are not empty, in the order that they are loaded.
  std::vector<const Matrix*> matrices() const;
  // All, empty ones too.
  std::vector<const std::vector<float>*> vectors() const;
};

}  // namespace pd
