#include "backends/mlx/module/mlp.h"

namespace pd::mlx {
namespace {

using MlpMatrix = Matrix MlpWeights::*;
using MlpBias = std::vector<float> MlpWeights::*;

Linear stack_matrices(std::span<const MlpWeights> each, std::initializer_list<MlpMatrix> members,
                      DType type, ThreadPool& pool) {
  std::vector<Matrix> all;
  for (const MlpWeights& one : each) {
    for (const MlpMatrix member : members) {
      if ((one.*member).rows > 0) all.push_back(one.*member);
    }
  }
  return {all, type, pool, static_cast<int>(each.size())};
}

std::optional<mx::array> stack_biases(std::span<const MlpWeights> each,
                                      std::initializer_list<MlpBias> members) {
  std::vector<float> all;
  for (const MlpWeights& one : each) {
    for (const MlpBias member : members) {
      all.insert(all.end(), (one.*member).begin(), (one.*member).end());
    }
  }
  return all.empty() ? std::nullopt : std::optional(upload(all));
}

}  // namespace

// This product can outgrow f16. The f16 factors of quantised weights do not say that it won't, so
// with those it is `unbounded`.
DType Mlp::down_type(const Matrix& down, DType type) {
  if (type == DType::kF32) return type;
  if (!down.quantised) return down.type;
  const Scheme& scheme = down.quantised->scheme();
  return scheme.whole() && scheme.scale_type == DType::kF16 ? DType::kF16 : DType::kBF16;
}

Mlp::Mlp(const MlpSpec& spec, std::span<const MlpWeights> each, bool unbounded, Loading& loading)
    : unbounded_(unbounded || spec.activation == Activation::kSquaredRelu ||
                 each.front().down.quantised),
      has_gate_(spec.has_gate()),
      gate_up_(stack_matrices(each, {&MlpWeights::gate, &MlpWeights::up}, loading.inner(),
                              loading.pool)),
      down_(stack_matrices(each, {&MlpWeights::down}, down_type(each.front().down, loading.type),
                           loading.pool)),
      gating_(loading.shared_gating(
          spec.activation, unbounded_ && down_.type() == mx::float16 ? mx::float32 : down_.type())),
      gate_up_bias_(stack_biases(each, {&MlpWeights::gate_bias, &MlpWeights::up_bias})),
      down_bias_(stack_biases(each, {&MlpWeights::down_bias})) {}

mx::array Mlp::operator()(const mx::array& x, const Picks* picks) const {
  const auto biased = [&](const mx::array& product, const std::optional<mx::array>& bias) {
    return !bias ? product : product + (picks ? picks->take(*bias) : *bias);
  };
  const mx::array product = biased(gate_up_.multiply(x, picks), gate_up_bias_);
  const Operands gate_up = has_gate_ ? mx::split(product, 2, 1) : Operands{product};
  const mx::array gated = gating_(gate_up.front(), gate_up.back());
  return biased(unbounded_ ? down_.unbounded(gated, picks) : down_.multiply(gated, picks),
                down_bias_);
}

}  // namespace pd::mlx
