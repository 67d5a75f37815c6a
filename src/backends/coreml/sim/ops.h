#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "backends/coreml/sim/kernels.h"
#include "backends/coreml/sim/parameters.h"
#include "base/buffer.h"
#include "base/thread_pool.h"
#include "base/types.h"

namespace pd::coreml::sim {

// What ops run on.
struct Machine {
  explicit Machine(int threads) : pool(threads) {}

  // Calls body(begin, end, thread) on parts of [0, count), where each index stands for `cost`
  // numbers. Parts are large enough to be worth handing to a thread.
  template <class Body>
  void split(std::size_t count, std::size_t cost, const Body& body) {
    const std::size_t step = ceil_div<std::size_t>(1 << 15, cost);
    pool.run(static_cast<int>(ceil_div(count, step)), [&](int part, int thread) {
      body(part * step, std::min((part + 1) * step, count), thread);
    });
  }

  const Kernels kernels = best_kernels();
  ThreadPool pool;
  Buffer scratch;  // for the op that is running
};

// The op's tensors, in the order in which it asked Parameters for them.
using Operands = std::span<const float* const>;

// An op whose parameters have been checked.
struct Kernel {
  Shape shape;  // of its result
  std::function<void(Machine&, Operands, float* out)> run;
  bool rounds = true;  // false if it only moves numbers
  float limit = kF16Limit;
};

// Each throws Error for parameters that Core ML would refuse, or that are not simulated.
Kernel conv(Parameters& parameters);
Kernel matmul(Parameters& parameters);
Kernel add(Parameters& parameters);
Kernel sub(Parameters& parameters);
Kernel mul(Parameters& parameters);
Kernel maximum(Parameters& parameters);
Kernel minimum(Parameters& parameters);
Kernel abs(Parameters& parameters);
Kernel exp(Parameters& parameters);
Kernel tanh(Parameters& parameters);
Kernel reduce_max(Parameters& parameters);
Kernel softmax(Parameters& parameters);
Kernel layer_norm(Parameters& parameters);
Kernel concat(Parameters& parameters);
Kernel slice_by_index(Parameters& parameters);
Kernel reshape(Parameters& parameters);

// The shape to which both broadcast. Throws Error if there is none.
Shape broadcast(Shape a, Shape b);
// Which element of a tensor of shape `from` lands at `index` when it is broadcast to `to`.
std::size_t broadcast_source(const Shape& from, const Shape& to, std::size_t index);

// The number of elements in the axes before `axis`, and in those after it.
inline std::size_t count_before(const Shape& shape, int axis) {
  return count_of({shape.begin(), shape.begin() + axis});
}
inline std::size_t count_after(const Shape& shape, int axis) {
  return count_of({shape.begin() + axis + 1, shape.end()});
}

}  // namespace pd::coreml::sim
