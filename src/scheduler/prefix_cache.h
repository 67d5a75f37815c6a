#pragma once

#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "device/runner.h"

namespace pd {

// The finished sequences that one runner still holds, and the tokens whose KV they have.
// It only keeps the books: the caller closes the sequences that it gives back.
class PrefixCache {
 public:
  static constexpr std::size_t kMaxEntries = 8;

  // The longest start of `tokens` that is held.
  std::optional<Prefix> find(std::span<const Token> tokens) const;

  // Gives back the sequences that this one extends, and the oldest if there are too many.
  std::vector<SeqId> insert(SeqId seq, std::span<const Token> tokens);

  std::vector<SeqId> clear();

 private:
  struct Entry {
    SeqId seq = 0;
    std::vector<Token> tokens;
  };
  std::deque<Entry> entries_;  // oldest first
};

}  // namespace pd
