#pragma once

#include <array>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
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

  std::array<const Matrix*, 7> matrices() const { return {&q, &k, &v, &out, &gate, &up, &down}; }
};

// A model's weights in host memory. It never changes, so any number of runners may share it.
struct Model {
  ModelSpec spec;
  Matrix embedding;  // [vocab, hidden]
  std::vector<LayerWeights> layers;
  std::vector<float> final_norm;  // [hidden]
  Matrix head;                    // [vocab, hidden]; the embedding itself if they are tied

  // The tensors that KV depends on, by name and before any conversion. A vector is one row.
  std::vector<std::pair<std::string, Matrix>> stored;

  // What the matrices point into.
  std::unique_ptr<TensorSource> source;
  std::vector<Buffer> converted;
  std::vector<std::unique_ptr<Quantised>> quantisers;

  // The type of the layers' matrices, or of their scales. A file may mix types; this is the first
  // one's.
  DType type() const { return layers.front().q.type; }
  // The Matrix::type_name that most of the layers' bytes have.
  std::string type_name() const;
  std::size_t bytes() const;
  // The weights that decoding one token reads: all but the embedding's unused rows.
  std::size_t bytes_per_token() const;

  // Matrices may lie in mapped files, so whatever was computed from them holds only once this has
  // passed. It throws Error, now and ever after, naming a file that has been written to since the
  // model was loaded. It costs one fstat a file, and any thread may call it.
  void check_files() const;
};

struct WeightOptions {
  std::optional<DType> type;  // convert to this; by default, use the file in place
  int bits = 0;         // 4 or 8 to quantise what is stored wider; the embedding and the head get 8
  bool random = false;  // make the weights up instead of reading them
};

// Throws Error for a damaged file, a missing or misshapen tensor, or too little memory.
std::shared_ptr<const Model> load_model(const std::filesystem::path& folder, const Config& config,
                                        const WeightOptions& options = {}, int threads = 1);

// Throws what load_model would for a tensor that is missing, misshapen or of an unusable type.
// No matrix is read, so the source's files may be stand-ins.
void check_tensors(std::unique_ptr<TensorSource> source, const ModelSpec& spec);

}  // namespace pd
