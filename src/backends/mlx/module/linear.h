#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "backends/mlx/module/blocks.h"
#include "backends/mlx/module/packed.h"
#include "backends/mlx/module/small_floats.h"

namespace pd::mlx {

// Matrices with the same input, one on top of the next, in MLX's memory. Neighbours that are stored
// alike make one product.
class Linear {
 public:
  // Plain matrices are converted to `type`. Quantised ones stay packed, and may need f32 instead.
  // With several experts, `matrices` are [experts][matrices], and each expert's are alike to the
  // first's. Every product then needs picks.
  Linear(const std::vector<Matrix>& matrices, DType type, ThreadPool& pool, int experts = 1);

  static bool alike(const Matrix& a, const Matrix& b);
  static std::size_t most_bytes(const Matrix& matrix, DType type);
  // What it takes beyond that during a product.
  static std::size_t expanded_bytes(const Matrix& matrix);

  // [n, cols] of any type to [n, rows].
  mx::array operator()(const mx::array& x, const std::optional<mx::array>& bias = {}) const;
  mx::array multiply(const mx::array& x, const Picks* picks) const;

  // The rest are for a single matrix.
  mx::Dtype type() const;
  // The product, where `x` or the result may be beyond f16's range. The result is not in f16.
  mx::array unbounded(const mx::array& x, const Picks* picks = nullptr) const;
  mx::array rows(const mx::array& indices) const;  // [indices, cols], in f32

 private:
  using Part = std::variant<mx::array, Packed, Blocks, SmallFloats>;  // the array is [rows, cols]

  std::vector<Part> parts_;
};

}  // namespace pd::mlx
