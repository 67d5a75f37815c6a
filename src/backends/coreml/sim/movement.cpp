// The ops that only move numbers.

#include "backends/coreml/sim/ops.h"
#include "base/error.h"

namespace pd::coreml::sim {

Kernel concat(Parameters& parameters) {
  const std::vector<Shape> parts = parameters.tensors("values");
  const int axis = checked_axis(parameters.integer("axis"), parts[0]);
  if (parameters.flag("interleave")) fail("interleaving is not simulated");
  Shape shape = parts[0];
  std::vector<std::size_t> runs;
  std::size_t joined = 0;
  for (const Shape& part : parts) {
    if (part.size() == shape.size()) shape[axis] = part[axis];
    if (part != shape)
      fail("shapes {} and {} cannot be joined", to_string(parts[0]), to_string(part));
    joined += part[axis];
    runs.push_back(part[axis] * count_after(part, axis));
  }
  if (joined > kMaxElements) fail("its result is too large");
  shape[axis] = static_cast<int>(joined);
  const auto run = [runs, repeats = count_before(shape, axis)](Machine&, Operands in, float* out) {
    for (std::size_t i = 0; i < repeats; ++i) {
      for (std::size_t part = 0; part < runs.size(); ++part) {
        out = std::copy_n(in[part] + i * runs[part], runs[part], out);
      }
    }
  };
  return {shape, run, false};
}

Kernel slice_by_index(Parameters& parameters) {
  const Shape x = parameters.tensor("x");
  const std::vector<int> begin = parameters.integers("begin");
  const std::vector<int> end = parameters.integers("end");
  const std::size_t rank = x.size();
  if (begin.size() != rank || end.size() != rank ||
      parameters.integers("stride") != std::vector<int>(rank, 1)) {
    fail("it needs a begin, an end and a stride of 1 for each axis of {}", to_string(x));
  }
  for (const char* mask : {"begin_mask", "end_mask", "squeeze_mask"}) {
    if (parameters.flags(mask) != std::vector<int>(rank, 0))
      fail("{} must be false for each axis", mask);
  }
  Shape shape;
  int last_cut = 0;  // what follows this axis is copied in one piece
  for (int axis = 0; axis < rank; ++axis) {
    if (begin[axis] < 0 || begin[axis] >= end[axis] || end[axis] > x[axis]) {
      fail("the slice from {} to {} is not within {}", to_string(begin), to_string(end),
           to_string(x));
    }
    shape.push_back(end[axis] - begin[axis]);
    if (shape[axis] != x[axis]) last_cut = axis;
  }
  const std::size_t pieces = count_before(shape, last_cut);
  const std::size_t inner = count_after(shape, last_cut);
  const auto run = [=](Machine&, Operands in, float* out) {
    for (std::size_t piece = 0; piece < pieces; ++piece) {
      std::size_t source = begin[last_cut] * inner;
      std::size_t stride = x[last_cut] * inner;
      std::size_t rest = piece;
      for (int axis = last_cut - 1; axis >= 0; --axis) {
        source += (begin[axis] + rest % shape[axis]) * stride;
        rest /= shape[axis];
        stride *= x[axis];
      }
      out = std::copy_n(in[0] + source, shape[last_cut] * inner, out);
    }
  };
  return {shape, run, false};
}

Kernel reshape(Parameters& parameters) {
  const Shape x = parameters.tensor("x");
  const Shape shape = parameters.integers("shape");
  const std::size_t count = count_of(x);
  if (count_of(shape) != count) fail("shape {} cannot become {}", to_string(x), to_string(shape));
  return {shape, [count](Machine&, Operands in, float* out) { std::copy_n(in[0], count, out); },
          false};
}

}  // namespace pd::coreml::sim
