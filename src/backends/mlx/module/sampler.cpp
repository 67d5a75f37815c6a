#include "backends/mlx/module/sampler.h"

#include <algorithm>
#include <cmath>

namespace pd::mlx {
namespace {

mx::array penalise(const mx::array& logits, const mx::array& seen, float penalty) {
  const mx::array before = mx::take(logits, seen);
  const mx::array after = mx::where(before > 0.0F, before / penalty, before * penalty);
  return mx::put_along_axis(logits, seen, after, 0);
}

mx::array edit(mx::array logits, const LogitEdits& edits) {
  if (const int count = static_cast<int>(edits.biases.size())) {
    mx::array ids = allocate({count}, mx::int32);
    mx::array amounts = allocate({count}, mx::float32);
    std::ranges::transform(edits.biases, ids.data<Token>(), &LogitBias::id);
    std::ranges::transform(edits.biases, amounts.data<float>(), &LogitBias::amount);
    logits = mx::put_along_axis(logits, ids, mx::take(logits, ids) + amounts, 0);
  }
  if (edits.allowed.empty()) return logits;
  const mx::array words(edits.allowed.begin(), {static_cast<int>(edits.allowed.size()), 1});
  const mx::array bits = mx::flatten((words >> mx::arange(32, mx::uint32)) & mx::array(1U));
  return mx::where(part(bits, 0, {0, logits.shape(0)}), logits, mx::array(-INFINITY));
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

// -log(-log(random_unit(key, token))), from the tokens, the key and SplitMix64's three factors. MLX
// would print a fused kernel's constants to 7 digits, so the long ones come as operands.
mx::array gumbel_noise(const Operands& in) {
  const auto wide = [](std::uint64_t number) { return mx::array(number, mx::uint64); };
  mx::array z = in[1] + (mx::astype(in[0], mx::uint64) + wide(1)) * in[2];
  z = (z ^ (z >> wide(30))) * in[3];
  z = (z ^ (z >> wide(27))) * in[4];
  // The generator's last step changes none of these 23 bits.
  const mx::array top = mx::astype(z >> wide(41), mx::int32);
  return -mx::log(-mx::log((mx::astype(top, mx::float32) + 0.5F) * in[5]));
}

}  // namespace

Sampler::Sampler() : gumbel_noise_(fuse(Kernel(gumbel_noise))) {}

mx::array Sampler::scores(const mx::array& logits, const Sampling& rules, int position) const {
  if (rules.temperature == 0) return logits;
  Operands operands = {mx::arange(logits.shape(0))};
  for (const std::uint64_t number :
       {draw_key(rules.seed, position), kSplitMixStep, kSplitMixFirst, kSplitMixSecond})
    operands.emplace_back(number, mx::uint64);
  operands.emplace_back(0x1p-23F);
  const mx::array best = mx::max(logits);
  return mx::where(logits >= lowest_kept(logits, best, rules),
                   (logits - best) / rules.temperature + gumbel_noise_(operands),
                   mx::array(-INFINITY));
}

Samples Sampler::operator()(const Item& item, const mx::array& tokens,
                            const mx::array& logits) const {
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
    choices.push_back(mx::argmax(scores(edit(row, item.edits_for(output)), rules, position), 0,
                                 /*keepdims=*/true));
  }
  return {mx::astype(mx::concatenate(std::move(choices)), mx::int32),
          mx::all(mx::abs(mx::concatenate(std::move(rows))) < INFINITY)};
}

}  // namespace pd::mlx
