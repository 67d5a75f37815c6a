#include "backends/mlx/module/elementwise.h"

#include <mlx/compile.h>

#include <numbers>

namespace pd::mlx {
namespace {

mx::array activate(Activation activation, const mx::array& gate, const mx::array& up) {
  switch (activation) {
    case Activation::kSilu:
      return silu(gate) * up;
    case Activation::kGelu: {
      // (1 + tanh(y)) / 2 is sigmoid(2 y).
      constexpr float kSlope = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
      return gate * mx::sigmoid(kSlope * (gate + 0.044715F * gate * gate * gate)) * up;
    }
    case Activation::kClampedSilu: {
      const mx::array limit(kClampedSiluLimit);
      const mx::array held = mx::minimum(gate, limit);
      return held * mx::sigmoid(kClampedSiluSlope * held) *
             (mx::clip(up, mx::array(-kClampedSiluLimit), limit) + 1.0F);
    }
    case Activation::kSquaredRelu:
      break;
  }
  return mx::square(mx::maximum(mx::astype(up, mx::float32), mx::array(0.0F)));
}

}  // namespace

Kernel fuse(Kernel function) {
  if (mx::default_device() == mx::Device::cpu) return function;
  const std::function graph = [run = std::move(function)](const Operands& in) {
    return Operands{run(in)};
  };
  return [kernel = mx::compile(graph, /*shapeless=*/true)](const Operands& in) {
    return kernel(in)[0];
  };
}

Elementwise fuse(Elementwise function) {
  Kernel kernel =
      fuse([run = std::move(function)](const Operands& in) { return run(in[0], in[1]); });
  return [run = std::move(kernel)](const mx::array& a, const mx::array& b) { return run({a, b}); };
}

Elementwise gating(Activation activation, mx::Dtype result) {
  return fuse([=](const mx::array& gate, const mx::array& up) {
    return mx::astype(activate(activation, mx::astype(gate, mx::float32), up), result);
  });
}

}  // namespace pd::mlx
