#include "backends/reference/mlp.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace pd::reference {
namespace {

float activate_one(Activation activation, float gate, float up) {
  switch (activation) {
    case Activation::kSilu:
      return up * gate * sigmoid(gate);
    case Activation::kGelu: {
      constexpr float kSlope = std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
      return up * gate * (1 + std::tanh(kSlope * (gate + 0.044715F * gate * gate * gate))) / 2;
    }
    case Activation::kClampedSilu:
      gate = std::min(gate, kClampedSiluLimit);
      up = std::clamp(up, -kClampedSiluLimit, kClampedSiluLimit);
      return (up + 1) * gate * sigmoid(kClampedSiluSlope * gate);
    case Activation::kSquaredRelu:
      return up < 0 ? 0 : up * up;
  }
  return NAN;
}

}  // namespace

Vector activate(Activation activation, const Vector& gate, Vector up) {
  for (std::size_t i = 0; i < up.size(); ++i) up[i] = activate_one(activation, gate[i], up[i]);
  return up;
}

Vector mlp(const MlpSpec& spec, const MlpWeights& w, const Vector& input) {
  const Vector up = linear(w.up, input, w.up_bias);
  const Vector gate = spec.has_gate() ? linear(w.gate, input, w.gate_bias) : up;
  return linear(w.down, activate(spec.activation, gate, up), w.down_bias);
}

}  // namespace pd::reference
