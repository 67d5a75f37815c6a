#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/buffer.h"
#include "model/config.h"
#include "model/layer_weights.h"
#include "model/matrix.h"
#include "model/spec.h"
#include "model/tensor_source.h"

namespace pd {

// A model's weights in host memory. It never changes, so any number of runners may share it.
struct Model {
  ModelSpec spec;
  Matrix embedding;  // [vocab, hidden]
  // With spec.layer_input. The table is only looked up, so it can stay on the host.
  Matrix input_table;             // [vocab, layers * width]
  std::vector<float> input_norm;  // [width]
  std::vector<LayerWeights> layers;
  std::vector<float> final_norm;  // [hidden]
  Matrix head;                    // [logit_count, hidden]; the embedding itself if tied

  // What makes a model a prediction head. Its input is `matrix` times two rows side by side: the
  // token's embedding, and the hidden state that the token was drawn from, each through its norm.
  struct Join {
    Matrix matrix;  // [hidden, 2 * hidden]
    std::vector<float> embedding_norm, hidden_norm;
  };
  std::optional<Join> join;
  std::shared_ptr<const Model> prediction_head;  // see prediction_head_of

  // Some of a model's layers, for one of several devices; see part_of. Unless they are the first,
  // they take their input from Item::hidden, and without the head they give theirs back.
  struct Part {
    int first_layer = 0;
    bool has_head = true;
  };
  Part part;

  // The tensors that KV depends on, by usual_name and before any conversion. A vector is one row.
  // A layer's experts have an entry each, under one name.
  std::vector<std::pair<std::string, Matrix>> stored;

  // What the matrices point into.
  std::unique_ptr<TensorSource> source;
  std::vector<Buffer> converted;
  std::vector<std::unique_ptr<Quantised>> quantisers;
  std::filesystem::path path;  // of the folder or the file, if it was loaded from one

  // The type of the layers' matrices, or of their scales. A file may mix types; this is the first
  // one's.
  DType type() const { return layers.front().matrices().front()->type; }
  // The Matrix::type_name that most of the layers' bytes have.
  std::string type_name() const;
  std::size_t bytes() const;
  // The weights that decoding one token reads: none of the tables', and only the chosen experts'.
  std::size_t bytes_per_token() const;
  std::size_t expert_bytes_per_token() const;  // the chosen experts' part of that

  // Matrices may lie in mapped files, so whatever was computed from them holds only once this has
  // passed. It throws Error, now and ever after, naming a file that has been written to since the
  // model was loaded. It costs one fstat a file, and any thread may call it.
  void check_files() const;
};

struct WeightOptions {
  std::optional<DType> type;  // convert to this; by default, use the file in place
  int bits = 0;         // 4 or 8 to quantise what is stored wider; the embedding and the head get 8
  bool random = false;  // make the weights up instead of reading them
  enum class Head { kSkipped, kIfSound, kWanted };
  Head prediction_head = Head::kSkipped;
};

// Throws Error for a damaged file, a missing or misshapen tensor, or too little memory.
std::shared_ptr<const Model> load_model(const std::filesystem::path& folder, const Config& config,
                                        const WeightOptions& options = {}, int threads = 1);

// A model of one layer, with the same embedding and head, that guesses the token after next; or
// null. It keeps `model` alive.
std::shared_ptr<const Model> prediction_head_of(const std::shared_ptr<const Model>& model);

// Those layers as a model, which keeps `model` alive. It has only the tables that it needs. One of
// them must have KV, and none may read the KV of a layer outside.
std::shared_ptr<const Model> part_of(const std::shared_ptr<const Model>& model, Range layers);

// Throws what load_model would for a tensor that is missing, misshapen or of an unusable type.
// No matrix is read, so the source's files may be stand-ins.
void check_tensors(std::unique_ptr<TensorSource> source, const Config& config);

}  // namespace pd
