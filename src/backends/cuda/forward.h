#pragma once

#include <compare>
#include <map>

#include "backends/cuda/cuda.h"
#include "backends/cuda/kernels/kernels.h"
#include "backends/cuda/products.h"
#include "backends/cuda/resources.h"
#include "backends/cuda/weights.h"

namespace pd::cuda {

// The grids for a step. Counts are rounded up, so that few graphs serve all steps.
struct Grids {
  const Batch* batch = nullptr;  // on the device
  int rows = 0;
  int singles = 0;
  int splits = 0;
  int tiles = 0;
  int outputs = 0;

  auto operator<=>(const Grids&) const = default;
};

// Queues the forward pass on one stream. The residual stream is fp32.
//
// A single token runs five fused kernels a layer, each overlapping the one before. Anything larger
// uses Products, whose inputs are rounded to the weights' type.
class Forward {
 public:
  Forward(const Model& model, int max_rows, int max_outputs, const CudaOptions& options);

  cudaStream_t stream() const { return stream_.get(); }
  const Heads& heads() const { return heads_; }
  // One row of the hidden state; they lie hidden_row_bytes() apart.
  std::byte* hidden(int row) const;
  std::size_t hidden_row_bytes() const { return weights_.embedding.cols * sizeof(float); }

  // `counts` is the host's copy of `batch`. `longest` is the longest context of a single row.
  Grids grids_for(const Batch* batch, const Batch& counts, int longest) const;

  // All of the three below, as one graph if steps of its kind recur.
  void run_whole(const Grids& grids);

  void embed(const Grids& grids);
  // `follows_layer` is false for the first that a step runs.
  void run_layer(const Grids& grids, int layer, bool follows_layer);
  void sample(const Grids& grids);

 private:
  Attention attention(const Grids& grids, int layer) const;
  void run_fused(const Grids& grids, int layer, bool follows_layer);
  void run_batched(const Grids& grids, int layer);
  void matvec(const Launch& launch, const Projection& weight, Matvec args) const;
  Matvec normed(const float* norm, float* out) const;
  // The rest of a layer, after its attention.
  void finish_layer(const DeviceWeights::Layer& w, const void* attended, float* hidden, int rows);
  void norm_rows(const float* hidden, const float* weight, int rows);

  const ModelSpec& spec_;
  Heads heads_;
  std::function<void()> on_capture_;
  Stream stream_ = make_stream();
  DeviceWeights weights_;
  DType type_;
  Launch in_order_;
  Launch overlapped_;
  Products products_;

  DeviceArray<float> hidden_, angles_, qkv_, partials_, logits_, scratch_;
  DeviceArray<float> attended_row_, gate_up_row_, activated_row_;  // for a single token
  DeviceArray<> normed_, attended_, gate_up_, activated_;          // of type_
  // The rows that go on past the last layer's attention.
  DeviceArray<float> output_hidden_;
  DeviceArray<> output_attended_;
  DeviceArray<> queries_;
  DeviceArray<unsigned> arrivals_;
  std::map<Grids, Graph> graphs_;
};

}  // namespace pd::cuda
