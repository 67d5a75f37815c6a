#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "backends/coreml/graph/weight.h"
#include "backends/coreml/layout.h"
#include "backends/coreml/package/builder.h"

namespace pd::coreml {

// A function under construction, and the pieces that every kind of layer is made of. Activations
// are [1, channels, 1, chunk], or [1, heads, size, chunk] between a mixer's projections.
class Parts : public Builder {
 public:
  Parts(const Layout& whole, int past_columns) : layout(whole), past(past_columns) {}

  const Layout& layout;
  const int past;

  int layer() const { return layer_; }
  void begin_layer(int index);
  // The last gives what it keeps and nothing more.
  bool is_last() const { return layer_ == layout.last_layer; }

  Weight weight(const Matrix& matrix, const char* name) const;
  Variable linear(const Variable& x, const Weight& source, const std::vector<float>& bias = {});
  Variable numbers(const Shape& shape, std::vector<float> values, const char* name);
  // [1, 1, chunk, chunk], with `value` wherever holds(row, column). Equal keys give one constant.
  Variable pattern(const std::string& key, float value, std::function<bool(int, int)> holds);

  Variable times(const Variable& x, float factor) {
    return factor == 1 ? x : mul(x, scalar(factor));
  }
  Variable to_heads(const Variable& x, int size);
  Variable to_channels(const Variable& x);

  // rms along `axis`, times `factor` and any `gain`. That has a number for each place on the axis,
  // or for each of every head.
  Variable norm(const Variable& x, int axis, float eps, std::vector<float> gain = {},
                float factor = 1);
  // Each of these is times `factor`, at no further cost.
  Variable sigmoid(const Variable& x, float factor = 1);
  // The same without a gain. Along the axis its length is the root of the size plus 1.
  Variable unit(const Variable& x, int axis, float eps);
  Variable silu(const Variable& x, float factor = 1) { return mul(x, sigmoid(x, factor)); }
  Variable activate(Activation activation, const Variable& gate, const Variable& up, float factor);

  // The Neural Engine turns infinities into zeros, in a norm, a softmax or a sum of two. So
  // whatever goes into those is watched, and the largest value in each column becomes an output.
  Variable watch(const Variable& x);
  void watch_scores(const Variable& scores, const std::vector<int>& other_axes);
  void output_peak();

 private:
  Variable project(const Variable& x, const Weight& source, const Variable* bias);

  int layer_ = 0;
  std::map<std::string, Variable> shared_;
  std::vector<Variable> peaks_;  // of the function so far, and of this layer's watched values
};

}  // namespace pd::coreml
