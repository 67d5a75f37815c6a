// The ops that work on each number, or on each line along an axis.

#include <array>
#include <cmath>
#include <numbers>

#include "backends/coreml/sim/ops.h"
#include "base/error.h"

namespace pd::coreml::sim {
namespace {

Shape with_rank(Shape shape, std::size_t rank) {
  if (shape.size() < rank) shape.insert(shape.begin(), rank - shape.size(), 1);
  return shape;
}

Kernel binary(Parameters& parameters, decltype(Kernels::add) Kernels::* kernel) {
  Shape x = with_rank(parameters.tensor("x"), 1);
  Shape y = with_rank(parameters.tensor("y"), 1);
  const Shape shape = broadcast(x, y);
  const std::size_t width = shape.back();
  const std::size_t x_width = x.back();
  const std::size_t y_width = y.back();
  const Shape lines(shape.begin(), shape.end() - 1);
  x.pop_back();
  y.pop_back();
  return {
      shape, [=](Machine& machine, Operands in, float* out) {
        machine.split(
            count_of(lines), width, [&](std::size_t begin, std::size_t end, int /*thread*/) {
              for (std::size_t i = begin; i < end; ++i) {
                const Run left = {in[0] + broadcast_source(x, lines, i) * x_width, x_width == 1};
                const Run right = {in[1] + broadcast_source(y, lines, i) * y_width, y_width == 1};
                (machine.kernels.*kernel)(left, right, out + i * width, width);
              }
            });
      }};
}

// `change` rewrites one line along the axis in place. Lines are gathered several at a time, since
// neighbours share their cache lines.
Kernel along_axis(
    const Shape& shape, int axis,
    const std::function<void(const Kernels&, float* line, std::size_t size)>& change) {
  const std::size_t size = shape[axis];
  const std::size_t stride = count_after(shape, axis);
  const std::size_t together = std::min<std::size_t>(stride, 16);
  const std::size_t bundles = ceil_div(stride, together);
  const std::size_t tasks = count_before(shape, axis) * bundles;
  return {shape, [=](Machine& machine, Operands in, float* out) {
            auto* scratch = machine.scratch.fit<float>(machine.pool.size() * together * size);
            machine.split(tasks, together * size,
                          [&](std::size_t begin, std::size_t end, int thread) {
                            float* lines = scratch + thread * together * size;
                            for (std::size_t task = begin; task < end; ++task) {
                              const std::size_t first = task % bundles * together;
                              const std::size_t count = std::min(together, stride - first);
                              const std::size_t origin = task / bundles * size * stride + first;
                              if (stride == 1) {
                                std::copy_n(in[0] + origin, size, out + origin);
                                change(machine.kernels, out + origin, size);
                                continue;
                              }
                              for (std::size_t i = 0; i < size; ++i) {
                                for (std::size_t j = 0; j < count; ++j)
                                  lines[j * size + i] = in[0][origin + i * stride + j];
                              }
                              for (std::size_t j = 0; j < count; ++j)
                                change(machine.kernels, lines + j * size, size);
                              for (std::size_t i = 0; i < size; ++i) {
                                for (std::size_t j = 0; j < count; ++j)
                                  out[origin + i * stride + j] = lines[j * size + i];
                              }
                            }
                          });
          }};
}

template <class Function>
Kernel unary(Parameters& parameters, const Function& function) {
  const Shape shape = parameters.tensor("x");
  return {shape, [=, count = count_of(shape)](Machine& machine, Operands in, float* out) {
            machine.split(count, 1, [&](std::size_t begin, std::size_t end, int /*thread*/) {
              std::transform(in[0] + begin, in[0] + end, out + begin, function);
            });
          }};
}

// The Neural Engine draws straight lines between 33 points of a function, here from 0 to `end`.
class Table {
 public:
  Table(float (*function)(float), float end) : per_unit_(kSegments / end) {
    for (int knot = 0; knot <= kSegments; ++knot)
      knots_[knot] = function(static_cast<float>(knot) / per_unit_);
  }

  float operator()(float x) const {
    const int knot = std::min(static_cast<int>(x * per_unit_), kSegments - 1);
    return knots_[knot] +
           (knots_[knot + 1] - knots_[knot]) * (x * per_unit_ - static_cast<float>(knot));
  }

 private:
  static constexpr int kSegments = 32;
  float per_unit_;
  std::array<float, kSegments + 1> knots_{};
};

void normalise(std::span<float> line, float epsilon) {
  const auto size = static_cast<double>(line.size());
  double sum = 0;
  for (const float value : line) sum += value;
  const double mean = sum / size;
  double squares = 0;
  for (const float value : line) squares += (value - mean) * (value - mean);
  const double scale = 1 / std::sqrt(squares / size + epsilon);
  for (float& value : line) value = static_cast<float>((value - mean) * scale);
}

}  // namespace

Shape broadcast(Shape a, Shape b) {
  a = with_rank(a, b.size());
  b = with_rank(b, a.size());
  Shape shape;
  for (std::size_t i = 0; i < a.size(); ++i) {
    if (a[i] != b[i] && a[i] != 1 && b[i] != 1)
      fail("shapes {} and {} do not broadcast", to_string(a), to_string(b));
    shape.push_back(std::max(a[i], b[i]));
  }
  return shape;
}

std::size_t broadcast_source(const Shape& from, const Shape& to, std::size_t index) {
  std::size_t source = 0;
  std::size_t stride = 1;
  for (std::size_t back = 1; back <= from.size(); ++back) {
    const int size = to[to.size() - back];
    if (size == 1) continue;
    if (from[from.size() - back] != 1) {
      source += index % size * stride;
      stride *= size;
    }
    index /= size;
  }
  return source;
}

Kernel add(Parameters& parameters) { return binary(parameters, &Kernels::add); }
Kernel sub(Parameters& parameters) { return binary(parameters, &Kernels::sub); }
Kernel mul(Parameters& parameters) { return binary(parameters, &Kernels::mul); }
Kernel maximum(Parameters& parameters) { return binary(parameters, &Kernels::maximum); }
Kernel minimum(Parameters& parameters) { return binary(parameters, &Kernels::minimum); }

Kernel abs(Parameters& parameters) {
  return unary(parameters, [](float x) { return std::abs(x); });
}

Kernel exp(Parameters& parameters) {
  const Table fraction([](float x) { return std::exp2(x); }, 1);
  return unary(parameters, [fraction](float x) {
    const float power = std::clamp(x, -40.F, 40.F) * std::numbers::log2e_v<float>;
    const float whole = std::floor(power);
    return std::ldexp(fraction(power - whole), static_cast<int>(whole));
  });
}

// A table to 4 has the worst error that was measured on the hardware, 0.0017.
Kernel tanh(Parameters& parameters) {
  constexpr float kEnd = 4;
  const Table table([](float x) { return std::tanh(x); }, kEnd);
  return unary(parameters, [table](float x) {
    return std::copysign(std::abs(x) < kEnd ? table(std::abs(x)) : 1, x);
  });
}

Kernel reduce_max(Parameters& parameters) {
  const Shape x = with_rank(parameters.tensor("x"), 1);
  if (!parameters.flag("keep_dims")) fail("dropping axes is not simulated");
  Shape shape = x;
  for (const int axis : parameters.integers("axes")) shape[checked_axis(axis, x)] = 1;
  const Shape from(x.begin(), x.end() - 1);
  const Shape to(shape.begin(), shape.end() - 1);
  const auto run = [=](Machine& machine, Operands in, float* out) {
    const std::size_t width = x.back();
    std::fill_n(out, count_of(shape), -INFINITY);
    for (std::size_t i = 0; i < count_of(from); ++i) {
      const float* line = in[0] + i * width;
      float* kept = out + broadcast_source(to, from, i) * shape.back();
      if (shape.back() > 1) {
        machine.kernels.maximum({kept}, {line}, kept, width);
      } else {
        *kept = std::max(*kept, *std::max_element(line, line + width));
      }
    }
  };
  return {shape, run, false};
}

Kernel softmax(Parameters& parameters) {
  const Shape shape = parameters.tensor("x");
  return along_axis(
      shape, checked_axis(parameters.integer("axis"), shape),
      [](const Kernels& kernels, float* line, std::size_t size) { kernels.softmax(line, size); });
}

Kernel layer_norm(Parameters& parameters) {
  const Shape shape = parameters.tensor("x");
  const std::vector<int> axes = parameters.integers("axes");
  const Constant given = parameters.constant("epsilon");
  if (axes.size() != 1 || !given.shape().empty()) fail("it needs one axis and a scalar epsilon");
  return along_axis(shape, checked_axis(axes[0], shape),
                    [epsilon = given.read_all()[0]](const Kernels&, float* line, std::size_t size) {
                      normalise({line, size}, epsilon);
                    });
}

}  // namespace pd::coreml::sim
