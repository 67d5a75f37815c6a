#include "scheduler/prefix_cache.h"

#include <algorithm>
#include <climits>

#include "device/kv_pages.h"

namespace pd {
namespace {

std::size_t cost(std::span<const Token> tokens) {
  return round_up<std::size_t>(tokens.size(), kPageTokens);
}

}  // namespace

int common_length(std::span<const Token> a, std::span<const Token> b) {
  return static_cast<int>(std::ranges::mismatch(a, b).in1 - a.begin());
}

int PrefixCache::longest_entry() const {
  return static_cast<int>(std::min<std::size_t>(budget_, INT_MAX) / kPageTokens * kPageTokens);
}

std::optional<Prefix> PrefixCache::find(std::span<const Token> tokens,
                                        const std::string& salt) const {
  Prefix best;
  for (const Entry& entry : entries_) {
    const int length = entry.salt == salt ? common_length(entry.tokens, tokens) : 0;
    if (length > best.length) best = {entry.seq, length};
  }
  if (best.length == 0) return std::nullopt;
  return best;
}

std::vector<SeqId> PrefixCache::insert(SeqId seq, std::span<const Token> tokens,
                                       const std::string& salt) {
  std::vector<SeqId> dropped;
  Entry newest = {seq, {tokens.begin(), tokens.end()}, salt};
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    const std::size_t shared = common_length(entry->tokens, tokens);
    if (entry->salt != salt || shared < std::min(entry->tokens.size(), tokens.size())) {
      ++entry;
      continue;
    }
    // One is the start of the other, and the longer serves for both.
    positions_ -= cost(entry->tokens);
    if (entry->tokens.size() > newest.tokens.size()) std::swap(*entry, newest);
    dropped.push_back(entry->seq);
    entry = entries_.erase(entry);
    if (newest.seq != seq) break;
  }
  positions_ += cost(newest.tokens);
  entries_.push_back(std::move(newest));
  while (entries_.size() > kMaxEntries || positions_ > budget_) dropped.push_back(drop_oldest());
  return dropped;
}

std::vector<SeqId> PrefixCache::evict(std::size_t positions) {
  std::vector<SeqId> dropped;
  const std::size_t before = positions_;
  while (!entries_.empty() && before - positions_ < positions) dropped.push_back(drop_oldest());
  return dropped;
}

SeqId PrefixCache::drop_oldest() {
  const SeqId seq = entries_.front().seq;
  positions_ -= cost(entries_.front().tokens);
  entries_.pop_front();
  return seq;
}

}  // namespace pd
