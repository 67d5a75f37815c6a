#include "backends/cuda/pass.h"

#include <algorithm>
#include <utility>

namespace pd::cuda {
namespace {

// For Launch::shared_share. Packed weights wait in shared memory.
constexpr int kMostlyCache = 25;
constexpr int kAllShared = 100;
// Up to here, a router is faster if each token reads it on its own.
constexpr int kFewRoutedTokens = 16;

Launch make_launch(cudaStream_t stream, const CudaOptions& options, int shared_share) {
  const Gpu gpu = current_gpu();
  return {stream, options.kernels.empty() ? gpu : gpu.as_baseline(), false, shared_share};
}

bool all_small(const DeviceWeights& weights, const Gpu& gpu) {
  const auto is_small = [&](const Projection* weight) {
    std::size_t bytes = 0;
    for (const DeviceMatrix& part : weight->parts) bytes += part.bytes();
    return is_small_product(gpu, bytes);
  };
  return std::ranges::all_of(weights.layers, [&](const DeviceWeights::Layer& w) {
    return w.experts.router.rows == 0 && std::ranges::all_of(w.projections(), is_small);
  });
}

}  // namespace

Pass::Pass(const ModelSpec& model_spec, const DeviceWeights& model_weights, int most_rows,
           int most_outputs, cudaStream_t stream, const CudaOptions& options)
    : spec(model_spec),
      weights(model_weights),
      layout(spec),
      max_rows(most_rows),
      hidden_width(round_up(spec.hidden, kPad)),
      in_order_(make_launch(stream, options, kMostlyCache)),
      overlapped_(make_launch(stream, options, weights.any_packed ? kAllShared : kMostlyCache)),
      products_(stream, in_order_.gpu),
      most_fused_(weights.any_packed ? kFewTokens : 1),
      all_small_(all_small(weights, in_order_.gpu)) {
  const auto widest = [&](const auto& size_of_layer) -> std::size_t {
    return size_of_layer(std::ranges::max(weights.layers, {}, size_of_layer));
  };
  using Layer = DeviceWeights::Layer;
  const std::size_t widest_mixer = widest([](const Layer& w) { return w.mixer_out.cols; });
  const std::size_t widest_mlp = widest([](const Layer& w) { return w.mlp.down.cols; });
  const std::size_t widest_normed = widest(
      [&](const Layer& w) { return std::max({hidden_width, w.latent.q.cols, weights.join.cols}); });
  const std::size_t outputs = most_outputs;
  all_hidden_ = device_zeros<float>(max_rows * hidden_width);
  output_hidden_ = device_zeros<float>(outputs * hidden_width);
  result_ = device_zeros<float>(max_rows * hidden_width);
  projected_ =
      device_zeros<float>(max_rows * widest([](const Layer& w) { return w.mixer_in.rows; }));
  angles_ = device_zeros<float2>(max_rows * weights.first_pair.back());
  narrowed_ =
      device_zeros(sizeof(float) * std::max(max_rows * widest_normed,
                                            most_fused_ * std::max(widest_mixer, widest_mlp)));
  quads_ = device_zeros(quads_bytes(kFewRoutedTokens, kMostMatvecCols));
  mixed_ = allocate_rows(widest_mixer);
  kept_ = device_zeros(outputs * widest_mixer * sizeof(float));
  const bool in_parts = std::ranges::any_of(
      weights.layers, [](const Layer& w) { return w.mlp.gate_up.parts.size() > 1; });
  const std::size_t widest_gate_up = widest([](const Layer& w) {
    const Projection& weight = w.mlp.gate_up;
    return Products::goes_to_blas(weight) || weight.parts.size() > 1 ? weight.rows : 0;
  });
  gate_up_ = in_parts ? device_zeros(max_rows * widest_gate_up * sizeof(float))
                      : allocate_rows(widest_gate_up);
  activated_ = allocate_rows(widest_mlp);
  const auto needs_blas = [](const Layer& w) {
    return std::ranges::any_of(w.projections(),
                               [](const Projection* one) { return Products::goes_to_blas(*one); });
  };
  if (Products::goes_to_blas(weights.head) || std::ranges::any_of(weights.layers, needs_blas))
    products_.blas();
}

DeviceArray<> Pass::allocate_rows(std::size_t width) const {
  return device_zeros(width *
                      std::max(max_rows * size_of(weights.type), most_fused_ * sizeof(float)));
}

void Pass::begin(const Grids& grids) {
  grids_ = grids;
  fuse_if_few();
  hidden_ = all_hidden_.get();
}

void Pass::begin_layer(int layer) {
  streamed_ = offload && offload->begin_layer(layer);
  if (streamed_) launched_ = false;  // kernels fetch their weights before they wait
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
  // Later kernels read the step's lookups before they wait, so the first must see them complete.
  Launch launch = overlapped_;
  launch.overlap = std::exchange(launched_, true) && launch.overlap;
  launch.overlap &= fused_ || weights.any_packed;  // between cuBLASLt's kernels, it only costs time
  return launch;
}

void Pass::look_up(const Projection& table, Lookup args) {
  launched_ = false;
  args.batch = grids_.batch;
  args.table = table.parts.front();
  cuda::look_up(in_order_, args, rows());
}

void Pass::matvec(const Projection& weight, const Input& input, Matvec args) {
  args.x = static_cast<const float*>(input.rows);
  args.norm = input.norm;
  args.eps = spec.norm_eps;
  args.norm_size = input.wide;
  args.tokens = rows();
  if (all_small_) {
    // Then each product fits on the card beside the next one, and the mixer's beside its attention.
    const int sms = in_order_.gpu.multiprocessors;
    args.sms = args.then == Then::kActivate ? sms - sms / 3 : sms / (input.rows == mixed() ? 4 : 3);
  }
  args.quads = quads_.get();
  Matvec::Chosen& chosen = args.chosen;
  chosen.out_step = weight.rows / (args.then == Then::kActivate ? inputs_of(args.activation) : 1);
  chosen.bias_step = weight.rows;
  args.x_step = std::max(chosen.count * chosen.x_step, weight.cols);
  args.out_step = (chosen.summed ? 1 : chosen.count) * chosen.out_step;

  std::vector<DeviceMatrix> packed;
  for (const DeviceMatrix& part : weight.parts) {
    if (part.packed) {
      packed.push_back(part);
    } else {
      plain_matvec(next_launch(), part, args);
    }
  }
  for (std::span rest(packed); !rest.empty();) {
    const std::size_t count = std::min<std::size_t>(rest.size(), kMostParts);
    packed_matvec(next_launch(), rest.first(count), args);
    rest = rest.subspan(count);
  }
}

// Each token reads plain weights on its own, which suits only those that stay in the cache.
bool Pass::by_matvec(const Projection& weight) const {
  constexpr std::size_t kMostReadAgain = 40 << 20;
  const bool small = !Products::goes_to_blas(weight) || rows() == 1 ||
                     rows() * weight.parts.front().bytes() <= kMostReadAgain;
  const bool is_router = weight.type() != weights.type && rows() <= kFewRoutedTokens;
  return small && (fused_ || is_router);
}

void Pass::by_blas(const Projection& weight, const Input& input, void* out, DType out_type,
                   bool adds) {
  const Input wide = {input.rows, weight.cols};
  products_.blas().multiply(weight.parts.front(),
                            narrow(fused_ && input.wide == 0 ? wide : input, weight.type()), rows(),
                            out, out_type, adds);
}

const void* Pass::narrow(const Input& input, DType type) {
  if (input.wide == 0) return input.rows;
  rms_norm(next_launch(),
           {static_cast<const float*>(input.rows), input.norm, spec.norm_eps, input.wide,
            narrowed_.get(), type},
           rows());
  return narrowed_.get();
}

void Pass::multiply(const Projection& weight, const Input& input, Product args) {
  args.x = narrow(input, weight.type());
  args.tokens = rows();
  products_.multiply(next_launch(), weight, args);
}

void Pass::ask_host(const Projection& weight, const Input& input, Send args) {
  args.batch = grids_.batch;
  args.call = offload->call_for(weight);
  args.x = input.rows;
  args.type = input.wide > 0 ? DType::kF32 : type();
  args.size = input.wide > 0 ? input.wide : weight.host_matrices().front()->cols;
  args.norm = input.norm;
  args.eps = spec.norm_eps;
  send(next_launch(), offload->mailbox(), args, rows());
}

void Pass::by_host(const Projection& weight, const Input& input, Receive args) {
  ask_host(weight, input);
  await_answer(next_launch(), offload->mailbox());
  args.batch = grids_.batch;
  std::ranges::transform(weight.host_matrices(), args.widths.begin(), &Matrix::rows);
  receive(next_launch(), offload->mailbox(), args, rows());
}

void Pass::project(const Projection& weight, const Input& input, float* out) {
  if (is_on_host(weight)) return by_host(weight, input, {.out = out, .width = weight.rows});
  if (by_matvec(weight)) return matvec(weight, input, {.out = out});
  if (!Products::goes_to_blas(weight)) return multiply(weight, input, {.out = out});
  by_blas(weight, input, out, DType::kF32, false);
}

Pass::Input Pass::activate(const Projection& gate_up, Activation activation, const Input& input) {
  if (is_on_host(gate_up)) {
    by_host(gate_up, input,
            {.activation = activation,
             .out = activated_.get(),
             .width = gate_up.rows / inputs_of(activation),
             .out_type = type()});
    return {activated_.get()};
  }
  const bool together = gate_up.parts.size() == 1;
  DType between = DType::kF32;
  if (together && by_matvec(gate_up)) {
    matvec(gate_up, input,
           {.out = reinterpret_cast<float*>(activated_.get()),
            .then = Then::kActivate,
            .activation = activation});
    return {activated_.get()};
  }
  if (Products::goes_to_blas(gate_up)) {
    between = type();
    by_blas(gate_up, input, gate_up_.get(), between, false);
  } else if (together) {
    multiply(gate_up, input,
             {.out = activated_.get(), .then = Then::kActivate, .activation = activation});
    return {activated_.get()};
  } else {
    project(gate_up, input, reinterpret_cast<float*>(gate_up_.get()));
  }
  cuda::activate(next_launch(), activation, gate_up_.get(), between, activated_.get(), type(),
                 static_cast<std::size_t>(rows()) * gate_up.rows / inputs_of(activation));
  return {activated_.get()};
}

void Pass::add(const Projection& weight, const Input& input, const Joining& how) {
  const bool adds = how.only_adds() && !is_on_host(weight);
  if (adds && by_matvec(weight)) {
    matvec(weight, input, {.out = hidden_, .then = Then::kAdd, .bias = how.bias});
  } else if (adds && !Products::goes_to_blas(weight)) {
    multiply(weight, input, {.out = hidden_, .then = Then::kAdd, .bias = how.bias});
  } else if (adds && !how.bias) {
    by_blas(weight, input, hidden_, DType::kF32, true);
  } else {
    project(weight, input, result_.get());
    add(result_.get(), how);
  }
}

void Pass::add(const float* result, const Joining& how) {
  join(next_launch(), result, how, spec.hidden, hidden_, rows());
}

}  // namespace pd::cuda
