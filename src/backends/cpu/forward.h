#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/kv_layout.h"
#include "backends/cpu/projector.h"
#include "backends/cpu/weights.h"
#include "base/buffer.h"
#include "base/thread_pool.h"

namespace pd::cpu {

// One sequence's rows of a batch.
struct Segment {
  const KvPages::Table* pages = nullptr;
  Range positions;
  int outputs = 0;  // trailing positions that need logits
};

// The forward pass over a ragged batch: begin, run_layer for some layers in order, then logits if
// the last was among them. It cuts each stage into tasks for its threads; activations are fp32.
class Forward {
 public:
  Forward(std::shared_ptr<const Weights> weights, const Kernels& kernels, int threads);

  // Returns the hidden state, [rows][hidden], for the caller to fill. It is valid until the next
  // begin. The model's last layer keeps only the rows that need logits.
  float* begin(std::span<const Segment> segments);
  void run_layer(int layer);
  std::span<const float> logits();  // [outputs][vocab]

  // Whether all of a segment's KV so far has fitted f16.
  bool kv_is_finite(int segment) const;

  // Writes KV that another device computed. Returns false if a number is not finite in f16.
  bool store_kv(const KvPages::Table& pages, const KvSlab& slab);

 private:
  struct Row {
    int segment = 0;
    int position = 0;
  };

  int rows() const { return static_cast<int>(rows_.size()); }

  void project(const Weight& weight, const Projector::Input& input, float* out, bool accumulate);
  void project_qkv(int layer);
  void rotate_and_store(int layer);
  void keep_output_rows();
  void attend(int layer);
  void run_mlp(int layer);

  std::shared_ptr<const Weights> weights_;
  const Model& model_;
  const ModelSpec& spec_;
  const AttentionSpec& attention_;  // with the next, the shape of every layer
  const MlpSpec& mlp_;
  Kernels kernels_;
  KvLayout layout_;
  ThreadPool pool_;
  Projector projector_;

  std::vector<Segment> segments_;
  std::vector<Row> rows_;
  std::vector<char> kv_overflowed_;  // [segments' rows, as at begin]
  std::vector<Attention> attention_tasks_;

  // Each [rows][its own width], grown as needed.
  Buffer hidden_, angles_, q_, k_, v_, attended_, gate_, up_, logits_;
  std::vector<Buffer> scratch_;  // [threads]
};

}  // namespace pd::cpu
