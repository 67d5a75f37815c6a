#pragma once

#include <span>

#include "backends/mlx/module/arrays.h"
#include "base/thread_pool.h"
#include "model/matrix.h"

namespace pd::mlx {

// Quantised rows in MLX's affine format, with exactly the weights that their scheme gives them.
//
// MLX computes in the type of the scales and biases. That is the wanted type if it holds every one
// of them exactly, and otherwise f32, which always does.
//
// MLX has no groups of 16. Those of 6 bits are read as groups of 32 digits of 3 bits, which is the
// same bit stream, against an input that has each number twice: x, then 8x.
class Packed {
 public:
  // The matrices have one width and one scheme, and go one on top of the next.
  Packed(std::span<const Matrix> matrices, DType wanted, ThreadPool& pool);

  // What a quantised matrix takes here at most.
  static std::size_t most_bytes(const Matrix& matrix);

  mx::Dtype type() const { return scales_.dtype(); }
  // [n, cols] of type() to [n, rows].
  mx::array multiply(const mx::array& x) const;
  // [indices, cols], in f32.
  mx::array rows(const mx::array& indices) const;

 private:
  struct Format {
    int bits = 0;
    int group = 0;
    bool in_digits = false;
  };
  static Format format_of(const Scheme& scheme);

  void copy_rows(const Matrix& matrix, Range rows, int first_row);

  Format format_;
  mx::array codes_;   // [rows, words]
  mx::array scales_;  // [rows, groups]
  mx::array biases_;  // the same; with digits, the very same array
};

}  // namespace pd::mlx
