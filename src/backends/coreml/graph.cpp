#include "backends/coreml/graph.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "backends/coreml/half.h"
#include "backends/coreml/package/builder.h"
#include "base/error.h"

namespace pd::coreml {
namespace {

// One of the model's tensors, as the rows of a matrix, and what an error calls it.
struct Weight {
  Matrix matrix;
  std::string name;

  // Throws Error unless every number is finite in f16.
  void read_row(int row, std::vector<Half>& out) const {
    out.resize(matrix.cols);
    matrix.read_row(row, out.data(), DType::kF16);
    if (!std::isfinite(largest_magnitude(out))) {
      fail(
          "{} has a weight beyond the range of f16, which Core ML needs; prefill on another device",
          name);
    }
  }

  void write_f16(std::byte* data) const {
    std::vector<Half> row;
    for (int i = 0; i < matrix.rows; ++i, data += row.size() * sizeof(Half)) {
      read_row(i, row);
      std::memcpy(data, row.data(), row.size() * sizeof(Half));
    }
  }

  // Rounded up, so that the largest weight of the row is not clipped, and never zero.
  Half scale(int index) const {
    std::vector<Half> row;
    read_row(index, row);
    const float exact = largest_magnitude(row) / 127;
    const Half nearest = to_half(exact);
    return nearest == 0 || from_half(nearest) < exact ? nearest + 1 : nearest;
  }

  void write_scales(std::byte* data) const {
    for (int i = 0; i < matrix.rows; ++i) {
      const Half value = scale(i);
      std::memcpy(data + i * sizeof(Half), &value, sizeof(Half));
    }
  }

  void write_int8(std::byte* data) const {
    std::vector<float> row(matrix.cols);
    for (int i = 0; i < matrix.rows; ++i) {
      const float step = from_half(scale(i));
      matrix.read_row(i, row.data());
      for (const float value : row) {
        *data++ = static_cast<std::byte>(
            static_cast<int>(std::rint(std::clamp(value / step, -127.0F, 127.0F))));
      }
    }
  }
};

// Activations are [1, channels, 1, chunk], or [1, heads, head_dim, chunk] around attention.
class Graph {
 public:
  Graph(const Model& model, const Layout& layout)
      : model_(model), spec_(model.spec), attention_(spec_.attention(0)), layout_(layout) {}

  Draft draft(Range layers) {
    Variable x = ops_.input(feature::kHiddenIn, {1, spec_.hidden, 1, layout_.chunk});
    for (layer_ = layers.begin; layer_ < layers.end; ++layer_) x = layer(x);
    if (layout_.attends(layers.end - 1)) ops_.output_last(feature::kHiddenOut);
    return ops_.finish();
  }

 private:
  Variable layer(const Variable& input) {
    const LayerWeights& w = model_.layers[layer_];
    ops_.set_scope(fmt::format("layer{}", layer_));
    Variable normed = rms_norm(input, 1, w.mixer_norm, "attention norm");

    Variable k = split_heads(linear(normed, w.attention.k, w.attention.k_bias, "key projection"));
    if (attention_.qk_norm) k = rms_norm(k, 2, w.attention.k_norm, "key norm");
    rotate(k);
    k = ops_.output_last(feature::new_keys(layer_));
    split_heads(linear(normed, w.attention.v, w.attention.v_bias, "value projection"));
    const Variable v = ops_.output_last(feature::new_values(layer_));
    if (!layout_.attends(layer_)) return input;

    Variable q = split_heads(linear(normed, w.attention.q, w.attention.q_bias, "query projection"));
    if (attention_.qk_norm) q = rms_norm(q, 2, w.attention.q_norm, "query norm");
    // Scaled before the product, which might otherwise overflow.
    q = rotate(ops_.mul(q, ops_.scalar(1 / std::sqrt(static_cast<float>(attention_.head_dim)))));
    const Variable x =
        ops_.add(input, linear(attend(q, k, v), w.attention.out, {}, "output projection"));

    normed = rms_norm(x, 1, w.feed_forward_norm, "MLP norm");
    const Variable gate = linear(normed, w.mlp.gate, {}, "gate projection");
    const Variable up = linear(normed, w.mlp.up, {}, "up projection");
    // Not the silu op, which may be lowered through fp32 and so leave the Neural Engine.
    const Variable inner = ops_.mul(ops_.mul(gate, ops_.sigmoid(gate)), up);
    return ops_.add(x, linear(inner, w.mlp.down, {}, "down projection"));
  }

  Weight weight(const Matrix& matrix, const char* name) const {
    return {matrix, fmt::format("layer {}'s {}", layer_, name)};
  }

  Variable vector(const std::vector<float>& values, const Shape& shape, const char* name) {
    const Matrix row = {DType::kF32, 1, static_cast<int>(values.size()),
                        reinterpret_cast<const std::byte*>(values.data())};
    return ops_.constant(shape, std::bind_front(&Weight::write_f16, weight(row, name)));
  }

  Variable linear(const Variable& x, const Matrix& matrix, const std::vector<float>& bias,
                  const char* name) {
    const Weight source = weight(matrix, name);
    const Shape shape = {matrix.rows, matrix.cols, 1, 1};
    const Variable kernel =
        layout_.int8 ? ops_.quantized(shape, std::bind_front(&Weight::write_int8, source),
                                      std::bind_front(&Weight::write_scales, source))
                     : ops_.constant(shape, std::bind_front(&Weight::write_f16, source));
    if (bias.empty()) return ops_.conv(x, kernel, nullptr);
    const Variable offsets = vector(bias, {matrix.rows}, name);
    return ops_.conv(x, kernel, &offsets);
  }

  // x and -x together have mean 0, so their layer norm is the RMS norm of x. Squaring x with a mul
  // op would overflow from 256.
  Variable rms_norm(const Variable& x, int axis, const std::vector<float>& gain, const char* name) {
    const int size = x.type.shape[axis];
    const Variable both = ops_.concat({x, ops_.mul(x, ops_.scalar(-1))}, axis);
    // An epsilon that rounded to zero would turn a column of zeros into NaN.
    const float epsilon = std::max(spec_.norm_eps, from_half(1));
    const Variable unit = ops_.slice(ops_.layer_norm(both, axis, epsilon), axis, {0, size});
    Shape shape = {1, 1, 1, 1};
    shape[axis] = size;
    return ops_.mul(unit, vector(gain, shape, name));
  }

  Variable split_heads(const Variable& x) {
    return ops_.reshape(
        x, {1, x.type.shape[1] / attention_.head_dim, attention_.head_dim, layout_.chunk});
  }

  // The driver negates the first half of the sines, and folds RoPE's scale into both tables.
  Variable rotate(const Variable& x) {
    const int dim = attention_.head_dim;
    const Shape table = {1, 1, dim, layout_.chunk};
    const Variable swapped =
        ops_.concat({ops_.slice(x, 2, {dim / 2, dim}), ops_.slice(x, 2, {0, dim / 2})}, 2);
    const Variable along = ops_.mul(x, ops_.input(feature::kCos, table));
    const Variable across = ops_.mul(swapped, ops_.input(feature::kSin, table));
    return ops_.add(along, across);
  }

  Variable attend(const Variable& q, const Variable& k, const Variable& v) {
    const Shape past = {1, attention_.kv_heads, attention_.head_dim, layout_.past};
    const Variable keys = ops_.concat({ops_.input(feature::past_keys(layer_), past), k}, 3);
    const Variable values = ops_.concat({ops_.input(feature::past_values(layer_), past), v}, 3);
    const int together = layout_.head_by_head() ? 1 : attention_.group();
    std::vector<Variable> parts;
    for (int kv_head = 0; kv_head < attention_.kv_heads; ++kv_head) {
      const Variable its_keys = ops_.slice(keys, 1, {kv_head, kv_head + 1});
      const Variable its_values = ops_.slice(values, 1, {kv_head, kv_head + 1});
      for (int i = 0; i < attention_.group(); i += together) {
        const int head = kv_head * attention_.group() + i;
        const Variable queries = ops_.slice(q, 1, {head, head + together});
        parts.push_back(layout_.head_by_head() ? attend_head(queries, its_keys, its_values)
                                               : attend_group(queries, its_keys, its_values));
      }
    }
    return ops_.reshape(ops_.concat(parts, 1), {1, attention_.q_dim(), 1, layout_.chunk});
  }

  Variable mask(const Shape& shape) {
    return ops_.input(feature::mask(layout_.windows[layer_]), shape);
  }

  // All query heads of one KV head, which is broadcast over them. Keys lie along the last axis.
  Variable attend_group(const Variable& q, const Variable& keys, const Variable& values) {
    const Variable scores = ops_.matmul(q, true, keys, false);
    const Variable masked = ops_.add(scores, mask({1, 1, layout_.chunk, layout_.keys()}));
    return ops_.matmul(values, false, ops_.softmax(masked, 3), true);
  }

  // One query head. Keys lie along the channels, as Apple advises for the Neural Engine.
  Variable attend_head(const Variable& q, const Variable& keys, const Variable& values) {
    const Shape by_channel = {1, layout_.keys(), 1, layout_.chunk};
    const Variable scores = ops_.reshape(ops_.matmul(keys, true, q, false), by_channel);
    const Variable shares = ops_.softmax(ops_.add(scores, mask(by_channel)), 1);
    return ops_.matmul(values, false, ops_.reshape(shares, {1, 1, layout_.keys(), layout_.chunk}),
                       false);
  }

  const Model& model_;
  const ModelSpec& spec_;
  const AttentionSpec& attention_;
  const Layout& layout_;
  Builder ops_;
  int layer_ = 0;
};

}  // namespace

Draft draft_package(const Model& model, const Layout& layout, Range layers) {
  return Graph(model, layout).draft(layers);
}

}  // namespace pd::coreml
