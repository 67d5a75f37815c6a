#pragma once

#include <functional>
#include <span>
#include <vector>

namespace pd {

// In any one unit of time.
struct DraftCosts {
  std::function<double(int tokens)> step;
  double round = 0;  // of a drafter, which adds a guess to every draft
  int most_tokens = 0;
};

struct DraftLengths {
  std::vector<int> each;
  double rate = 0;  // the tokens that are expected for each unit of time
};

// The lengths that give a step's answers the most tokens for its time; all 0 unless that is a clear
// gain. `chances` has, for each answer, the chance of each guess if those before it are right.
DraftLengths choose_lengths(std::span<const std::vector<float>> chances, const DraftCosts& costs);

}  // namespace pd
