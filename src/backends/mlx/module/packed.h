#pragma once

#include <span>

#include "backends/mlx/module/products.h"
#include "base/thread_pool.h"
#include "model/matrix.h"

namespace pd::mlx {

// Quantised rows in MLX's affine format, with exactly the weights that their scheme gives them.
//
// MLX computes in the type of the scales and biases. That is the wanted type if it holds every one
// of them exactly, and otherwise f32, which always does.
//
// A codebook's values are held as the fewest whole steps up from the lowest.
//
// MLX has no groups of 16. They are read as groups of 32 digits, each half as wide as a code, which
// is the same bit stream. The input then has each number twice: x, then x times the digits' base.
class Packed {
 public:
  // The matrices have one width and one scheme, and go one on top of the next.
  Packed(std::span<const Matrix> matrices, DType wanted, ThreadPool& pool);
  // For a scheme of whole codes, from arrays that are as those below. The factors are in f32.
  Packed(const Scheme& scheme, mx::array codes, const mx::array& scales,
         const std::optional<mx::array>& biases)
      : format_(format_of(scheme)),
        codes_(std::move(codes)),
        scales_(scales),
        biases_(biases.value_or(scales)) {}

  // What a quantised matrix takes here at most.
  static std::size_t most_bytes(const Matrix& matrix);

  mx::Dtype type() const { return scales_.dtype(); }
  // [n, cols] of type() to [n, rows].
  mx::array multiply(const mx::array& x, const Picks* picks) const;
  // [indices, cols], in f32.
  mx::array rows(const mx::array& indices) const;

 private:
  struct Format {
    int bits = 0;  // of a code
    int group = 0;
    bool in_digits = false;
    bool affine = false;
    // value = lowest + pitch * code
    int lowest = 0;
    int pitch = 1;
    bool one_digit = false;  // the codes are affine, and so small that their high digit is 0

    int mlx_bits() const { return in_digits ? bits / 2 : bits; }
    int mlx_group() const { return in_digits ? 2 * group : group; }
    float base() const { return static_cast<float>(1 << mlx_bits()); }
    float zero() const { return static_cast<float>(-lowest) / static_cast<float>(pitch); }
    bool has_biases() const { return !in_digits || affine; }
  };
  static Format format_of(const Scheme& scheme);

  void copy_rows(const Matrix& matrix, Range rows, int first_row);

  Format format_;
  mx::array codes_;   // [rows, words]
  mx::array scales_;  // [rows, groups]
  mx::array biases_;  // the same; without any, the very same array
};

}  // namespace pd::mlx
