#include "backends/reference/experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/reference/mlp.h"

namespace pd::reference {
namespace {

// A token that an expert serves, and how much of the result it takes.
struct Visit {
  std::size_t token = 0;
  float weight = 0;
};

// For each expert. `logits` are [tokens][experts].
std::vector<std::vector<Visit>> route(const ExpertsSpec& spec, const Vector& logits,
                                      const Vector& choice_bias) {
  std::vector<std::vector<Visit>> visits(spec.count);
  for (std::size_t token = 0; token < logits.size() / spec.count; ++token) {
    const float* scores = &logits[token * spec.count];
    Vector shares(scores, scores + spec.count);
    Vector ranks = shares;
    if (spec.sigmoid) {
      std::ranges::transform(shares, shares.begin(), sigmoid);
      ranks = shares;
      add(ranks, choice_bias);
    } else {
      softmax(shares);
    }
    std::vector<int> best(spec.count);
    std::iota(best.begin(), best.end(), 0);
    // One NaN spoils every share, and so the result, whichever experts are taken.
    const auto is_nan = [](float value) { return std::isnan(value); };
    if (std::ranges::any_of(ranks, is_nan)) {
      std::ranges::fill(shares, NAN);
    } else {
      std::ranges::stable_sort(best, [&](int a, int b) { return ranks[a] > ranks[b]; });
    }
    best.resize(spec.chosen);
    float sum = spec.sigmoid ? ExpertsSpec::kLeastSum : 0;
    for (const int expert : best) sum += shares[expert];
    for (const int expert : best) {
      visits[expert].push_back({token, shares[expert] / (spec.normalised ? sum : 1) * spec.scale});
    }
  }
  return visits;
}

Vector routed_sum(const ExpertsSpec& spec, const ExpertsWeights& w, const Vector& router_input,
                  const Vector& input) {
  const std::size_t hidden = w.router.cols;
  const auto visits = route(spec, linear(w.router, router_input, w.router_bias), w.choice_bias);
  Vector sum(input.size());
  for (int expert = 0; expert < spec.count; ++expert) {
    if (visits[expert].empty()) continue;
    Vector rows;
    for (const Visit& visit : visits[expert]) {
      const float* row = &input[visit.token * hidden];
      rows.insert(rows.end(), row, row + hidden);
    }
    Vector results = mlp(spec.each, w.each[expert], rows);
    if (spec.dense) scale(results, w.scales[expert]);
    const float* result = results.data();
    for (const auto& [token, weight] : visits[expert]) {
      for (std::size_t i = 0; i < hidden; ++i) sum[token * hidden + i] += weight * *result++;
    }
  }
  return sum;
}

Vector shared_result(const ExpertsSpec& spec, const LayerWeights& layer, const Vector& input) {
  Vector result = mlp(*spec.shared, layer.mlp, input);
  if (!spec.shared_gated) return result;
  const int hidden = layer.mlp.down.rows;
  for (std::size_t at = 0; at < input.size(); at += hidden) {
    const float gate = sigmoid(dot(layer.experts.shared_gate.data(), &input[at], hidden));
    for (int i = 0; i < hidden; ++i) result[at + i] *= gate;
  }
  return result;
}

}  // namespace

Vector experts(const ExpertsSpec& spec, const LayerWeights& layer, const Vector& x, float eps) {
  const ExpertsWeights& w = layer.experts;
  const Vector input = rms_norm(x, layer.feed_forward_norm, eps);
  if (!spec.dense) {
    Vector sum = routed_sum(spec, w, input, input);
    if (spec.shared) add(sum, shared_result(spec, layer, input));
    return sum;
  }

  const Vector sum = routed_sum(spec, w, rms_norm(x, w.router_norm, eps), rms_norm(x, w.norm, eps));
  Vector both = rms_norm(mlp(*spec.dense, layer.mlp, input), w.dense_output_norm, eps);
  add(both, rms_norm(sum, w.output_norm, eps));
  return both;
}

}  // namespace pd::reference
