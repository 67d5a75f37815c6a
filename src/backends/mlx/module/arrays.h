#pragma once

#include <mlx/allocator.h>
#include <mlx/array.h>
#include <mlx/ops.h>

#include "base/numbers.h"
#include "base/types.h"

// Small helpers on MLX's arrays. Like all that touches an array, they belong on the MlxThread.
namespace pd::mlx {

namespace mx = ::mlx::core;

inline mx::Dtype dtype_of(DType type) {
  return type == DType::kF32 ? mx::float32 : type == DType::kF16 ? mx::float16 : mx::bfloat16;
}

// An array for the host to fill in before its first use.
inline mx::array allocate(const mx::Shape& shape, mx::Dtype type) {
  std::size_t bytes = type.size();
  for (const int size : shape) bytes *= size;
  return mx::array(mx::allocator::malloc(bytes), shape, type);
}
inline mx::array allocate(const mx::Shape& shape, DType type) {
  return allocate(shape, dtype_of(type));
}

// A view of the indices `range` along one axis.
inline mx::array part(const mx::array& whole, int axis, Range range) {
  mx::Shape start(whole.ndim(), 0);
  mx::Shape stop = whole.shape();
  start[axis] = range.begin;
  stop[axis] = range.end;
  return mx::slice(whole, std::move(start), std::move(stop));
}

}  // namespace pd::mlx
