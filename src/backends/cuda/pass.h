#pragma once

#include <algorithm>
#include <compare>
#include <functional>

#include "backends/cuda/cuda.h"
#include "backends/cuda/kernels/kernels.h"
#include "backends/cuda/kv_layout.h"
#include "backends/cuda/offload.h"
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
  int context = 0;           // of the longest row that attends alone, as far as that matters
  bool short_tiles = false;  // whether their contexts are all short
  Runs runs = {singles};

  auto operator<=>(const Grids&) const = default;
};

// For sizing scratch: the largest `size_of` among the mixers or feed-forwards of a kind, or 0.
template <class Kind, class SizeOf>
int most(const ModelSpec& spec, const SizeOf& size_of) {
  int largest = 0;
  const auto look = [&]<class One>(const One& one) {
    if constexpr (std::is_same_v<One, Kind>) largest = std::max(largest, std::invoke(size_of, one));
  };
  for (const LayerSpec& layer : spec.layers) {
    std::visit(look, layer.mixer);
    std::visit(look, layer.feed_forward);
  }
  return largest;
}

// The rows of the step that is being queued, and the products that every kind of layer needs.
//
// A single token is fused: it stays in fp32, and norms are part of its products. So are a few, if
// the weights are packed. Anything larger uses Products, whose inputs are rounded to the weights'
// type. The residual stream is always fp32.
class Pass {
 public:
  struct Input {
    const void* rows = nullptr;
    int wide = 0;                 // the size of a row, if they are f32; if 0, they have type()
    const float* norm = nullptr;  // for wide rows; may be null
  };

  Pass(const ModelSpec& model_spec, const DeviceWeights& model_weights, int most_rows,
       int most_outputs, cudaStream_t stream, const CudaOptions& options);

  const ModelSpec& spec;
  const DeviceWeights& weights;
  const KvLayout layout;
  const std::size_t max_rows;
  const int hidden_width;  // with its padding

  Offload* offload = nullptr;  // set if some weights lie on the host

  void begin(const Grids& grids);
  void begin_layer(int layer);
  // Whether the host is to multiply it, in this layer of this step.
  bool is_on_host(const Projection& weight) const { return !weight.on_host.empty() && !streamed_; }
  // Has the host start on that call. `args` may have choices.
  void ask_host(const Projection& weight, const Input& input, Send args = {});
  // Goes on with only the rows that need logits, in the hidden state and in the `width` columns of
  // mixed(). Returns where the latter are now. The Batch is then the one for outputs.
  const void* keep_outputs(int width);

  // After that, and once mixed() has been read.
  void fuse_if_few() { fused_ = rows() <= most_fused_; }

  const Grids& grids() const { return grids_; }
  int rows() const { return grids_.rows; }
  float* hidden() const { return hidden_; }
  float* hidden_of(bool only_outputs) const {
    return (only_outputs ? output_hidden_ : all_hidden_).get();
  }
  float* spare() const { return result_.get(); }  // as large, and free until the next add
  // For any mixer: its first projection, and what goes into its output matrix, in type().
  float* projected() const { return projected_.get(); }
  void* mixed() const { return mixed_.get(); }
  // As Lookup writes them, from the first pair of a RoPE.
  float2* angles(int rope) const { return angles_.get() + weights.first_pair[rope]; }
  int most_fused() const { return most_fused_; }
  bool fused() const { return fused_; }
  DType type() const { return fused_ ? DType::kF32 : weights.type; }
  const Launch& in_order() const { return in_order_; }
  // For the next kernel, which must be one that can overlap.
  Launch next_launch();
  void allow_overlap() { overlapped_.overlap = true; }

  // Room for rows of type(), in a step of any size.
  DeviceArray<> allocate_rows(std::size_t width) const;
  // Likewise for numbers of any type, and the largest row that a kind of layer needs.
  template <class Kind, class T = float>
  DeviceArray<T> room(const auto& size_of_row) const {
    return device_zeros<T>(max_rows * most<Kind>(spec, size_of_row));
  }

  Input normed(const float* norm) const { return {hidden_, spec.hidden, norm}; }
  void look_up(const Projection& table, Lookup args);

  // out[rows][weight.rows] = weight * input
  void project(const Projection& weight, const Input& input, float* out);
  // down(activation(gate_up * input)) is this, and then one of the others.
  Input activate(const Projection& gate_up, Activation activation, const Input& input);
  // Joins weight * input, or a finished `result`, to the hidden state.
  void add(const Projection& weight, const Input& input, const Joining& how);
  void add(const float* result, const Joining& how);

  // For products of other kinds. The first is for a fused pass, and the second for the rest.
  void matvec(const Projection& weight, const Input& input, Matvec args);
  void multiply(const Projection& weight, const Input& input, Product args);

 private:
  const void* narrow(const Input& input, DType type);
  void by_host(const Projection& weight, const Input& input, Receive args);
  bool by_matvec(const Projection& weight) const;
  void by_blas(const Projection& weight, const Input& input, void* out, DType out_type, bool adds);

  Launch in_order_;
  Launch overlapped_;
  Products products_;

  int most_fused_;
  bool all_small_;

  Grids grids_;
  bool fused_ = false;
  bool launched_ = false;
  bool streamed_ = false;
  float* hidden_ = nullptr;

  DeviceArray<float> all_hidden_, output_hidden_, result_, projected_;
  DeviceArray<float2> angles_;
  DeviceArray<> narrowed_, quads_, mixed_, kept_, gate_up_, activated_;
};

}  // namespace pd::cuda
