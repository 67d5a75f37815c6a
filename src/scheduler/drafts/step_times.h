#pragma once

#include <array>
#include <cstdint>
#include <map>

namespace pd {

// What a runner's steps of answers have lately taken, by how many tokens they had.
class StepTimes {
 public:
  // Each token after the first is expected to add this share to a step, and the second more.
  explicit StepTimes(double token_cost = 0, double first_cost = 0)
      : token_cost_(token_cost), first_cost_(first_cost) {}

  void add(int tokens, double ms);

  // In steps of one token, and without a look at any clock.
  double expected(int tokens) const {
    return 1 + (tokens > 1 ? first_cost_ : 0) + token_cost_ * (tokens - 1);
  }
  // From the nearest size that has been timed; 0 if none has.
  double ms(int tokens) const;

 private:
  struct Times {
    std::array<double, 3> latest = {};  // their least counts, since a step is only ever held up
    int count = 0;
    std::int64_t step = 0;
  };

  double token_cost_;
  double first_cost_;
  std::map<int, Times> times_;
  std::int64_t steps_ = 0;
};

}  // namespace pd
