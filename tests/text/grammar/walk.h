#pragma once

#include <bit>
#include <random>
#include <vector>

#include "text/grammar/grammar.h"
#include "text/tokenizer/tokenizer.h"

namespace pd::test {

inline bool has(const std::vector<std::uint32_t>& mask, Token token) {
  return (mask[token / 32] >> token % 32 & 1) != 0;
}

// Stands in for a model. An even draw would seldom end a string, so it favours single bytes, and
// those that close something more as the text grows.
class Walker {
 public:
  Walker(const Tokenizer& tokenizer, int seed) : random_(seed) {
    for (Token token = 0; token < tokenizer.size(); ++token) {
      const std::string bytes = tokenizer.token_bytes(token);
      if (bytes.size() == 1) single_.push_back(token);
      if (bytes == "\"" || bytes == "]" || bytes == "}") closing_.push_back(token);
    }
  }

  Token choose(const std::vector<std::uint32_t>& mask, int written) {
    std::vector<Token> options;
    const auto offer = [&](const std::vector<Token>& tokens) {
      for (const Token token : tokens) {
        if (has(mask, token)) options.push_back(token);
      }
    };
    if (random_() % 400 < 30 + written) offer(closing_);
    if (options.empty() && random_() % 2 == 0) offer(single_);
    if (!options.empty()) return options[random_() % options.size()];

    int count = 0;
    for (const std::uint32_t word : mask) count += std::popcount(word);
    int rank = random_() % count;
    Token token = 0;
    for (; rank >= std::popcount(mask[token / 32]); token += 32) {
      rank -= std::popcount(mask[token / 32]);
    }
    while (!has(mask, token) || rank-- > 0) ++token;
    return token;
  }

 private:
  std::mt19937 random_;
  std::vector<Token> single_, closing_;
};

}  // namespace pd::test
