#include "backends/mlx/module/experts.h"

#include <algorithm>
#include <cmath>

namespace pd::mlx {

Experts::Experts(const ExpertsSpec& spec, const LayerWeights& w, Loading& loading)
    : spec_(spec),
      router_({w.experts.router}, DType::kF32, loading.pool),
      each_(spec.each, w.experts.each, /*unbounded=*/true, loading) {
  if (!w.experts.router_bias.empty()) router_bias_ = upload(w.experts.router_bias);
  if (spec.sigmoid) choice_bias_ = upload(w.experts.choice_bias);
  if (spec.shared) shared_ = Mlp(*spec.shared, {&w.mlp, 1}, /*unbounded=*/true, loading);
  if (spec.shared_gated) shared_gate_ = upload(w.experts.shared_gate);
  if (!spec.dense) return;
  dense_ = Dense{.mlp = Mlp(*spec.dense, {&w.mlp, 1}, /*unbounded=*/true, loading),
                 .output_norm = loading.norm(w.experts.dense_output_norm),
                 .router_norm = loading.norm(w.experts.router_norm),
                 .experts_norm = loading.norm(w.experts.norm),
                 .experts_output_norm = loading.norm(w.experts.output_norm),
                 .scales = upload(w.experts.scales)};
}

bool Experts::stackable(const ExpertsWeights& w) {
  return std::ranges::all_of(w.each, [&](const MlpWeights& one) {
    const MlpWeights& first = w.each.front();
    return Linear::alike(one.gate, first.gate) && Linear::alike(one.up, first.up) &&
           Linear::alike(one.down, first.down);
  });
}

mx::array Experts::visit(const mx::array& input, const mx::array& chosen) const {
  // With each expert's rows together, MLX reads its weights once. A few rows would seldom share
  // one.
  constexpr int kLeastToSort = 64;
  const mx::array experts = mx::flatten(chosen);
  if (experts.shape(0) < kLeastToSort) {
    const Picks picks = {experts, spec_.count};
    return each_(mx::repeat(input, spec_.chosen, 0), &picks);
  }
  const mx::array order = mx::argsort(experts);
  const Picks picks = {mx::take(experts, order), spec_.count, /*sorted=*/true};
  const mx::array rows = mx::floor_divide(order, mx::array(spec_.chosen, order.dtype()));
  return mx::take(each_(mx::take(input, rows, 0), &picks), mx::argsort(order), 0);
}

// The sort is stable, so the lower index wins a tie. One NaN spoils every share.
Experts::Routes Experts::route(const mx::array& router_input) const {
  const mx::array scores = router_(router_input, router_bias_);
  const mx::array all = spec_.sigmoid ? mx::sigmoid(scores) : mx::softmax(scores, 1);
  const mx::array ranks = spec_.sigmoid ? all + *choice_bias_ : scores;
  const mx::array chosen = part(mx::argsort(-ranks, 1), 1, {0, spec_.chosen});
  mx::array shares = mx::take_along_axis(all, chosen, 1);
  if (spec_.normalised) {
    const mx::array sum = mx::sum(shares, 1, /*keepdims=*/true);
    shares = shares / (spec_.sigmoid ? sum + ExpertsSpec::kLeastSum : sum);
  }
  if (!spec_.sigmoid) return {chosen, shares};
  const mx::array spoilt = mx::any(mx::isnan(ranks), 1, /*keepdims=*/true);
  return {chosen, shares * mx::where(spoilt, mx::array(NAN), mx::array(spec_.scale))};
}

mx::array Experts::shared_result(const mx::array& input) const {
  mx::array result = (*shared_)(input);
  if (!shared_gate_) return result;
  return result * mx::sigmoid(mx::matmul(input, mx::expand_dims(*shared_gate_, 1)));
}

mx::array Experts::routed_sum(const mx::array& router_input, const mx::array& input) const {
  auto [chosen, shares] = route(router_input);
  if (dense_) shares = shares * mx::take(dense_->scales, chosen);
  const mx::array results = mx::unflatten(visit(input, chosen), 0, chosen.shape());
  return mx::sum(results * mx::expand_dims(shares, 2), 1);
}

mx::array Experts::operator()(const mx::array& x, const mx::array& input) const {
  if (shared_) return routed_sum(input, input) + shared_result(input);
  if (!dense_) return routed_sum(input, input);
  const mx::array sum = routed_sum(dense_->router_norm(x), dense_->experts_norm(x));
  return dense_->output_norm(dense_->mlp(input)) + dense_->experts_output_norm(sum);
}

}  // namespace pd::mlx
