#include "backends/cuda/forward.h"

#include <algorithm>
#include <bit>

namespace pd::cuda {
namespace {

constexpr std::size_t kMaxGraphs = 256;
// For Launch::shared_share. A single token's packed weights wait in shared memory.
constexpr int kMostlyCache = 25;
constexpr int kAllShared = 100;

// Rounds up by at most a quarter, or to eight; 0 and 1 stay as they are.
int bucket(int count) {
  if (count <= 1) return count;
  return round_up(count, std::clamp<int>(std::bit_floor<unsigned>(count) / 4, 8, 128));
}

Launch make_launch(cudaStream_t stream, const CudaOptions& options, bool overlap,
                   int shared_share) {
  Gpu gpu = current_gpu();
  gpu.hopper &= !options.baseline_only;
  return {stream, gpu, overlap, shared_share};
}

}  // namespace

Forward::Forward(const Model& model, int max_rows, int max_outputs, const CudaOptions& options)
    : spec_(model.spec),
      heads_{spec_.attention(0).heads, spec_.attention(0).kv_heads, spec_.attention(0).head_dim},
      on_capture_(options.on_capture),
      weights_(model),
      type_(weights_.type),
      in_order_(make_launch(stream(), options, false, kMostlyCache)),
      overlapped_(
          make_launch(stream(), options, true, weights_.any_packed ? kAllShared : kMostlyCache)),
      products_(make_launch(stream(), options, true, kMostlyCache), weights_) {
  const int multiprocessors = in_order_.gpu.multiprocessors;
  const std::size_t rows = bucket(max_rows);
  const std::size_t outputs = bucket(max_outputs);
  const std::size_t row_bytes = rows * size_of(type_);
  const int hidden = weights_.embedding.cols;
  const int intermediate = weights_.layers.front().down.cols;
  hidden_ = device_zeros<float>(rows * hidden);
  output_hidden_ = device_zeros<float>(outputs * hidden);
  angles_ = device_zeros<float>(rows * spec_.attention(0).head_dim);
  qkv_ = device_zeros<float>(rows * heads_.qkv_width());
  partials_ = device_zeros<float>(multiprocessors * kBlockHeads * (heads_.padded_dim() + 2));
  arrivals_ = device_zeros<unsigned>(multiprocessors);
  logits_ = device_zeros<float>(outputs * weights_.head.rows);
  scratch_ = device_zeros<float>(outputs * weights_.head.rows);
  attended_row_ = device_zeros<float>(heads_.q_width());
  gate_up_row_ = device_zeros<float>(2 * intermediate);
  activated_row_ = device_zeros<float>(intermediate);
  normed_ = device_zeros(row_bytes * hidden);
  attended_ = device_zeros(row_bytes * heads_.q_width());
  output_attended_ = device_zeros(outputs * size_of(type_) * heads_.q_width());
  gate_up_ = device_zeros(row_bytes * 2 * intermediate);
  activated_ = device_zeros(row_bytes * intermediate);
  queries_ =
      device_zeros(rows * spec_.attention(0).heads * heads_.padded_dim() * size_of(DType::kF16));

  // cuBLASLt takes a fifth of a second to wake, which belongs to loading and not to a request.
  run_batched({.rows = std::min(bucket(max_rows), 128)}, 0);
  check(cudaStreamSynchronize(stream()));
}

std::byte* Forward::hidden(int row) const {
  return reinterpret_cast<std::byte*>(hidden_.get()) + row * hidden_row_bytes();
}

Grids Forward::grids_for(const Batch* batch, const Batch& counts, int longest) const {
  Grids grids = {batch, bucket(counts.row_count),  bucket(counts.single_count),
                 1,     bucket(counts.tile_count), bucket(counts.output_count)};
  if (grids.singles > 0) {
    // Split the context only as far as there are idle SMs, which also bounds the scratch.
    const int wanted = std::bit_ceil<unsigned>(ceil_div(longest, positions_per_split(heads_)));
    grids.splits = std::clamp(
        in_order_.gpu.multiprocessors / (grids.singles * heads_.head_blocks()), 1, wanted);
  }
  return grids;
}

void Forward::run_whole(const Grids& grids) {
  const auto enqueue = [&] {
    embed(grids);
    for (int layer = 0; layer < spec_.layer_count(); ++layer) run_layer(grids, layer, layer > 0);
    sample(grids);
  };
  // A prompt that joins running sequences makes a step of too many possible sizes to keep a graph
  // for each. Its kernels are launched while the step before it runs.
  if (grids.singles > 0 && grids.tiles > 0) return enqueue();
  if (!graphs_.contains(grids)) {
    if (graphs_.size() == kMaxGraphs) graphs_.clear();  // one that is running ends first
    graphs_.emplace(grids, capture(stream(), enqueue));
    on_capture_();
  }
  check(cudaGraphLaunch(graphs_.at(grids).get(), stream()));
}

void Forward::embed(const Grids& grids) {
  cuda::embed(
      in_order_,
      {grids.batch, weights_.embedding.parts.front(), weights_.frequencies,
       spec_.ropes.front().scale, spec_.attention(0).head_dim, hidden_.get(), angles_.get()},
      grids.rows);
}

void Forward::run_layer(const Grids& grids, int layer, bool follows_layer) {
  if (grids.rows == 1) {
    run_fused(grids, layer, follows_layer);
  } else {
    run_batched(grids, layer);
  }
}

void Forward::sample(const Grids& grids) {
  if (grids.outputs == 0) return;
  const bool fused = grids.rows == 1;
  if (fused) {
    matvec(overlapped_, weights_.head, normed(weights_.final_norm, logits_.get()));
  } else {
    norm_rows(output_hidden_.get(), weights_.final_norm, grids.outputs);
    products_.multiply(weights_.head, normed_.get(), grids.outputs, logits_.get(), DType::kF32,
                       false);
  }
  cuda::sample(fused ? overlapped_ : in_order_,
               {grids.batch, logits_.get(), scratch_.get(), spec_.vocab}, grids.outputs);
}

Attention Forward::attention(const Grids& grids, int layer) const {
  const DeviceWeights::Layer& w = weights_.layers[layer];
  const bool fused = grids.rows == 1;
  return {.batch = grids.batch,
          .heads = heads_,
          .layer = layer,
          .window = spec_.attention(layer).window,
          .eps = spec_.norm_eps,
          .qkv = qkv_.get(),
          .angles = angles_.get(),
          .bias = w.bias,
          .q_norm = w.q_norm,
          .k_norm = w.k_norm,
          .out = fused ? static_cast<void*>(attended_row_.get()) : attended_.get(),
          .out_type = fused ? DType::kF32 : type_,
          .queries = queries_.get(),
          .partials = partials_.get(),
          .arrivals = arrivals_.get()};
}

void Forward::matvec(const Launch& launch, const Projection& weight, Matvec args) const {
  for (const DeviceMatrix& part : weight.parts) {
    args.weight = part;
    (part.packed ? packed_matvec : plain_matvec)(launch, args);
  }
}

Matvec Forward::normed(const float* norm, float* out) const {
  return {.x = hidden_.get(),
          .norm = norm,
          .eps = spec_.norm_eps,
          .norm_size = spec_.hidden,
          .out = out};
}

void Forward::norm_rows(const float* hidden, const float* weight, int rows) {
  rms_norm(in_order_, {hidden, weight, spec_.norm_eps, spec_.hidden, normed_.get(), type_}, rows);
}

void Forward::run_fused(const Grids& grids, int layer, bool follows_layer) {
  const DeviceWeights::Layer& w = weights_.layers[layer];
  // Later kernels read what embed wrote before they wait, so it must be complete by now.
  Launch first = overlapped_;
  first.overlap = follows_layer;
  matvec(first, w.qkv, normed(w.attention_norm, qkv_.get()));
  attend_singles(overlapped_, attention(grids, layer), 1, grids.splits);
  matvec(overlapped_, w.out,
         {.x = attended_row_.get(), .out = hidden_.get(), .then = Matvec::kAdd});
  if (w.gate_up.parts.size() == 1) {
    Matvec gate_up = normed(w.mlp_norm, activated_row_.get());
    gate_up.then = Matvec::kSwiglu;
    matvec(overlapped_, w.gate_up, gate_up);
  } else {
    matvec(overlapped_, w.gate_up, normed(w.mlp_norm, gate_up_row_.get()));
    swiglu(in_order_, gate_up_row_.get(), activated_row_.get(), DType::kF32, w.down.cols);
  }
  matvec(overlapped_, w.down,
         {.x = activated_row_.get(), .out = hidden_.get(), .then = Matvec::kAdd});
}

void Forward::run_batched(const Grids& grids, int layer) {
  const DeviceWeights::Layer& w = weights_.layers[layer];
  const int rows = grids.rows;
  norm_rows(hidden_.get(), w.attention_norm, rows);
  products_.multiply(w.qkv, normed_.get(), rows, qkv_.get(), DType::kF32, false);
  if (grids.singles > 0)
    attend_singles(in_order_, attention(grids, layer), grids.singles, grids.splits);
  if (grids.tiles > 0) attend_tiles(in_order_, attention(grids, layer), rows, grids.tiles);
  if (layer < spec_.layer_count() - 1) return finish_layer(w, attended_.get(), hidden_.get(), rows);

  // The other rows were needed only for their KV.
  if (grids.outputs == 0) return;
  pick_outputs(in_order_, grids.batch, {hidden_.get(), output_hidden_.get(), hidden_row_bytes()},
               {attended_.get(), output_attended_.get(), heads_.q_width() * size_of(type_)},
               grids.outputs);
  finish_layer(w, output_attended_.get(), output_hidden_.get(), grids.outputs);
}

void Forward::finish_layer(const DeviceWeights::Layer& w, const void* attended, float* hidden,
                           int rows) {
  products_.multiply(w.out, attended, rows, hidden, DType::kF32, true);
  norm_rows(hidden, w.mlp_norm, rows);
  products_.multiply(w.gate_up, normed_.get(), rows, gate_up_.get(), type_, false);
  swiglu(in_order_, gate_up_.get(), activated_.get(), type_,
         static_cast<std::size_t>(rows) * w.down.cols);
  products_.multiply(w.down, activated_.get(), rows, hidden, DType::kF32, true);
}

}  // namespace pd::cuda
