#include "scheduler/drafts/acceptance.h"

#include <algorithm>

namespace pd {
namespace {

// What is expected of each ground at first, and for how many guesses that counts.
constexpr std::array<float, static_cast<int>(Ground::kCount)> kPriors = {
    0.2F,  0.3F,  0.45F, 0.6F, 0.75F, 0.9F,   // repeats
    0.25F, 0.4F,  0.55F, 0.7F, 0.85F, 0.95F,  // a model
    0.65F, 0.85F, 0.4F};
constexpr float kPriorWeight = 4;
constexpr float kKeptForEachToken = 0.99F;

template <class Limits, class Value>
Ground after(Ground first, const Limits& limits, Value value) {
  return static_cast<Ground>(static_cast<int>(first) +
                             (std::ranges::upper_bound(limits, value) - limits.begin()));
}

}  // namespace

Ground ground_of_repeat(int length) {
  return after(Ground::kRepeat, std::array{3, 4, 6, 8, 16}, length);
}

Ground ground_of_model(float chance) {
  return after(Ground::kModel, std::array{0.2F, 0.4F, 0.6F, 0.8F, 0.95F}, chance);
}

float Acceptance::chance(Ground ground) const {
  const auto index = static_cast<std::size_t>(ground);
  const auto [right, all] = tallies_[index];
  return (right + kPriors[index] * kPriorWeight) / (all + kPriorWeight);
}

std::vector<float> Acceptance::chances(const Draft& draft) const {
  std::vector<float> each(draft.size());
  std::ranges::transform(draft, each.begin(), [&](Guess guess) { return chance(guess.ground); });
  return each;
}

void Acceptance::observe(Ground ground, bool right) {
  Tally& tally = tallies_[static_cast<std::size_t>(ground)];
  tally = {tally.right + static_cast<float>(right), tally.all + 1};
  if (ground >= Ground::kModel && ground < Ground::kAnyModel) observe(Ground::kAnyModel, right);
}

void Acceptance::age() {
  for (Tally& tally : tallies_)
    tally = {tally.right * kKeptForEachToken, tally.all * kKeptForEachToken};
}

}  // namespace pd
