#pragma once

#include <optional>
#include <span>

#include "backends/mlx/module/products.h"
#include "base/thread_pool.h"
#include "model/matrix.h"

namespace pd::mlx {

// Rows of FP4 or FP8 codes, as they are stored. Microscaled ones go through MLX's quantised product
// in its modes mxfp4, nvfp4 and mxfp8. MLX has no product for FP8 in blocks with f32 scales, so
// such a matrix is expanded anew for each.
class SmallFloats {
 public:
  static bool holds(const Scheme& scheme) {
    return scheme.microscaled() || scheme.code_type == CodeType::kFp8;
  }

  // The members are as in Packed.
  SmallFloats(std::span<const Matrix> matrices, DType wanted, ThreadPool& pool);

  static std::size_t most_bytes(const Matrix& matrix) { return matrix.bytes(); }
  // What any matrix takes beyond that during a product.
  static std::size_t expanded_bytes(const Matrix& matrix);

  mx::Dtype type() const { return type_; }
  mx::array multiply(const mx::array& x, const Picks* picks) const;
  mx::array rows(const mx::array& indices) const;

 private:
  const char* mode() const;
  mx::array expand(const mx::array& codes, const mx::array& scales) const;  // to f32
  mx::array expand_and_multiply(const mx::array& x, const Picks* picks) const;

  Scheme scheme_;
  mx::Dtype type_;
  mx::array codes_;                      // [rows, words], or [rows, cols] bytes if in blocks
  mx::array scales_;                     // [rows, groups] of bytes, or of f32 if in blocks
  std::optional<mx::array> row_scales_;  // [rows], unless all are 1
};

}  // namespace pd::mlx
