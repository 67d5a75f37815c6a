#include "backends/mlx/module/transformer.h"

#include <mlx/compile.h>
#include <mlx/fast.h>

#include <cmath>
#include <map>

namespace pd::mlx {
namespace {

// This product alone can outgrow f16. The f16 scales of quantised weights do not say that it won't.
DType down_type(const Matrix& down, DType type) {
  return type == DType::kF32 ? type : down.quantised ? DType::kBF16 : down.type;
}

mx::array upload_vector(std::span<const float> values, DType type) {
  mx::array vector = allocate({static_cast<int>(values.size())}, type);
  convert(values.data(), DType::kF32, vector.data<void>(), type, values.size());
  return vector;
}

mx::array periods_of(const Rope& rope) {
  std::vector<float> periods = rope.frequencies;
  for (float& value : periods) value = 1 / value;
  return upload_vector(periods, DType::kF32);
}

// MLX's fused attention works in f32 inside. Where it has none, on the CPU and for unusual head
// sizes, it would round the scores to 16 bits, or overflow, unless it is given f32.
mx::Dtype attention_type(const AttentionSpec& spec, DType type) {
  const bool fused = mx::default_device() == mx::Device::gpu && spec.head_dim % 64 == 0;
  return fused ? dtype_of(type) : mx::float32;
}

// Makes one kernel of an elementwise function. Not on the CPU, where MLX would do that by running
// whichever C++ compiler is on the user's PATH.
Elementwise fuse(Elementwise function) {
  if (mx::default_device() == mx::Device::cpu) return function;
  const std::function graph = [run = std::move(function)](const std::vector<mx::array>& in) {
    return std::vector{run(in[0], in[1])};
  };
  return [kernel = mx::compile(graph, /*shapeless=*/true)](const mx::array& a, const mx::array& b) {
    return kernel({a, b})[0];
  };
}

Elementwise swiglu(mx::Dtype result) {
  return [result](const mx::array& gate, const mx::array& up) {
    const mx::array wide = mx::astype(gate, mx::float32);
    return mx::astype(wide * mx::sigmoid(wide) * up, result);
  };
}

// [queries, keys]: whether the query sees the key, in a layer with a window.
mx::array window_mask(Range queries, Range keys, int window) {
  const mx::array query = mx::expand_dims(mx::arange(queries.begin, queries.end), 1);
  const mx::array behind = query - mx::arange(keys.begin, keys.end);
  return mx::logical_and(behind >= 0, behind < window);
}

}  // namespace

Transformer::Transformer(const Model& model, DType type, ThreadPool&& loaders)
    : spec_(model.spec),
      attention_(spec_.attention(0)),
      inner_(inner_type(type)),
      attention_type_(attention_type(attention_, inner_)),
      embedding_({model.embedding}, inner_, loaders),
      final_norm_(upload_vector(model.final_norm, DType::kF32)),
      head_(spec_.tied_embeddings ? embedding_ : Linear({model.head}, inner_, loaders)),
      periods_(periods_of(spec_.ropes.front())),
      add_(fuse([](const mx::array& a, const mx::array& b) { return a + b; })) {
  std::map<mx::Dtype::Val, Elementwise> swiglus;
  for (const LayerWeights& w : model.layers) {
    Layer layer = {.attention_norm = upload_vector(w.mixer_norm, DType::kF32),
                   .qkv = Linear({w.attention.q, w.attention.k, w.attention.v}, inner_, loaders),
                   .out = Linear({w.attention.out}, inner_, loaders),
                   .mlp_norm = upload_vector(w.feed_forward_norm, DType::kF32),
                   .gate_up = Linear({w.mlp.gate, w.mlp.up}, inner_, loaders),
                   .down = Linear({w.mlp.down}, down_type(w.mlp.down, type), loaders)};
    const mx::Dtype gated = layer.down.type();
    layer.swiglu = swiglus.try_emplace(gated.val(), fuse(swiglu(gated))).first->second;
    if (attention_.qkv_bias) {
      layer.qkv_bias = mx::concatenate({upload_vector(w.attention.q_bias, inner_),
                                        upload_vector(w.attention.k_bias, inner_),
                                        upload_vector(w.attention.v_bias, inner_)});
    }
    if (attention_.qk_norm) {
      layer.q_norm = upload_vector(w.attention.q_norm, inner_);
      layer.k_norm = upload_vector(w.attention.k_norm, inner_);
    }
    layers_.push_back(std::move(layer));
  }
}

std::size_t Transformer::most_bytes(const Model& model, DType type) {
  std::size_t total = Linear::most_bytes(model.embedding, type);
  if (!model.spec.tied_embeddings) total += Linear::most_bytes(model.head, type);
  for (const LayerWeights& w : model.layers) {
    for (const Matrix* matrix : w.matrices()) {
      total +=
          Linear::most_bytes(*matrix, matrix == &w.mlp.down ? down_type(w.mlp.down, type) : type);
    }
  }
  return total;
}

mx::array Transformer::narrow(const mx::array& x) const { return mx::astype(x, dtype_of(inner_)); }

mx::array Transformer::norm(const mx::array& x, const mx::array& weight) const {
  return mx::fast::rms_norm(x, weight, spec_.norm_eps);
}

mx::array Transformer::rotate(const mx::array& heads, int start) const {
  // The scale would round badly to 16 bits, so it stays an f32.
  const mx::array scaled =
      spec_.ropes.front().scale == 1 ? heads : heads * mx::array(spec_.ropes.front().scale);
  return mx::fast::rope(scaled, attention_.head_dim, /*traditional=*/false, /*base=*/std::nullopt,
                        /*scale=*/1, start, periods_);
}

mx::array Transformer::attend(int layer, const mx::array& qkv, const Segment& segment) const {
  const Layer& w = layers_[layer];
  const int rows = segment.rows.size();
  // [1, heads, rows, head_dim]: the query heads, then those of the keys and of the values.
  const mx::array heads = mx::swapaxes(
      mx::reshape(part(qkv, 0, segment.rows), {1, rows, -1, attention_.head_dim}), 1, 2);
  const Range key_heads = {attention_.heads, attention_.heads + attention_.kv_heads};
  mx::array q = mx::astype(part(heads, 1, {0, key_heads.begin}), attention_type_);
  mx::array k = mx::astype(part(heads, 1, key_heads), attention_type_);
  if (attention_.qk_norm) {
    q = norm(q, *w.q_norm);
    k = norm(k, *w.k_norm);
  }
  KvCache& kv = (*segment.kv)[layer];
  kv.write(segment.start, narrow(rotate(k, segment.start)),
           part(heads, 1, {key_heads.end, heads.shape(1)}));

  const Range queries = segment.positions();
  const Range visible = {spec_.attention(layer).first_visible(queries.begin), queries.end};
  std::optional<mx::array> mask;
  if (spec_.attention(layer).first_visible(queries.end - 1) > visible.begin) {
    mask = window_mask(queries, visible, spec_.attention(layer).window);
  }
  const mx::array attended = mx::fast::scaled_dot_product_attention(
      mx::astype(rotate(q, segment.start), attention_type_), kv.keys(visible), kv.values(visible),
      1 / std::sqrt(static_cast<float>(attention_.head_dim)), mask || rows == 1 ? "" : "causal",
      mask);
  return mx::reshape(mx::swapaxes(narrow(attended), 1, 2), {rows, attention_.q_dim()});
}

mx::array Transformer::embed(const mx::array& tokens) const { return embedding_.rows(tokens); }

mx::array Transformer::run_layer(int layer, const mx::array& x,
                                 std::span<const Segment> segments) const {
  const Layer& w = layers_[layer];
  const mx::array qkv = narrow(w.qkv(norm(x, w.attention_norm), w.qkv_bias));
  std::vector<mx::array> attended;
  attended.reserve(segments.size());
  for (const Segment& segment : segments) attended.push_back(attend(layer, qkv, segment));
  const mx::array y = add_(x, w.out(mx::concatenate(std::move(attended), 0)));

  const std::vector<mx::array> gate_up = mx::split(w.gate_up(norm(y, w.mlp_norm)), 2, 1);
  return add_(y, w.down(w.swiglu(gate_up[0], gate_up[1])));
}

mx::array Transformer::logits(const mx::array& x) const {
  return mx::astype(head_(norm(x, final_norm_)), mx::float32);
}

}  // namespace pd::mlx
