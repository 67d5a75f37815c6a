#include "backends/mlx/module/transformer.h"

#include <mlx/compile.h>
#include <mlx/fast.h>

#include <cmath>

namespace pd::mlx {
namespace {

// One matrix on top of the next.
mx::array upload(std::initializer_list<Matrix> matrices, DType type) {
  const int cols = matrices.begin()->cols;
  int rows = 0;
  for (const Matrix& matrix : matrices) rows += matrix.rows;
  mx::array stacked = allocate({rows, cols}, type);
  auto* to = stacked.data<std::byte>();
  for (const Matrix& matrix : matrices) {
    const std::size_t count = static_cast<std::size_t>(matrix.rows) * cols;
    convert(matrix.data, matrix.type, to, type, count);
    to += count * size_of(type);
  }
  return stacked;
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

std::vector<mx::array> swiglu(const std::vector<mx::array>& gate_and_up) {
  const mx::array& gate = gate_and_up[0];
  return {gate * mx::sigmoid(gate) * gate_and_up[1]};
}

// [queries, keys]: whether the query sees the key, in a layer with a window.
mx::array window_mask(Range queries, Range keys, int window) {
  const mx::array query = mx::expand_dims(mx::arange(queries.begin, queries.end), 1);
  const mx::array behind = query - mx::arange(keys.begin, keys.end);
  return mx::logical_and(behind >= 0, behind < window);
}

}  // namespace

Transformer::Transformer(const Model& model, DType type)
    : spec_(model.spec),
      embedding_(upload({model.embedding}, type)),
      final_norm_(upload_vector(model.final_norm, type)),
      head_(mx::transpose(spec_.tied_embeddings ? embedding_ : upload({model.head}, type))),
      periods_(periods_of(spec_.rope)),
      swiglu_(swiglu) {
  // On the CPU, compiling would run whichever C++ compiler is on the user's PATH.
  if (mx::default_device() == mx::Device::gpu) swiglu_ = mx::compile(swiglu, /*shapeless=*/true);

  for (const LayerWeights& w : model.layers) {
    Layer layer = {.attention_norm = upload_vector(w.attention_norm, type),
                   .qkv = mx::transpose(upload({w.q, w.k, w.v}, type)),
                   .out = mx::transpose(upload({w.out}, type)),
                   .mlp_norm = upload_vector(w.mlp_norm, type),
                   .gate_up = mx::transpose(upload({w.gate, w.up}, type)),
                   .down = mx::transpose(upload({w.down}, type))};
    if (spec_.qkv_bias) {
      layer.qkv_bias =
          mx::concatenate({upload_vector(w.q_bias, type), upload_vector(w.k_bias, type),
                           upload_vector(w.v_bias, type)});
    }
    if (spec_.qk_norm) {
      layer.q_norm = upload_vector(w.q_norm, type);
      layer.k_norm = upload_vector(w.k_norm, type);
    }
    layers_.push_back(std::move(layer));
  }
}

mx::array Transformer::norm(const mx::array& x, const mx::array& weight) const {
  return mx::fast::rms_norm(x, weight, spec_.norm_eps);
}

mx::array Transformer::rotate(const mx::array& heads, int start) const {
  mx::array turned = mx::fast::rope(heads, spec_.head_dim, /*traditional=*/false,
                                    /*base=*/std::nullopt, /*scale=*/1, start, periods_);
  if (spec_.rope.scale == 1) return turned;
  // In f32, since the scale itself would round badly to bf16.
  return mx::astype(turned * mx::array(spec_.rope.scale), heads.dtype());
}

mx::array Transformer::attend(int layer, const mx::array& qkv, const Segment& segment) const {
  const Layer& w = layers_[layer];
  const int rows = segment.rows.size();
  // [1, heads, rows, head_dim]: the query heads, then those of the keys and of the values.
  const mx::array heads =
      mx::swapaxes(mx::reshape(part(qkv, 0, segment.rows), {1, rows, -1, spec_.head_dim}), 1, 2);
  const Range key_heads = {spec_.heads, spec_.heads + spec_.kv_heads};
  mx::array q = part(heads, 1, {0, key_heads.begin});
  mx::array k = part(heads, 1, key_heads);
  if (spec_.qk_norm) {
    q = norm(q, *w.q_norm);
    k = norm(k, *w.k_norm);
  }
  KvCache& kv = (*segment.kv)[layer];
  kv.write(segment.start, rotate(k, segment.start),
           part(heads, 1, {key_heads.end, heads.shape(1)}));

  const Range queries = segment.positions();
  const Range visible = {spec_.first_visible(layer, queries.begin), queries.end};
  std::optional<mx::array> mask;
  if (spec_.first_visible(layer, queries.end - 1) > visible.begin) {
    mask = window_mask(queries, visible, spec_.windows[layer]);
  }
  const mx::array attended = mx::fast::scaled_dot_product_attention(
      rotate(q, segment.start), kv.keys(visible), kv.values(visible),
      1 / std::sqrt(static_cast<float>(spec_.head_dim)), mask || rows == 1 ? "" : "causal", mask);
  return mx::reshape(mx::swapaxes(attended, 1, 2), {rows, spec_.q_dim()});
}

mx::array Transformer::embed(const mx::array& tokens) const {
  return mx::take(embedding_, tokens, 0);
}

mx::array Transformer::run_layer(int layer, const mx::array& x,
                                 std::span<const Segment> segments) const {
  const Layer& w = layers_[layer];
  mx::array qkv = mx::matmul(norm(x, w.attention_norm), w.qkv);
  if (w.qkv_bias) qkv = qkv + *w.qkv_bias;
  std::vector<mx::array> attended;
  for (const Segment& segment : segments) attended.push_back(attend(layer, qkv, segment));
  const mx::array y = x + mx::matmul(mx::concatenate(std::move(attended), 0), w.out);

  const mx::array gate_up = mx::matmul(norm(y, w.mlp_norm), w.gate_up);
  return y + mx::matmul(swiglu_(mx::split(gate_up, 2, 1))[0], w.down);
}

mx::array Transformer::logits(const mx::array& x) const {
  return mx::astype(mx::matmul(norm(x, final_norm_), head_), mx::float32);
}

}  // namespace pd::mlx
