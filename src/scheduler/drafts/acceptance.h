#pragma once

#include <array>
#include <span>
#include <vector>

#include "base/types.h"

namespace pd {

// What a guess rests on. Guesses with the same ground are right about as often.
enum class Ground {
  // A repeat of the last 2, 3, 4, 6, 8 or 16 tokens, or more.
  kRepeat,
  // A model that gave its guess a chance of under 0.2, 0.4, 0.6, 0.8 or 0.95, or more.
  kModel = kRepeat + 6,
  kAnyModel = kModel + 6,  // before it is asked
  kForced,
  kLastForced,  // the answer's own token may reach past the text that a grammar forces
  kCount,
};

Ground ground_of_repeat(int length);
Ground ground_of_model(float chance);

struct Guess {
  Token token = 0;
  Ground ground = Ground::kAnyModel;
};
using Draft = std::vector<Guess>;

// How often one answer's guesses have lately been right, given that those before them were.
class Acceptance {
 public:
  float chance(Ground ground) const;
  std::vector<float> chances(const Draft& draft) const;

  void observe(Ground ground, bool right);
  // Call it for each token, so that a drafter that has been given up on gets another try.
  void age();

 private:
  struct Tally {
    float right = 0;
    float all = 0;
  };

  std::array<Tally, static_cast<int>(Ground::kCount)> tallies_;
};

}  // namespace pd
