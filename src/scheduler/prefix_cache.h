#pragma once

#include <deque>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "device/runner.h"

namespace pd {

int common_length(std::span<const Token> a, std::span<const Token> b);

// The finished sequences that one runner still holds, and the tokens whose KV they have.
// It only keeps the books: the caller closes the sequences that it gives back. Entries with
// different salts know nothing of one another.
class PrefixCache {
 public:
  static constexpr std::size_t kMaxEntries = 256;

  // `budget` is in positions. An entry counts in whole pages, as if it shared none.
  explicit PrefixCache(std::size_t budget = 0) : budget_(budget) {}

  std::size_t positions() const { return positions_; }
  int longest_entry() const;  // that the budget has room for

  // The longest start of `tokens` that is held.
  std::optional<Prefix> find(std::span<const Token> tokens, const std::string& salt) const;

  // Gives back the sequences that are now redundant, which may be this one, and the least recently
  // used until the rest fit.
  std::vector<SeqId> insert(SeqId seq, std::span<const Token> tokens, const std::string& salt);

  // Gives back the least recently used, until they held this many positions or none is left.
  std::vector<SeqId> evict(std::size_t positions);

 private:
  struct Entry {
    SeqId seq = 0;
    std::vector<Token> tokens;
    std::string salt;
  };

  SeqId drop_oldest();

  std::size_t budget_;
  std::size_t positions_ = 0;
  std::deque<Entry> entries_;  // least recently used first
};

}  // namespace pd
