#include "backends/mlx/module/products.h"

namespace pd::mlx {
namespace {

// Metal's kernels sum in f32. The CPU's would sum in 16 bits, or refuse, unless they are given f32.
mx::array as_operand(const mx::array& x, mx::Dtype type) {
  const mx::array typed = mx::astype(x, type);
  return mx::default_device() == mx::Device::cpu ? mx::astype(typed, mx::float32) : typed;
}

}  // namespace

mx::array plain_product(const mx::array& x, const mx::array& weights, const Picks* picks) {
  const mx::Dtype type = weights.dtype();
  if (!picks) return mx::matmul(mx::astype(x, type), mx::transpose(weights));
  const mx::array product = mx::gather_mm(mx::expand_dims(as_operand(x, type), 1),
                                          mx::swapaxes(picks->split(weights), 1, 2), std::nullopt,
                                          picks->experts, picks->sorted);
  return mx::astype(mx::squeeze(product, 1), type);
}

mx::array quantised_product(const mx::array& x, const Codes& codes, mx::Dtype type,
                            const Picks* picks) {
  const auto& [words, scales, biases, group, bits, mode] = codes;
  const mx::array input = as_operand(x, type);
  if (!picks) {
    return mx::astype(
        mx::quantized_matmul(input, words, scales, biases, /*transpose=*/true, group, bits, mode),
        type);
  }
  const mx::array product = mx::gather_qmm(
      mx::expand_dims(input, 1), picks->split(words), picks->split(scales),
      biases ? std::optional(picks->split(*biases)) : std::nullopt, std::nullopt, picks->experts,
      /*transpose=*/true, group, bits, mode, /*global_scale=*/std::nullopt, picks->sorted);
  return mx::astype(mx::squeeze(product, 1), type);
}

}  // namespace pd::mlx
