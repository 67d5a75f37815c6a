#include "scheduler/drafts/lengths.h"

#include <algorithm>
#include <queue>

namespace pd {

DraftLengths choose_lengths(std::span<const std::vector<float>> chances, const DraftCosts& costs) {
  // A step with drafts cannot be queued ahead, and the estimates are rough.
  constexpr double kLeastGain = 1.05;
  const auto answers = static_cast<int>(chances.size());
  DraftLengths best = {std::vector<int>(answers), answers / costs.step(answers)};
  double to_beat = kLeastGain * best.rate;

  // Each answer's next guess, by the chance that it is kept.
  std::priority_queue<std::pair<double, int>> next;
  for (int answer = 0; answer < answers; ++answer) {
    if (!chances[answer].empty()) next.emplace(chances[answer].front(), answer);
  }
  std::vector<int> lengths(answers);
  double expected = answers;
  int rounds = 0;
  for (int tokens = answers + 1; tokens <= costs.most_tokens && !next.empty(); ++tokens) {
    const auto [kept, answer] = next.top();
    next.pop();
    expected += kept;
    const int length = ++lengths[answer];
    rounds = std::max(rounds, length);
    if (length < std::ssize(chances[answer])) next.emplace(kept * chances[answer][length], answer);
    if (const double rate = expected / (costs.step(tokens) + rounds * costs.round);
        rate > to_beat) {
      best = {lengths, rate};
      to_beat = rate;
    }
  }
  return best;
}

}  // namespace pd
