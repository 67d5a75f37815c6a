#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backends/coreml/ane/objc.h"
#include "base/types.h"

namespace pd::ane {

inline constexpr Integer kFloat16 = 0x10000 | 16;  // MLMultiArrayDataTypeFloat16

// An f16 MLMultiArray in an IOSurface, which the Neural Engine uses without a copy. It starts as
// zeros, and is unlocked between calls. Spans are contiguous, with size() numbers. Needs a Pool.
class Surface {
 public:
  Surface(const ObjC& objc, std::vector<Integer> shape);  // Throws Error.

  Id array() const { return array_.get(); }
  std::size_t size() const { return rows_ * width_; }
  std::size_t width() const { return width_; }

  // `from` has just those columns.
  void write(Range columns, std::span<const std::uint16_t> from);
  // Copies out what a prediction returned for this surface: its own array, or any other of its
  // shape, whatever the strides. Throws Error for another shape or type.
  void read(Id returned, std::span<std::uint16_t> to) const;

 private:
  class Lock;

  const ObjC& objc_;
  std::vector<Integer> shape_;
  std::size_t width_ = 1;  // the last axis
  std::size_t rows_ = 1;   // all the others
  Ref pixels_;
  Ref array_;

  int (*lock_)(Id, std::uint64_t);
  int (*unlock_)(Id, std::uint64_t);
  void* (*base_address_)(Id);
  std::size_t (*bytes_per_row_)(Id);
};

}  // namespace pd::ane
