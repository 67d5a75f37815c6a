#pragma once

#include <span>
#include <vector>

namespace pd {

// Which of one layer's experts a few slots should hold: those chosen most often of late. It looks
// at nothing but the choices, so the same answer always meets the same slots.
class ExpertCache {
 public:
  static constexpr int kNowhere = -1;

  struct Move {
    int expert = 0;
    int slot = 0;
  };

  // A token has `chosen` experts, and a quarter as many are copied during its step.
  ExpertCache(int experts, int slots, int chosen);

  std::span<const int> slots() const { return slots_; }  // [experts]

  // Call it before each step. The last call's moves have now arrived. The slots of the ones that it
  // returns are to be filled during this step, which does without them.
  std::vector<Move> advance();
  // The experts that a step's rows chose.
  void note(std::span<const int> chosen, int rows);
  void clear();

 private:
  int capacity_;
  int most_moves_;
  int used_ = 0;
  std::vector<int> slots_;
  std::vector<float> scores_;  // [experts]
  std::vector<Move> moving_;
};

}  // namespace pd
