#include "backends/mlx/module/elementwise.h"

#include <mlx/compile.h>

#include <numbers>

#include "base/error.h"

namespace pd::mlx {
namespace {

mx::array activate(Activation activation, const mx::array& gate, const mx::array& up) {
  switch (activation) {
    case Activation::kSilu:
      return gate * mx::sigmoid(gate) * up;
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
  fail("mlx lacks this model's activation; use --device cpu");
}

}  // namespace

Elementwise fuse(Elementwise function) {
  if (mx::default_device() == mx::Device::cpu) return function;
  const std::function graph = [run = std::move(function)](const std::vector<mx::array>& in) {
    return std::vector{run(in[0], in[1])};
  };
  return [kernel = mx::compile(graph, /*shapeless=*/true)](const mx::array& a, const mx::array& b) {
    return kernel({a, b})[0];
  };
}

Elementwise gating(Activation activation, mx::Dtype result) {
  return fuse([=](const mx::array& gate, const mx::array& up) {
    return mx::astype(activate(activation, mx::astype(gate, mx::float32), up), result);
  });
}

}  // namespace pd::mlx
