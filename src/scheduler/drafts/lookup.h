#pragma once

#include <span>
#include <vector>

#include "scheduler/drafts/acceptance.h"

namespace pd {

// Guesses that a text will go on as it did where its last tokens came before.
class Lookup {
 public:
  // `tokens` must begin with those of the call before. Each costs a fixed amount of work.
  void follow(std::span<const Token> tokens);
  // For the tokens that it last followed. Empty if their last two are new together.
  Draft guess(std::span<const Token> tokens, int most) const;

 private:
  static std::size_t slot(std::span<const Token> tokens, int end);

  // Chains of the places that follow a pair of tokens, from the latest back; 0 ends one.
  std::vector<int> latest_;   // by the pair's hash
  std::vector<int> earlier_;  // by place
  int source_ = 0;            // the place of the next guess
  int length_ = 0;            // how many tokens before it equal the last ones
};

}  // namespace pd
