#include "backends/cpu/experts.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace pd::cpu {

void Experts::run(const ExpertsSpec& spec, int layer, Projector::Output out) {
  route(spec, layer);
  group(spec);
  run_chosen(spec, layer);
  combine(spec, layer, out);
}

// Finds the best, and returns what the sum of their weights starts from: 0, or else NaN. One NaN
// among the scores thus spoils every weight, and so the result, whichever experts are taken.
float Experts::find_best(const ExpertsSpec& spec, const float* scores, Choice* best) {
  float total = 0;
  for (int expert = 0; expert < spec.count; ++expert) {
    if (std::isnan(scores[expert])) total = NAN;
    int rank = std::min(expert, spec.chosen);
    for (; rank > 0 && scores[expert] > scores[best[rank - 1].expert]; --rank) {
      if (rank < spec.chosen) best[rank] = best[rank - 1];
    }
    if (rank < spec.chosen) best[rank] = {expert};
  }
  return total;
}

void Experts::choose(const ExpertsSpec& spec, const float* scores, Choice* best) {
  float total = find_best(spec, scores, best);
  const auto share = [&](int expert) { return std::exp(scores[expert] - scores[best->expert]); };
  for (int i = 0; i < (spec.normalised ? spec.chosen : spec.count); ++i) {
    total += share(spec.normalised ? best[i].expert : i);
  }
  for (int rank = 0; rank < spec.chosen; ++rank)
    best[rank].weight = share(best[rank].expert) / total;
}

void Experts::choose_by_sigmoid(const ExpertsSpec& spec, int layer, int row, Choice* best) const {
  const std::vector<float>& bias = batch_.model.layers[layer].experts.choice_bias;
  float* shares = scores_.row(row);
  float* ranked = ranked_.row(row);
  for (int expert = 0; expert < spec.count; ++expert) {
    shares[expert] = sigmoid(shares[expert]);
    ranked[expert] = shares[expert] + bias[expert];
  }
  float total = find_best(spec, ranked, best) + (spec.normalised ? ExpertsSpec::kLeastSum : 1);
  for (int i = 0; spec.normalised && i < spec.chosen; ++i) total += shares[best[i].expert];
  for (int i = 0; i < spec.chosen; ++i)
    best[i].weight = shares[best[i].expert] / total * spec.scale;
}

void Experts::route(const ExpertsSpec& spec, int layer) {
  const LayerWeights& w = batch_.model.layers[layer];
  const Weights::Layer& matrices = batch_.weights->layer(layer);
  Projector& projector = batch_.projector;
  const int input =
      projector.add_input(batch_.normed(spec.dense ? w.experts.router_norm : w.feed_forward_norm));
  projector.add(input, matrices.router, {scores_.reshape(batch_.size(), spec.count)});
  if (spec.shared_gated) {
    projector.add(input, matrices.shared_gate, {shared_gates_.reshape(batch_.size(), 1)});
  }
  projector.run();

  if (spec.sigmoid) ranked_.reshape(batch_.size(), spec.count);
  choices_.resize(batch_.rows.size() * spec.chosen);
  batch_.for_each_row([&](int row) {
    Choice* best = &choices_[row * spec.chosen];
    spec.sigmoid ? choose_by_sigmoid(spec, layer, row, best) : choose(spec, scores_.row(row), best);
  });
}

// A counting sort of the choices by expert.
void Experts::group(const ExpertsSpec& spec) {
  visits_.assign(spec.count, {});
  for (const Choice& choice : choices_) ++visits_[choice.expert].end;
  busiest_.clear();
  for (int expert = 0, next = 0; expert < spec.count; ++expert) {
    const int count = visits_[expert].size();
    if (count > 0) busiest_.push_back(expert);
    visits_[expert] = {next, next};
    next += count;
  }
  visitors_.resize(choices_.size());
  for (int i = 0; i < std::ssize(choices_); ++i) {
    choices_[i].visit = visits_[choices_[i].expert].end++;
    visitors_[choices_[i].visit] = i / spec.chosen;
  }
  // Short tasks come last, so that the threads finish together.
  std::ranges::sort(busiest_, {},
                    [&](int expert) { return std::pair(-visits_[expert].size(), expert); });
}

void Experts::run_chosen(const ExpertsSpec& spec, int layer) {
  const LayerWeights& w = batch_.model.layers[layer];
  const Weights::Layer& matrices = batch_.weights->layer(layer);
  Projector& projector = batch_.projector;
  calls_.clear();
  if (spec.dense || spec.shared) {
    calls_.push_back({spec.dense ? &*spec.dense : &*spec.shared,
                      &matrices.mlp,
                      projector.add_input(batch_.normed(w.feed_forward_norm)),
                      {dense_.reshape(batch_.size(), batch_.spec.hidden)}});
  }
  results_.reshape(visitors_.size(), batch_.spec.hidden);
  const std::vector<float>& norm = spec.dense ? w.experts.norm : w.feed_forward_norm;
  std::span<const int> rows;
  int input = 0;
  for (const int expert : busiest_) {
    const Range visits = visits_[expert];
    // Experts with the same rows, as all of a lone token's are, share an input.
    const auto own = std::span<const int>(visitors_).subspan(visits.begin, visits.size());
    if (!std::ranges::equal(own, std::exchange(rows, own))) {
      input = projector.add_input({batch_.hidden.data(), visits.size(), norm, own.data()});
    }
    calls_.push_back({&spec.each, &matrices.experts[expert], input, {results_.row(visits.begin)}});
  }
  mlps_.run(calls_);
}

void Experts::combine(const ExpertsSpec& spec, int layer, Projector::Output out) {
  const ExpertsWeights& w = batch_.model.layers[layer].experts;
  const Kernels& kernels = batch_.kernels;
  const int hidden = batch_.spec.hidden;
  const float eps = batch_.spec.norm_eps;
  sums_.reshape(batch_.size(), hidden);
  batch_.for_each_row([&](int row) {
    float* sum = sums_.row(row);
    std::fill_n(sum, hidden, 0.0F);
    for (const Choice& choice : std::span(choices_).subspan(row * spec.chosen, spec.chosen)) {
      const float weight = choice.weight * (spec.dense ? w.scales[choice.expert] : 1);
      kernels.add_scaled(sum, results_.row(choice.visit), weight, hidden);
    }
    if (spec.dense) {
      kernels.rms_norm(sum, w.output_norm.data(), hidden, eps, sum);
      kernels.rms_norm(dense_.row(row), w.dense_output_norm.data(), hidden, eps, dense_.row(row));
      kernels.add_scaled(sum, dense_.row(row), 1, hidden);
    }
    if (spec.shared) {
      const float gate = spec.shared_gated ? sigmoid(*shared_gates_.row(row)) : 1;
      kernels.add_scaled(sum, dense_.row(row), gate, hidden);
    }
    float* result = out.values + static_cast<std::size_t>(row) * hidden;
    if (out.accumulate) {
      kernels.add_scaled(result, sum, 1, hidden);
    } else {
      std::copy_n(sum, hidden, result);
    }
  });
}

}  // namespace pd::cpu
