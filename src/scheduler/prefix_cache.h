#pragma once

#include <deque>
#include <span>
#include <string>
#include <vector>

#include "device/runner.h"

namespace pd {

int common_length(std::span<const Token> a, std::span<const Token> b);

// The latest position, at or before `wanted`, that a sequence can go on from which keeps `held`,
// and from which it can also give a tee each of the `stops` that come before.
int resume_point(const Retention& retention, const Positions& held, int wanted,
                 const Positions& stops);

// The finished sequences that one runner still holds, and the tokens whose KV they have.
// It only keeps the books: the caller closes the sequences that it gives back. Entries with
// different salts know nothing of one another.
class PrefixCache {
 public:
  static constexpr std::size_t kMaxEntries = 256;

  struct Entry {
    SeqId seq = 0;
    std::vector<Token> tokens;
    std::string salt;
    Positions held;         // its checkpoints and its end; none if it has only full attention's KV
    std::size_t bytes = 0;  // in whole pages, as if it shared none
  };

  // A start of some tokens in an entry. Both are 0 and empty if there is none.
  struct Found : Prefix {
    Positions held;
  };

  explicit PrefixCache(Retention retention) : retention_(std::move(retention)) {}

  const Retention& retention() const { return retention_; }
  std::size_t bytes() const { return bytes_; }

  // The longest start of `tokens` that can be gone on from, as resume_point says.
  Found find(std::span<const Token> tokens, const std::string& salt,
             const Positions& stops = {}) const;
  // The longest that an entry has the tokens of.
  Prefix find_shared(std::span<const Token> tokens, const std::string& salt) const;

  // Gives back the sequences that are now redundant, which may be this one, and the least recently
  // used until the rest fit `room`.
  std::vector<SeqId> insert(Entry newest, std::size_t room);
  // Gives back the least recently used, until the rest fit `room`.
  std::vector<SeqId> shrink_to(std::size_t room);

 private:
  Retention retention_;
  std::size_t bytes_ = 0;
  std::deque<Entry> entries_;  // least recently used first
};

}  // namespace pd
