#pragma once

#include <functional>

#include "backends/mlx/module/packed.h"

namespace pd::mlx {

// GGUF's K types, in about the size that the file has them. MLX's own product needs each group's
// factors multiplied out in f32, which adds a third and more. So a few tokens go through a kernel
// of ours, and for more tokens the factors are multiplied out anew.
class Blocks {
 public:
  // Each has the matrix's rows as its first axis.
  struct Arrays {
    mx::array codes;   // uint16: a bit stream, lowest bit first
    mx::array groups;  // int8: each group's scale, then any min; with 2 bits, both in one byte
    mx::array blocks;  // f16: each block's scale, then any min
  };
  // From f32 [n, cols] to [n, height]. Row i of `x` meets the `height` rows of expert experts[i].
  using Product = std::function<mx::array(const Arrays& weights, int bits, const mx::array& x,
                                          const mx::array& experts, int height)>;

  // That of block_kernel.h, if it gives right answers here, and else empty. Tests put in their own.
  static Product& product();
  static bool holds(const Scheme& scheme);

  // The members are as in Packed.
  Blocks(std::span<const Matrix> matrices, ThreadPool& pool);

  static std::size_t most_bytes(const Matrix& matrix);

  static mx::Dtype type() { return mx::float32; }
  mx::array multiply(const mx::array& x, const Picks* picks) const;
  mx::array rows(const mx::array& indices) const;

  // Whether the product agrees with MLX's, on random weights of each width.
  static bool is_right(const Product& product);

 private:
  Blocks(const Scheme& scheme, int rows, int cols);
  void copy_rows(const Matrix& matrix, Range rows, int first_row);
  Packed expand(const Arrays& arrays) const;

  Scheme scheme_;
  Arrays arrays_;
};

}  // namespace pd::mlx
