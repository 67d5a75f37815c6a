#include "backends/coreml/graph/parts.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <memory>
#include <numbers>

#include "backends/coreml/graph/palette.h"

namespace pd::coreml {

void Parts::begin_layer(int index) {
  if (!peaks_.empty()) peaks_ = {reduce_max(concat(peaks_, 1), {1})};
  layer_ = index;
  set_scope(fmt::format("layer{}", index));
}

Weight Parts::weight(const Matrix& matrix, const char* name) const {
  return {matrix, fmt::format("layer {}'s {}", layer_, name)};
}

Variable Parts::numbers(const Shape& shape, std::vector<float> values, const char* name) {
  return constant(shape, std::bind_front(write_halves, std::move(values), weight({}, name).name));
}

Variable Parts::pattern(const std::string& key, float value, std::function<bool(int, int)> holds) {
  if (shared_.contains(key)) return shared_.at(key);
  const int size = layout.chunk;
  return shared_[key] =
             constant({1, 1, size, size}, [=, where = std::move(holds)](std::byte* data) {
               std::vector<float> values;
               for (int row = 0; row < size; ++row) {
                 for (int column = 0; column < size; ++column)
                   values.push_back(where(row, column) ? value : 0);
               }
               write_halves(values, key, data);
             });
}

Variable Parts::project(const Variable& x, const Weight& source, const Variable* bias) {
  using enum ExportOptions::Weights;
  const Shape shape = {source.rows.size(), source.cols.size(), 1, 1};
  if (layout.weights == kF16 || source.stays_f16)
    return conv(x, constant(shape, std::bind_front(&Weight::write_f16, source)), bias);
  if (layout.weights == kInt8) {
    return conv(x,
                quantized(shape, std::bind_front(&Weight::write_int8, source),
                          std::bind_front(&Weight::write_int8_scales, source)),
                bias);
  }
  const int bits = layout.weights == kPalette4 ? 4 : 8;
  const auto palette = std::make_shared<Palette>(source, bits);
  const auto fill = [&](auto write) { return std::bind_front(write, palette); };
  const Variable scaled =
      mul(x, constant({1, shape[1], 1, 1}, fill(&Palette::write_column_scales)));
  const Variable levels =
      palettised(shape, bits, fill(&Palette::write_indices), fill(&Palette::write_levels));
  const Variable product = conv(watch(scaled), levels, nullptr);
  const Variable y = mul(product, constant({1, shape[0], 1, 1}, fill(&Palette::write_row_scales)));
  return bias ? add(y, reshape(*bias, {1, shape[0], 1, 1})) : y;
}

Variable Parts::linear(const Variable& x, const Weight& source, const std::vector<float>& bias) {
  if (bias.empty()) return project(x, source, nullptr);
  const Variable offsets = numbers({source.rows.size()}, bias, "bias");
  return project(x, source, &offsets);
}

Variable Parts::to_heads(const Variable& x, int size) {
  return reshape(x, {1, x.type.shape[1] * x.type.shape[2] / size, size, layout.chunk});
}

Variable Parts::to_channels(const Variable& x) { return to_heads(x, 1); }

// x and -x together have mean 0, so their layer norm is the RMS norm of x. Squaring x with a mul op
// would overflow from 256. Epsilon may be too small for f16, so its root joins them as one more
// pair.
Variable Parts::unit(const Variable& x, int axis, float eps) {
  const int size = x.type.shape[axis];
  const float root = std::max(std::sqrt(eps * static_cast<float>(size)), 0x1p-14F);
  Shape shape = x.type.shape;
  shape[axis] = 2;
  const std::string key = fmt::format("{} {}", to_string(shape), root);
  if (!shared_.contains(key)) {
    std::vector<float> pair(count_of(shape));
    for (std::size_t i = 0; i < pair.size(); ++i)
      pair[i] = i / layout.chunk % 2 == 0 ? root : -root;
    shared_[key] = numbers(shape, std::move(pair), "epsilon");
  }
  const Variable all = concat({watch(x), times(x, -1), shared_.at(key)}, axis);
  return slice(layer_norm(all, axis, 0), axis, {0, size});
}

Variable Parts::norm(const Variable& x, int axis, float eps, std::vector<float> gain,
                     float factor) {
  const int size = x.type.shape[axis];
  if (gain.empty()) gain.assign(size, 1);
  factor *= std::sqrt(static_cast<float>(size) / static_cast<float>(size + 1));
  for (float& value : gain) value *= factor;
  Shape shape = {1, static_cast<int>(gain.size()) / size, 1, 1};
  shape[axis] = size;
  const Variable normed = unit(x, axis, eps);
  return mul(normed, numbers(shape, std::move(gain), "norm"));
}

// The hardware's table for tanh is four times as close as its table for the sigmoid. The silu op
// may be lowered through fp32, and so leave the Neural Engine.
Variable Parts::sigmoid(const Variable& x, float factor) {
  return add(times(tanh(times(x, 0.5F)), factor / 2), scalar(factor / 2));
}

Variable Parts::activate(Activation activation, const Variable& gate, const Variable& up,
                         float factor) {
  if (activation == Activation::kSquaredRelu) {
    const Variable positive = maximum(up, scalar(0));
    return mul(times(positive, factor), positive);
  }
  if (activation == Activation::kSilu) return mul(silu(gate, factor), up);
  // Beyond 8 the result is settled, and the cube would overflow.
  const Variable near = minimum(maximum(gate, scalar(-8)), scalar(8));
  const float slope = 2 * std::sqrt(2 / std::numbers::pi_v<float>);
  const Variable inner = mul(near, add(times(mul(near, near), slope * 0.044715F), scalar(slope)));
  return mul(mul(gate, sigmoid(inner, factor)), up);
}

Variable Parts::watch(const Variable& x) {
  peaks_.push_back(reduce_max(abs(x), {1, 2}));
  return x;
}

void Parts::watch_scores(const Variable& scores, const std::vector<int>& other_axes) {
  peaks_.push_back(reshape(reduce_max(scores, other_axes), {1, 1, 1, layout.chunk}));
}

void Parts::output_peak() { output(reduce_max(concat(peaks_, 1), {1}), feature::kPeak); }

}  // namespace pd::coreml
