#pragma once

#include <map>
#include <string>
#include <vector>

#include "backends/coreml/package/writer.h"
#include "base/types.h"

namespace pd::coreml {

// Puts a program together op by op. Each function works out its result's shape and spells out
// every parameter, since Core ML fills in no default. It trusts its operands to fit.
class Builder {
 public:
  // The names of what follows start with this, so that Core ML's reports can be traced back.
  void set_scope(std::string scope) { scope_ = std::move(scope); }

  // An input is added when it is first asked for, so none goes unused.
  Variable input(const std::string& name, const Shape& shape);
  // Makes an op's result an output under this name, and returns it as renamed. Its old name is
  // gone.
  Variable output(const Variable& result, const std::string& name);
  Draft finish();

  Variable scalar(float value);
  Variable constant(const Shape& shape, Fill f16);
  // Each slice of axis 0 has its own scale.
  Variable quantized(const Shape& shape, Fill int8, Fill f16_scales);
  // Each number is one of 2^bits, for 4 or 8 bits. `shape` has four axes.
  Variable palettised(const Shape& shape, int bits, Fill indices, Fill f16_palette);

  // `weight` is [out, in, 1, 1], or [channels, 1, 1, taps] for each channel on its own. `bias` may
  // be null.
  Variable conv(const Variable& x, const Variable& weight, const Variable* bias);
  Variable matmul(const Variable& x, bool transpose_x, const Variable& y, bool transpose_y);
  // The operands of these broadcast. Both have the same rank, unless `y` is a scalar.
  Variable add(const Variable& x, const Variable& y) { return binary("add", x, y); }
  Variable sub(const Variable& x, const Variable& y) { return binary("sub", x, y); }
  Variable mul(const Variable& x, const Variable& y) { return binary("mul", x, y); }
  Variable maximum(const Variable& x, const Variable& y) { return binary("maximum", x, y); }
  Variable minimum(const Variable& x, const Variable& y) { return binary("minimum", x, y); }
  Variable abs(const Variable& x) { return unary("abs", x); }
  Variable exp(const Variable& x) { return unary("exp", x); }
  Variable tanh(const Variable& x) { return unary("tanh", x); }
  Variable reduce_max(const Variable& x, const std::vector<int>& axes);  // They keep a size of 1.
  Variable softmax(const Variable& x, int axis);
  Variable layer_norm(const Variable& x, int axis, float epsilon);
  // These two add no op where it would change nothing.
  Variable concat(const std::vector<Variable>& parts, int axis);
  Variable slice(const Variable& x, int axis, Range range);
  Variable reshape(const Variable& x, const Shape& shape);

 private:
  using Arguments = std::map<std::string, std::vector<std::string>>;

  Variable emit(Op op);
  Variable emit(const std::string& type, Arguments inputs, const Shape& shape);
  Variable unary(const std::string& type, const Variable& x);
  Variable binary(const std::string& type, const Variable& x, const Variable& y);
  Value store(const TensorType& type, Fill fill);
  // The name of a constant that holds a parameter. Equal ones are shared.
  std::string parameter(const Value& value);
  std::string integer(int value);
  std::string integers(const std::vector<int>& values);
  std::string flag(bool value);

  Program program_;
  Draft draft_;  // its blobs
  std::string scope_ = "op";
  std::map<std::string, std::string> parameters_;  // names, by a description of the value
};

}  // namespace pd::coreml
