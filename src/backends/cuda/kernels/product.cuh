#pragma once

// What the kernels for a Product share.

#include "backends/cuda/kernels/common.cuh"
#include "backends/cuda/kernels/products.h"

namespace pd::cuda {

// After fresh groups the next kernel starts only once they are made, so that it can fetch its own
// experts before it waits.
__device__ inline void begin_product(const Product& args) {
  if (args.groups.groups && args.groups.fresh) wait_for_previous();
  let_next_start();
}

// Without groups, each run of `size` tokens is one.
__device__ inline VisitGroup group_at(const Product& args, int index, int size) {
  if (!args.groups.groups) return {0, index * size, min(args.tokens - index * size, size)};
  const volatile VisitGroup& group = args.groups.groups[index];
  return {uniform(group.expert), uniform(group.first), uniform(group.count)};
}

__device__ inline int visit_at(const Product& args, const VisitGroup& group, int i) {
  return args.groups.groups ? args.groups.visits[group.first + i] : group.first + i;
}

// The usual ways are short, so that a kernel can repeat them for each of its registers.
enum class Finish { kStores, kAdds, kGates, kAny };

__device__ inline Finish way_to_finish(const Product& args) {
  using enum Finish;
  const DeviceMatrix& weight = args.weight;
  if (args.then == Then::kActivate) return inputs_of(args.activation) == 2 ? kGates : kAny;
  if (weight.out_step != 1 || (weight.first_out | weight.rows | args.width) % 2 != 0) return kAny;
  return args.then == Then::kAdd ? kAdds : kStores;
}

// Finishes the results of two adjacent rows, from an even one.
template <class T>
class RowPair {
 public:
  RowPair() = default;
  __device__ RowPair(const Product& args, int expert, int row)
      : first_(args.weight.out_of(row)), count_(min(args.weight.rows - row, 2)) {
    const float* bias = args.bias + expert * args.width + first_;
    bias_.x = args.bias && count_ > 0 ? bias[0] : 0;
    bias_.y = args.bias && count_ > 1 ? bias[args.weight.out_step] : 0;
  }

  template <Finish kWay = Finish::kAny>
  __device__ void finish(const Product& args, unsigned visit, float low, float high) const {
    if (count_ <= 0) return;
    low += bias_.x;
    high += bias_.y;
    const std::size_t at = std::size_t{visit} * static_cast<unsigned>(args.width) + first_;
    float* wide = static_cast<float*>(args.out) + at;
    T* narrow = static_cast<T*>(args.out);
    // No other thread adds to the same number. An atomic only saves waiting for it.
    if constexpr (kWay == Finish::kStores) {
      store_pair(wide, low, high);
    } else if constexpr (kWay == Finish::kAdds) {
#if __CUDA_ARCH__ >= 900
      atomicAdd(reinterpret_cast<float2*>(wide), {low, high});
#else
      atomicAdd(wide, low);
      atomicAdd(wide + 1, high);
#endif
    } else if (kWay == Finish::kGates ||
               (args.then == Then::kActivate && inputs_of(args.activation) == 2)) {
      narrow[at / 2] = gated(args.activation, low, high);
    } else if (args.then == Then::kActivate) {
      store_pair(narrow + at, squared_relu(low), squared_relu(high));
    } else {
      const bool adds = args.then == Then::kAdd;
      wide[0] = adds ? wide[0] + low : low;
      wide += args.weight.out_step;
      if (count_ > 1) wide[0] = adds ? wide[0] + high : high;
    }
  }

 private:
  unsigned first_;
  int count_;
  float2 bias_;
};

}  // namespace pd::cuda
