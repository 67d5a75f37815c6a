#pragma once

#include <optional>

#include "backends/mlx/module/arrays.h"

// MLX's matrix products, from [n, cols] to [n, rows]. The weights are [rows, ...]; or with picks,
// each expert's on top of the next, and then only the picked ones are read.
namespace pd::mlx {

// The expert for each row of an input.
struct Picks {
  mx::array experts;  // [n]
  int count = 0;      // of all the experts
  bool sorted = false;

  // [count * rows, ...] as [count, rows, ...].
  mx::array split(const mx::array& stacked) const { return mx::unflatten(stacked, 0, {count, -1}); }
  // [count * rows, ...] to [n, rows, ...].
  mx::array take(const mx::array& stacked) const { return mx::take(split(stacked), experts, 0); }
};

// In the weights' type.
mx::array plain_product(const mx::array& x, const mx::array& weights, const Picks* picks);

// As mx::quantized_matmul takes them.
struct Codes {
  mx::array words;
  mx::array scales;
  std::optional<mx::array> biases;
  int group = 0;
  int bits = 0;
  const char* mode = "affine";
};

// In `type`.
mx::array quantised_product(const mx::array& x, const Codes& codes, mx::Dtype type,
                            const Picks* picks);

}  // namespace pd::mlx
