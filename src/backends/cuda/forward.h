#pragma once

#include <map>

#include "backends/cuda/attention.h"
#include "backends/cuda/experts.h"
#include "backends/cuda/latent_attention.h"
#include "backends/cuda/layer_input.h"
#include "backends/cuda/pass.h"
#include "backends/cuda/recurrent.h"

namespace pd::cuda {

// Queues the forward pass on one stream.
class Forward {
 public:
  Forward(const Model& model, std::shared_ptr<const DeviceWeights> weights, const Offloading& plan,
          const Capacity& most, int threads, const CudaOptions& options);

  // Roughly what one needs beside the weights.
  static std::size_t working_bytes(const Model& model, int max_rows, int max_outputs);

  cudaStream_t stream() const { return stream_.get(); }
  const KvLayout& layout() const { return pass_.layout; }
  // One row of the hidden state, before the last layer; they lie hidden_row_bytes() apart.
  std::byte* hidden(int row) const;
  std::size_t hidden_row_bytes() const { return pass_.hidden_width * sizeof(float); }

  // `counts` is the host's copy of the two at `batch`.
  Grids grids_for(const Batch* batch, const Batch* counts) const;

  // Has `enqueue` queue a step of those items, with the functions below.
  void run(std::span<const Item> items, const std::function<void()>& enqueue);

  // All of the three below, as one graph if steps of its kind recur.
  void run_whole(const Grids& grids);

  void begin(const Grids& grids, Range layers);
  void run_layer(int layer);
  void sample();
  // After a step's last layer: its outputs' hidden states through the final norm, as `hidden` has
  // them. The memory may be pinned.
  void norm_outputs(const Grids& grids, float* out);

 private:
  void enqueue_whole(const Grids& grids);
  // The Grids::context for so many runs of up to `longest` positions.
  int context_for(int runs, int longest) const;
  // Whether a pass through the last layer drops the rows that need no logits.
  bool narrows(const Grids& grids) const;
  void join_given();
  void compute_layer(int layer);
  void warm_up(int max_rows);
  // All that depends only on the rows' tokens and positions.
  void look_up(float* embedded, bool embeds);

  const ModelSpec& spec_;
  std::function<void()> on_capture_;
  Stream stream_ = make_stream();
  std::shared_ptr<const DeviceWeights> shared_weights_;
  const DeviceWeights& weights_ = *shared_weights_;
  std::unique_ptr<Offload> offload_;
  Pass pass_;
  AttentionLayers attention_;
  LatentLayers latent_;
  RecurrentLayers recurrent_;
  ExpertsLayers experts_;
  LayerInputs layer_inputs_;
  DeviceArray<float> logits_, scratch_, joined_;
  std::map<Grids, Graph> graphs_;
  std::size_t most_graphs_;

  Grids step_;
  bool streams_ = false;
  int last_for_all_ = 0;  // the layer after whose mixer only the outputs go on
};

}  // namespace pd::cuda
