#include "backends/mlx/module/sampler.h"

#include <cmath>

namespace pd::mlx {
namespace {

mx::array penalise(const mx::array& logits, const mx::array& seen, float penalty) {
  const mx::array before = mx::take(logits, seen);
  const mx::array after = mx::where(before > 0.0F, before / penalty, before * penalty);
  return mx::put_along_axis(logits, seen, after, 0);
}

// What the edits add to each logit.
mx::array offsets(const LogitEdits& edits, int vocab) {
  mx::array result = allocate({vocab}, DType::kF32);
  auto* values = result.data<float>();
  for (Token token = 0; token < vocab; ++token) values[token] = edits.allows(token) ? 0 : -INFINITY;
  for (const auto [token, amount] : edits.biases) values[token] += amount;
  return result;
}

// The lowest logit that passes top-k, top-p and min-p.
mx::array lowest_kept(const mx::array& logits, const mx::array& best, const Sampling& rules) {
  const int vocab = logits.shape(0);
  mx::array by_min_p = best + rules.temperature * std::log(rules.min_p);
  const bool limited = rules.top_k > 0 && rules.top_k < vocab;
  if (!limited && rules.top_p >= 1) return by_min_p;

  const mx::array rising = mx::sort(logits);
  const int cut = limited ? vocab - rules.top_k : 0;
  mx::array lowest = part(rising, 0, {cut, cut + 1});
  if (rules.top_p < 1) {
    // A token stays if it and the lighter ones hold more than 1 - top_p. Summing from the light
    // end keeps f32 from dropping the small weights.
    const mx::array weights = mx::exp((rising - best) / rules.temperature);
    const mx::array mass = mx::cumsum(mx::where(rising >= lowest, weights, mx::array(0.0F)), 0);
    const mx::array total = part(mass, 0, {vocab - 1, vocab});
    lowest = mx::min(mx::where(mass > total * (1 - rules.top_p), rising, best));
  }
  return mx::maximum(lowest, by_min_p);
}

// It does not depend on the logits, so the host makes it while the device computes them.
mx::array gumbel_noise(int vocab, std::uint64_t key) {
  mx::array noise = allocate({vocab}, DType::kF32);
  auto* values = noise.data<float>();
  for (Token token = 0; token < vocab; ++token) {
    values[token] = -std::log(-std::log(random_unit(key, token)));
  }
  return noise;
}

// Scores whose largest is the draw.
mx::array scores(const mx::array& logits, const Sampling& rules, int position) {
  if (rules.temperature == 0) return logits;
  const mx::array best = mx::max(logits);
  const mx::array noise = gumbel_noise(logits.shape(0), draw_key(rules.seed, position));
  return mx::where(logits >= lowest_kept(logits, best, rules),
                   (logits - best) / rules.temperature + noise, mx::array(-INFINITY));
}

}  // namespace

Samples sample_on_device(const Item& item, const mx::array& tokens, const mx::array& logits) {
  const Sampling& rules = item.sampling;
  std::vector<mx::array> choices;
  std::vector<mx::array> rows;
  for (int output = 0; output < item.outputs; ++output) {
    const int position = item.end() - (item.outputs - 1 - output);
    mx::array row = mx::flatten(part(logits, 0, {output, output + 1}));
    if (rules.repeat_penalty != 1) {
      const mx::array history(item.history.begin(), {item.start}, mx::int32);
      row = penalise(row, mx::concatenate({history, part(tokens, 0, {0, position - item.start})}),
                     rules.repeat_penalty);
    }
    rows.push_back(row);
    if (!item.edits.empty()) row = row + offsets(item.edits, row.shape(0));
    choices.push_back(mx::argmax(scores(row, rules, position), 0, /*keepdims=*/true));
  }
  return {mx::astype(mx::concatenate(std::move(choices)), mx::int32),
          mx::all(mx::abs(mx::concatenate(std::move(rows))) < INFINITY)};
}

}  // namespace pd::mlx
