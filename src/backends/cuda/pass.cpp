#include "backends/cuda/pass.h"

#include <algorithm>
#include <utility>

namespace pd::cuda {
namespace {

// For Launch::shared_share. A single token's packed weights wait in shared memory.
constexpr int kMostlyCache = 25;
constexpr int kAllShared = 100;

Launch make_launch(cudaStream_t stream, const CudaOptions& options, bool overlap,
                   int shared_share) {
  Gpu gpu = current_gpu();
  gpu.hopper &= !options.baseline_only;
  return {stream, gpu, overlap, shared_share};
}

}  // namespace

Pass::Pass(const ModelSpec& model_spec, const DeviceWeights& model_weights, int most_rows,
           int most_outputs, cudaStream_t stream, const CudaOptions& options)
    : spec(model_spec),
      weights(model_weights),
      layout(spec),
      max_rows(most_rows),
      hidden_width(weights.embedding.cols),
      in_order_(make_launch(stream, options, false, kMostlyCache)),
      overlapped_(
          make_launch(stream, options, true, weights.any_packed ? kAllShared : kMostlyCache)),
      products_(make_launch(stream, options, true, kMostlyCache), weights) {
  const auto widest = [&](const auto& size_of_layer) -> std::size_t {
    return size_of_layer(std::ranges::max(weights.layers, {}, size_of_layer));
  };
  using Layer = DeviceWeights::Layer;
  const std::size_t widest_mixer = widest([](const Layer& w) { return w.mixer_out.cols; });
  const std::size_t widest_mlp = widest([](const Layer& w) { return w.mlp.down.cols; });
  const std::size_t widest_normed =
      widest([&](const Layer& w) { return std::max(hidden_width, w.latent.q.cols); });
  const std::size_t outputs = most_outputs;
  all_hidden_ = device_zeros<float>(max_rows * hidden_width);
  output_hidden_ = device_zeros<float>(outputs * hidden_width);
  result_ = device_zeros<float>(max_rows * hidden_width);
  projected_ =
      device_zeros<float>(max_rows * widest([](const Layer& w) { return w.mixer_in.rows; }));
  angles_ = device_zeros<float2>(max_rows * weights.first_pair.back());
  narrowed_ = device_zeros(max_rows * widest_normed * sizeof(float));
  mixed_ = allocate_rows(widest_mixer);
  kept_ = device_zeros(outputs * widest_mixer * size_of(weights.type));
  gate_up_ = allocate_rows(2 * widest_mlp);
  activated_ = allocate_rows(widest_mlp);
}

DeviceArray<> Pass::allocate_rows(std::size_t width) const {
  return device_zeros(width * std::max(max_rows * size_of(weights.type), sizeof(float)));
}

void Pass::begin(const Grids& grids) {
  grids_ = grids;
  fused_ = grids.rows == 1;
  launched_ = false;
  hidden_ = all_hidden_.get();
}

const void* Pass::keep_outputs(int width) {
  const int outputs = grids_.outputs;
  if (outputs > 0) {
    pick_outputs(in_order_, grids_.batch,
                 {hidden_, output_hidden_.get(), hidden_width * sizeof(float)},
                 {mixed(), kept_.get(), width * size_of(type())}, outputs);
  }
  grids_ = {grids_.batch + 1, outputs, outputs, 0, outputs, grids_.context};
  hidden_ = output_hidden_.get();
  return kept_.get();
}

Launch Pass::next_launch() {
  if (!fused_) return in_order_;
  // Later kernels read the step's lookups before they wait, so the first must see them complete.
  Launch launch = overlapped_;
  launch.overlap = std::exchange(launched_, true);
  return launch;
}

void Pass::look_up(const Projection& table, Lookup args) const {
  args.batch = grids_.batch;
  args.table = table.parts.front();
  cuda::look_up(in_order_, args, rows());
}

void Pass::matvec(const Projection& weight, const Input& input, Matvec args) {
  args.x = static_cast<const float*>(input.rows);
  args.norm = input.norm;
  args.eps = spec.norm_eps;
  args.norm_size = input.wide;
  for (const DeviceMatrix& part : weight.parts) {
    args.weight = part;
    (part.packed ? packed_matvec : plain_matvec)(next_launch(), args);
  }
}

const void* Pass::narrow(const Input& input, DType type) {
  if (input.wide == 0) return input.rows;
  rms_norm(in_order_,
           {static_cast<const float*>(input.rows), input.norm, spec.norm_eps, input.wide,
            narrowed_.get(), type},
           rows());
  return narrowed_.get();
}

void Pass::project(const Projection& weight, const Input& input, float* out) {
  if (fused_) return matvec(weight, input, {.out = out});
  products_.multiply(weight, narrow(input, weight.type()), rows(), out, DType::kF32, false);
}

Pass::Input Pass::activate(const Projection& gate_up, Activation activation, const Input& input) {
  const auto wide = [](const DeviceArray<>& rows) { return reinterpret_cast<float*>(rows.get()); };
  if (fused_ && gate_up.parts.size() == 1) {
    matvec(gate_up, input,
           {.out = wide(activated_), .then = Matvec::kActivate, .activation = activation});
    return {activated_.get()};
  }
  if (fused_) {
    matvec(gate_up, input, {.out = wide(gate_up_)});
  } else {
    products_.multiply(gate_up, narrow(input, type()), rows(), gate_up_.get(), type(), false);
  }
  cuda::activate(next_launch(), activation, gate_up_.get(), activated_.get(), type(),
                 static_cast<std::size_t>(rows()) * gate_up.rows / inputs_of(activation));
  return {activated_.get()};
}

void Pass::add(const Projection& weight, const Input& input, const Joining& how) {
  if (how.only_adds() && fused_) {
    matvec(weight, input, {.out = hidden_, .then = Matvec::kAdd, .bias = how.bias});
  } else if (how.only_adds() && !how.bias) {
    products_.multiply(weight, narrow(input, type()), rows(), hidden_, DType::kF32, true);
  } else {
    project(weight, input, result_.get());
    add(result_.get(), how);
  }
}

void Pass::add(const float* result, const Joining& how) {
  join(next_launch(), result, how, spec.hidden, hidden_, rows());
}

}  // namespace pd::cuda
