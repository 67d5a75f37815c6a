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
  // Makes the last op's result an output under this name, and returns it as renamed.
  Variable output_last(const std::string& name);
  Draft finish() { return std::move(draft_); }

  Variable scalar(float value);
  Variable constant(const Shape& shape, Fill f16);
  // Each slice of axis 0 has its own scale.
  Variable quantized(const Shape& shape, Fill int8, Fill f16_scales);

  // `weight` is [out, in, 1, 1], and `bias` may be null.
  Variable conv(const Variable& x, const Variable& weight, const Variable* bias);
  Variable matmul(const Variable& x, bool transpose_x, const Variable& y, bool transpose_y);
  // In these two `y` broadcasts to the shape of `x`.
  Variable add(const Variable& x, const Variable& y);
  Variable mul(const Variable& x, const Variable& y);
  Variable sigmoid(const Variable& x);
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
  Value store(const TensorType& type, Fill fill);
  // The name of a constant that holds a parameter. Equal ones are shared.
  std::string parameter(const Value& value);
  std::string integer(int value);
  std::string integers(const std::vector<int>& values);
  std::string flag(bool value);

  Draft draft_;
  std::string scope_ = "op";
  std::map<std::string, std::string> parameters_;  // names, by a description of the value
};

}  // namespace pd::coreml
