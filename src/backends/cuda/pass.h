#pragma once

#include <compare>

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
  int tiles = 0;
  int outputs = 0;
  int context = 0;  // of the longest row that attends alone, as far as that matters

  auto operator<=>(const Grids&) const = default;
};

// The rows of the step that is being queued, and the products that every kind of layer needs.
//
// A single token is fused: it stays in fp32, norms and activations are part of its products, and
// each kernel overlaps the one before. Anything larger uses Products, whose inputs are rounded to
// the weights' type. The residual stream is always fp32.
class Pass {
 public:
  struct Input {
    const void* rows = nullptr;
    bool wide = false;  // whether they are f32, and as wide as the hidden state; if not, type()
    const float* norm = nullptr;  // for wide rows; may be null
  };

  Pass(const ModelSpec& model_spec, const DeviceWeights& model_weights, int most_rows,
       int most_outputs, cudaStream_t stream, const CudaOptions& options);

  const ModelSpec& spec;
  const DeviceWeights& weights;
  const std::size_t max_rows;
  const int hidden_width;  // with its padding

  void begin(const Grids& grids);
  // Goes on with only the rows that need logits, in the hidden state and in `rows`, which have
  // type(). Returns where those are now. The Batch is then the one for outputs.
  const void* keep_outputs(const void* rows, int width);

  const Grids& grids() const { return grids_; }
  int rows() const { return grids_.rows; }
  float* hidden() const { return hidden_; }
  float* spare() const { return result_.get(); }  // as large, and free until the next add
  bool fused() const { return fused_; }
  DType type() const { return fused_ ? DType::kF32 : weights.type; }
  const Launch& in_order() const { return in_order_; }
  // For the next kernel, which must be one that can overlap.
  Launch next_launch();

  // Room for rows of type(), in a step of any size.
  DeviceArray<> allocate_rows(std::size_t width) const;

  Input normed(const float* norm) const { return {hidden_, true, norm}; }
  void look_up(const Projection& table, Lookup args) const;

  // out[rows][weight.rows] = weight * input
  void project(const Projection& weight, const Input& input, float* out);
  // down(activation(gate_up * input)) is this, and then one of the others.
  Input activate(const Projection& gate_up, Activation activation, const Input& input);
  // Joins weight * input, or a finished `result`, to the hidden state.
  void add(const Projection& weight, const Input& input, const Joining& how);
  void add(const float* result, const Joining& how);

  // For products of other kinds. The first is for a fused pass, and the second for the rest.
  void matvec(const Projection& weight, const Input& input, Matvec args);
  const void* narrow(const Input& input, DType type);

 private:
  Launch in_order_;
  Launch overlapped_;
  Products products_;

  Grids grids_;
  bool fused_ = false;
  bool launched_ = false;
  float* hidden_ = nullptr;

  DeviceArray<float> all_hidden_, output_hidden_, result_;
  DeviceArray<> narrowed_, kept_, gate_up_, activated_;
};

}  // namespace pd::cuda
