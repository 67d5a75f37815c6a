#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "base/buffer.h"
#include "model/config.h"
#include "model/matrix.h"
#include "model/spec.h"
#include "model/tensor_source.h"

namespace pd {

struct LayerWeights {
  std::vector<float> attention_norm;          // [hidden]
  Matrix q, k, v;                             // [q_dim or kv_dim, hidden]
  std::vector<float> q_bias, k_bias, v_bias;  // empty without spec.qkv_bias
  std::vector<float> q_norm, k_norm;          // [head_dim]; empty without spec.qk_norm
  Matrix out;                                 // [hidden, q_dim]
  std::vector<float> mlp_norm;                // [hidden]
  Matrix gate, up;                            // [intermediate, hidden]
  Matrix down;                                // [hidden, intermediate]
};

// A model's weights in host memory. It never changes, so any number of runners may share it.
struct Model {
  ModelSpec spec;
  Matrix embedding;  // [vocab, hidden]
  std::vector<LayerWeights> layers;
  std::vector<float> final_norm;  // [hidden]
  Matrix head;                    // [vocab, hidden]; the embedding itself if they are tied

  // What the matrices point into.
  std::unique_ptr<TensorSource> source;
  std::vector<Buffer> converted;

  // The type of the layers' matrices. A file may mix types; this is the first one's.
  DType type() const { return layers.front().q.type; }
  std::size_t bytes() const;
  // The weights that decoding one token reads: all but the embedding's unused rows.
  std::size_t bytes_per_token() const;
};

struct WeightOptions {
  std::optional<DType> type;  // convert to this; by default, use the file in place
  bool random = false;        // make the weights up instead of reading them
};

// Throws Error for a damaged file, a missing or misshapen tensor, or too little memory.
std::shared_ptr<const Model> load_model(const std::filesystem::path& folder, const Config& config,
                                        const WeightOptions& options = {});

}  // namespace pd
